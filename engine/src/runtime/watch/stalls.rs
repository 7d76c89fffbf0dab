//! Finds the task that holds a run up. It is asked from another thread, as the caller's may be the
//! one that waits.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rpipe_offload::Notice;
use rpipe_schedules::{Action, Lane, Purpose, StreamKind, Task, TaskId, Timed};

use crate::planning::execution_plan::ExecutionPlan;
use crate::runtime::lanes::Signal;
use crate::runtime::step::Step;
use crate::runtime::trace;

/// A pass is overdue only after this many times its planned length.
const MARGIN: f64 = 20.0;

/// A shared view of a trainer's unfinished tasks.
#[derive(Clone)]
pub struct Watchdog(Arc<WatchState>);

struct WatchState {
    plan: Arc<ExecutionPlan>,
    patience: Duration,
    /// Each worker's planned flops a second.
    rates: Vec<f64>,
    lanes: Mutex<BTreeMap<Lane, VecDeque<WatchedTask>>>,
}

/// A task, before it has a signal.
pub(crate) struct Expected {
    timed: Timed,
    purpose: Purpose,
    planned_seconds: f64,
}

struct WatchedTask {
    task: Expected,
    /// Which of the trainer's submissions it is part of.
    serial: u64,
    signal: Signal,
    /// For how long it has been seen with nothing to wait for.
    running: Duration,
    is_reported: bool,
}

impl Watchdog {
    pub(crate) fn new(plan: Arc<ExecutionPlan>, patience: Duration) -> Self {
        let rates = plan.hardware.machine().workers.iter().map(|w| w.flops_per_second).collect();
        Self(Arc::new(WatchState { plan, patience, rates, lanes: Mutex::default() }))
    }

    pub(crate) fn expect(&self, task: &Task, step: &Step) -> Expected {
        let WatchState { plan, rates, .. } = &*self.0;
        let planned_seconds = match (&task.action, task.id.lane) {
            (Action::Pass(pass), Lane::Worker(worker, _)) => {
                let shares = plan.layout.directions(pass);
                plan.pass_flops(&pass.units, shares, &step.micros[pass.micro]) / rates[worker]
            }
            _ => 0.0,
        };
        Expected { timed: Timed::new(task, step.index), purpose: step.purpose, planned_seconds }
    }

    pub(crate) fn add(
        &self,
        tasks: Vec<Expected>,
        serial: u64,
        find: impl Fn(TaskId) -> Option<Signal>,
    ) {
        let mut lanes = self.lanes();
        for task in tasks {
            let id = task.timed.id;
            let running = Duration::ZERO;
            let watched =
                |signal| WatchedTask { task, serial, signal, running, is_reported: false };
            lanes.entry(id.lane).or_default().extend(find(id).map(watched));
        }
    }

    /// Forgets the submissions before `serial`, which have ended.
    pub(crate) fn forget_before(&self, serial: u64) {
        for tasks in self.lanes().values_mut() {
            tasks.drain(..tasks.partition_point(|watched| watched.serial < serial));
        }
    }

    /// How often [`Watchdog::poll`] is to be called.
    pub fn interval(&self) -> Duration {
        self.0.patience / 30
    }

    /// Reports each overdue task once. Time is counted in calls, so a machine that was suspended has
    /// not stalled.
    pub fn poll(&self) -> Vec<Notice> {
        let mut lanes = self.lanes();
        for tasks in lanes.values_mut() {
            tasks.drain(..tasks.partition_point(|watched| watched.signal.has_ended()));
        }
        let next = |lane: &Lane| Some(lanes.get(lane)?.front()?.task.timed.id.index);
        let is_open = |id: &TaskId| next(&id.lane).is_some_and(|next| next <= id.index);
        let heads = lanes.values().filter_map(|tasks| Some(&tasks.front()?.task.timed));
        let (blocked, free): (Vec<_>, Vec<_>) = heads.partition(|it| it.after.iter().any(is_open));
        let blocked = blocked.len();
        let free = Vec::from_iter(free.iter().map(|it| it.id.lane));

        let mut notices = Vec::new();
        for lane in free {
            let Some(head) = lanes.get_mut(&lane).and_then(VecDeque::front_mut) else { continue };
            let seconds = head.running.as_secs_f64();
            head.running += self.interval();
            let limit = self.0.patience.as_secs_f64().max(MARGIN * head.task.planned_seconds);
            if seconds >= limit && !std::mem::replace(&mut head.is_reported, true) {
                notices.push(self.describe(&head.task, seconds, blocked));
            }
        }
        notices
    }

    fn describe(&self, task: &Expected, seconds: f64, blocked: usize) -> Notice {
        let Timed { id, step, name, pass, .. } = &task.timed;
        let plan = &self.0.plan;
        let (_, group, row) = trace::row(id.lane);
        let place = match id.lane {
            Lane::Worker(worker, _) => {
                format!("{} ({group})", plan.hardware.workers[worker].name)
            }
            _ => format!("the {group}"),
        };
        let what = pass.as_ref().map_or_else(
            || format!("one task ({row}: {name})"),
            |(units, micro)| {
                let stage = plan.model.describe(units);
                let planned = task.planned_seconds;
                let micro = micro + 1;
                format!(
                    "the {name} stage of {stage} (micro-batch {micro}, planned at {planned:.2} s)"
                )
            },
        );
        let when = match task.purpose {
            Purpose::Training => format!("step {}", step + 1),
            Purpose::Evaluation | Purpose::Reference => format!("the evaluation after step {step}"),
            Purpose::Decoding => format!("the generation after step {step}"),
        };
        let card = "see `nvidia-smi` and `dmesg`";
        let (awaited, look) = match id.lane {
            Lane::Worker(_, StreamKind::Compute) => ("the device's arithmetic", card),
            Lane::Worker(..) => ("the device's link", card),
            Lane::Read(_) | Lane::Write(_) => ("the disk", "see `iostat` and `dmesg`"),
            Lane::Feed => ("the host's cores or the disk", "see `top` and `iostat`"),
            Lane::Reduce | Lane::Update => ("the host's cores", "see `top`, and whether it swaps"),
        };
        Notice {
            problem: format!(
                "{place} has spent {seconds:.0} s on {what} in {when}; it waits for {awaited}, and \
                 holds up {blocked} other queues"
            ),
            help: format!(
                "{look}; if it stays stuck, kill the run and start it again with --resume"
            ),
        }
    }

    fn lanes(&self) -> MutexGuard<'_, BTreeMap<Lane, VecDeque<WatchedTask>>> {
        self.0.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
