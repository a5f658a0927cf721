//! shunt's agent. Data flows one way: [`source`] to [`model`] to [`plan`].

pub mod model;
pub mod plan;
pub mod source;
