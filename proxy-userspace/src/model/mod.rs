//! The cluster as shunt sees it, stripped of everything that does not steer a packet.

mod name;

pub use name::ObjectName;
