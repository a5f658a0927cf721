//! Service semantics: from one Service, its slices and the node to frontends and backends.

mod endpoints;
mod service;
mod types;

pub use service::plan_service;
pub use types::{Backend, Frontend, IpFamily, PortKey, PortPlan, ServicePlan};
