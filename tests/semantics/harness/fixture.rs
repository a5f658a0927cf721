//! A stage with proxies running, on which several behaviours are checked at once.

use std::ops::Deref;
use std::thread;

use anyhow::{Result, ensure};
use shunt_lab::{Agent, Lab, Proxy};

use super::Stage;

pub struct Fixture<'a> {
    pub proxy: Proxy,
    pub agents: [Agent; 2],
    stage: Stage<'a>,
}

/// A check with its name. It makes Services of its own, and leaves the others alone.
pub type Behaviour = (&'static str, fn(&Fixture) -> Result<()>);

macro_rules! by_name {
    ($($function:ident),* $(,)?) => {
        &[$((stringify!($function), $function)),*]
    };
}
pub(crate) use by_name;

impl<'a> Fixture<'a> {
    pub fn start(lab: &'a Lab, proxy: Proxy, flags: &[&str]) -> Result<Self> {
        let stage = Stage::new(lab)?;
        let agents = stage.start(proxy, flags)?;
        Ok(Self {
            proxy,
            agents,
            stage,
        })
    }

    /// Most of a behaviour's time goes on waiting, so each gets a thread.
    pub fn check(&self, behaviours: &[Behaviour]) -> Result<()> {
        let failures: Vec<_> = thread::scope(|scope| {
            let start = |&(name, check): &Behaviour| {
                scope.spawn(move || check(self).err().map(|error| format!("{name}: {error:#}")))
            };
            let running: Vec<_> = behaviours.iter().map(start).collect();
            let results = running.into_iter().map(thread::ScopedJoinHandle::join);
            results
                .filter_map(|result| result.expect("no behaviour panics"))
                .collect()
        });
        if !failures.is_empty() {
            self.agents.iter().for_each(Agent::print_counters);
        }
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    }
}

impl<'a> Deref for Fixture<'a> {
    type Target = Stage<'a>;

    fn deref(&self) -> &Stage<'a> {
        &self.stage
    }
}
