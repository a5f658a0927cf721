//! Service semantics: from one Service, its slices and the node to frontends and backends.

mod types;

pub use types::{Backend, Frontend, IpFamily, PortKey, PortPlan, ServicePlan};
