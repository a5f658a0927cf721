//! Freeing the memory of flows that have been idle for too long.
//!
//! Nothing depends on this being timely: the programs pass over expired flows, and make room for
//! new ones by themselves.

use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use aya::programs::{TestRun, TestRunOptions};
use bytes::{BufMut, BytesMut};
use nix::time::{ClockId, clock_gettime};
use proxy_common::{Address, Flow, FlowKey, Ipv4, Ipv6, Side};
use zerocopy::TryFromBytes;

use super::{Pins, Programs, Table, family_map, syscall::Raw};

pub struct Expiry {
    v4: Table<FlowKey<Ipv4>, Flow<Ipv4>>,
    v6: Table<FlowKey<Ipv6>, Flow<Ipv6>>,
}

impl Expiry {
    pub fn open(pins: &Pins) -> anyhow::Result<Self> {
        Ok(Self {
            v4: Table::open(pins, &family_map::<Ipv4>("flows"))?,
            v6: Table::open(pins, &family_map::<Ipv6>("flows"))?,
        })
    }

    pub fn sweep(&self, programs: &Mutex<Programs>) -> anyhow::Result<()> {
        sweep(&self.v4, programs)?;
        sweep(&self.v6, programs)
    }
}

fn sweep<A: Address + TryFromBytes>(
    flows: &Table<FlowKey<A>, Flow<A>>,
    programs: &Mutex<Programs>,
) -> anyhow::Result<()> {
    let now = u32::try_from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?.tv_sec())?;
    let mut expired = Vec::new();
    flows.visit(|key, flow| {
        // One key removes the whole flow. The others count only if a race has left them behind.
        let is_due = if key.side == Side::Stack {
            now
        } else {
            now.saturating_sub(120)
        };
        if flow.is_expired(is_due) {
            expired.push(key);
        }
    })?;
    for key in expired {
        let mut programs = programs.lock().unwrap_or_else(PoisonError::into_inner);
        let frame = frame(key);
        let options = TestRunOptions {
            data_in: Some(&frame),
            ..TestRunOptions::default()
        };
        programs
            .classifier("shunt_expire")?
            .test_run(options)
            .context("expiring a flow")?;
    }
    Ok(())
}

/// What `shunt_expire` reads: an Ethernet header that names the family, and then the key.
fn frame<A: Address + TryFromBytes>(key: FlowKey<A>) -> BytesMut {
    let mut frame = BytesMut::zeroed(12);
    frame.put_u16(if A::IS_IPV6 { 0x86dd } else { 0x0800 });
    frame.put_slice(Raw::new(key).bytes());
    // The kernel runs no program on less than an IP header.
    frame.resize(64, 0);
    frame
}
