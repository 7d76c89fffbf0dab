//! Runs plans: each lane's tasks on a thread of its own.

pub mod bulk;
pub mod host;
mod passes;
pub mod worker;

use std::sync::Arc;

use rpipe_schedules::Lane;

use super::lanes::Executor;
use super::state::State;
use super::step::Step;
use crate::error::Result;

pub(crate) fn start(state: &Arc<State>) -> Result<Executor<Step>> {
    let mut executor = Executor::new();
    for lane in state.plan.layout.lanes() {
        match lane {
            Lane::Worker(worker, kind) => {
                executor.spawn(lane, worker::StreamRunner::new(state, worker, kind)?)
            }
            _ => executor.spawn(lane, host::HostRunner::new(state, lane)?),
        }?;
    }
    Ok(executor)
}
