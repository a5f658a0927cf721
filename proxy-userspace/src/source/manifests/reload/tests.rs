//! Reloads, one poll at a time.
