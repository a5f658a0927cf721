//! End-to-end tests that need a distribution's kernel, with its modules. They run in a virtual
//! machine, where everything is slow, so each starts as few agents as it can.

mod bridge_tables;
mod ipsec;
mod ipvs;
mod matrix;
mod modules;
mod nfs;
mod open_vswitch;
mod sctp;
mod stacked;
mod sysctls;
