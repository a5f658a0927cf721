//! The sizes and seeds of random tests.

use std::env;

use anyhow::{Context, Result};

/// The number in the environment variable `name`.
pub fn setting(name: &str, default: u64) -> Result<u64> {
    let Ok(text) = env::var(name) else {
        return Ok(default);
    };
    let value = text.parse().ok();
    value.with_context(|| format!("{name}={text} is not a number"))
}
