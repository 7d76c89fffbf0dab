//! The hand-over between optimizer, disk and workers, under shuttle's schedules.
//!
//! The dispatcher's real plans run on the real lanes. In place of bytes, each buffer remembers the
//! tasks that wrote it. Every task must find what it would if all ran one by one in task graph order,
//! both when it starts and when it ends. Streams are threads that run later than they are asked.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rpipe_devices::{Marker, StreamEvent};
use rpipe_schedules::{
    Access, Block, Buffer, Clipping, Costs, Dispatcher, Host, HostRates, HostTables, Lane, Layout,
    Machine, Payload, Planner, Prefetch, Route, Span, Spill, StreamKind, Task, TaskGraph, TaskId,
    TiedTable, TooSmall, UnitCost, UpdateMode, Updates, Validator, WeightKind, Worker, Workload,
};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::sync::mpsc::{Sender, channel};
use shuttle::thread;

use self::threads::{Executor, Runner, Signal};
use crate::error::{Error, Result};

/// The model checker's primitives, with which it chooses every interleaving.
mod sync {
    pub use shuttle::sync::atomic::AtomicBool;
    pub use shuttle::sync::mpsc::{Receiver, Sender, channel as unbounded};
    pub use shuttle::sync::{Condvar, Mutex};
    pub use shuttle::thread;
}

#[path = "threads.rs"]
#[allow(clippy::duplicate_mod, dead_code, reason = "the same code, on those primitives")]
mod threads;

/// Schedules of each kind for each case. `RPIPE_SCHEDULES` asks for another number.
const SCHEDULES: usize = 25;
const STEPS: u64 = 3;

/// For each byte of each buffer, the task that wrote it last.
#[derive(Default)]
struct Memory(HashMap<Buffer, Vec<Option<TaskId>>>);

type Seen = Vec<Vec<Option<TaskId>>>;

impl Memory {
    fn bytes(&mut self, span: &Span) -> &mut [Option<TaskId>] {
        let bytes = self.0.entry(span.buffer).or_default();
        bytes.resize(bytes.len().max(span.bytes.end), None);
        &mut bytes[span.bytes.clone()]
    }

    fn seen_by(&mut self, task: &Task) -> Seen {
        task.action.accesses().into_iter().map(|(span, _)| self.bytes(span).to_vec()).collect()
    }

    fn written_by(&mut self, task: &Task) {
        let writes = task.action.accesses().into_iter().filter(|(_, how)| *how == Access::Write);
        writes.for_each(|(span, _)| self.bytes(span).fill(Some(task.id)));
    }
}

/// One run of the plans. Its locks are never held across a switch, so the checker need not see them.
struct World {
    expected: Arc<HashMap<TaskId, Seen>>,
    memory: Mutex<Memory>,
    /// How many tasks have run, and those that found the wrong bytes.
    tally: Mutex<(usize, Vec<TaskId>)>,
    failing: Option<TaskId>,
}

impl World {
    fn run(&self, task: &Task) -> Result<()> {
        if self.failing == Some(task.id) {
            return Err(Error::Fault("planted".into()));
        }
        let is_right = || self.memory.lock().unwrap().seen_by(task) == self.expected[&task.id];
        let at_start = is_right();
        thread::sleep(std::time::Duration::ZERO);
        let right = at_start && is_right();
        self.memory.lock().unwrap().written_by(task);
        let mut tally = self.tally.lock().unwrap();
        tally.0 += 1;
        tally.1.extend((!right).then_some(task.id));
        Ok(())
    }
}

struct OnHost;

impl Runner<World> for OnHost {
    fn wait(&mut self, event: &StreamEvent) -> Result<()> {
        event.synchronize()
    }

    fn perform(&mut self, task: &Task, world: &World) -> Result<Option<StreamEvent>> {
        world.run(task).map(|()| None)
    }
}

impl Marker for Signal {
    fn synchronize(&self) -> Result<()> {
        self.finished()
    }

    fn is_settled(&self) -> bool {
        self.has_ended()
    }

    fn time(&self) -> Result<std::time::Instant> {
        Err(Error::Fault("the model has no clock".into()))
    }
}

/// Each task, with the events that it waits for and its own.
struct OnStream(Sender<(Vec<StreamEvent>, Task, Signal)>, Vec<StreamEvent>);

impl OnStream {
    fn start(world: Arc<World>) -> Self {
        let (sender, queue) = channel::<(Vec<StreamEvent>, Task, Signal)>();
        thread::spawn(move || {
            let mut state = Ok(());
            for (waits, task, fired) in queue {
                let waited = || waits.iter().try_for_each(|event| event.synchronize());
                state = state.and_then(|()| waited()).and_then(|()| world.run(&task));
                fired.set(state.clone().map(|()| None));
            }
        });
        Self(sender, Vec::new())
    }
}

impl Runner<World> for OnStream {
    fn wait(&mut self, event: &StreamEvent) -> Result<()> {
        self.1.push(Arc::clone(event));
        Ok(())
    }

    fn perform(&mut self, task: &Task, _: &World) -> Result<Option<StreamEvent>> {
        let fired = Signal::default();
        self.0.send((std::mem::take(&mut self.1), task.clone(), fired.clone())).unwrap();
        Ok(Some(Arc::new(fired)))
    }
}

#[derive(Clone)]
struct Case {
    layout: Layout,
    graphs: Vec<TaskGraph>,
    failing: Option<TaskId>,
}

impl Case {
    /// Three units with a tied head, on two workers that hold one unit at a time, in two rounds.
    fn new(update: UpdateMode, clipping: Clipping, spill: Spill) -> Self {
        let unit = UnitCost {
            forward_flops: 1.0,
            backward_flops: 2.0,
            trained: 2,
            gradients: 4,
            saved: 1,
            scratch: 1,
            ..UnitCost::default()
        };
        let largest = Payload { activation: 1, batch: 1, losses: 1 };
        let block = Block { weights: 1, packed: 1, sum: 2, sent: 1, state: 5, stored: None };
        let costs = Costs {
            decoding: Default::default(),
            units: vec![unit; 3],
            borders: Default::default(),
            tables: HostTables {
                tied: Some(TiedTable { kind: WeightKind::Trained, units: 1 }),
                ..HostTables::default()
            },
            largest,
            block,
        };
        let choose = |vram| {
            let host =
                Host { ram: 1 << 30, spill, disk: usize::MAX, cores: 1, rates: HostRates::INSTANT };
            let worker =
                Worker { vram, flops_per_second: 1.0, link_bytes_per_second: 1.0, cores: 0 };
            let machine = Machine { workers: vec![worker; 2], host, hop_seconds: 0.0 };
            let workload = Workload {
                micro_batches: 2,
                most_micro_batches: 2,
                typical: largest,
                round_size: Some(1),
                updates: Updates { mode: update, clipping },
                most_fused: None,
            };
            Planner::new(&costs, &machine, workload).choose()
        };
        let Err(TooSmall::Vram(least)) = choose(0) else { panic!("no memory is too little") };
        let layout = choose(least).unwrap();
        let mut dispatcher = Dispatcher::new(layout.clone(), Prefetch::On);
        let graphs: Vec<_> = (0..STEPS)
            .flat_map(|_| [dispatcher.passes(&[largest; 2]), dispatcher.update(clipping)])
            .collect();
        let mut validator = Validator::new(layout.clone());
        graphs.iter().for_each(|graph| validator.check(graph).unwrap());
        Self { layout, graphs, failing: None }
    }

    fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.graphs.iter().flat_map(|graph| &graph.tasks)
    }

    /// How many schedules had a task that found the wrong bytes. A deadlock panics.
    fn races(self) -> usize {
        let mut memory = Memory::default();
        let in_order = self.tasks().map(|task| {
            let seen = memory.seen_by(task);
            memory.written_by(task);
            (task.id, seen)
        });
        let expected = Arc::new(in_order.collect());
        let races = Arc::new(Mutex::new(0));
        let case = Arc::new(self);
        let found = Arc::clone(&races);
        let once = move || *found.lock().unwrap() += usize::from(case.races_once(&expected));
        let schedules = std::env::var("RPIPE_SCHEDULES").map_or(SCHEDULES, |n| n.parse().unwrap());
        let mut config = shuttle::Config::new();
        config.stack_size = 1 << 18;
        let by_priority = PctScheduler::new_from_seed(1, 4, schedules);
        shuttle::Runner::new(by_priority, config.clone()).run(once.clone());
        shuttle::Runner::new(RandomScheduler::new_from_seed(1, schedules), config).run(once);
        *races.lock().unwrap()
    }

    fn races_once(&self, expected: &Arc<HashMap<TaskId, Seen>>) -> bool {
        let expected = Arc::clone(expected);
        let failing = self.failing;
        let world = Arc::new(World {
            expected,
            memory: Mutex::default(),
            tally: Mutex::default(),
            failing,
        });
        let mut executor = Executor::new();
        for lane in self.layout.lanes() {
            match lane {
                Lane::Worker(..) => executor.spawn(lane, OnStream::start(Arc::clone(&world))),
                _ => executor.spawn(lane, OnHost),
            }
            .unwrap();
        }
        // The caller runs two steps ahead, and forgets those before.
        let submitted = self.graphs.iter().try_for_each(|graph| {
            executor.finish_before(graph.step.saturating_sub(1))?;
            executor.submit(graph.clone(), graph.step, &world);
            Ok(())
        });
        let outcome = submitted.and_then(|()| executor.finish_before(STEPS));
        let (ran, wrong) = world.tally.lock().unwrap().clone();
        match outcome {
            Ok(()) => assert!(failing.is_none() && ran == self.tasks().count()),
            Err(error) => assert!(failing.is_some() && error.to_string() == "planted"),
        }
        !wrong.is_empty()
    }
}

const MODES: [(UpdateMode, Clipping); 4] = [
    (UpdateMode::Delayed, Clipping::Off),
    (UpdateMode::Exact, Clipping::Global),
    (UpdateMode::Exact, Clipping::Off),
    (UpdateMode::Delayed, Clipping::Global),
];

#[test]
fn no_schedule_changes_what_a_task_finds_in_ram() {
    for (update, clipping) in MODES {
        assert_eq!(Case::new(update, clipping, Spill::Nothing).races(), 0);
    }
}

#[test]
fn no_schedule_changes_what_a_task_finds_on_disk() {
    for (update, clipping) in MODES {
        assert_eq!(Case::new(update, clipping, Spill::Everything).races(), 0);
    }
}

#[test]
fn a_failed_write_reaches_the_caller_with_no_deadlock_and_no_stale_read() {
    let mut case = Case::new(UpdateMode::Delayed, Clipping::Global, Spill::Everything);
    case.failing = Some(TaskId { lane: Lane::Write(Route::Updates), index: 2 });
    assert_eq!(case.races(), 0);
}

#[test]
fn the_checker_finds_a_hand_over_that_is_left_out() {
    let uploads = Lane::Worker(0, StreamKind::WeightsUp);
    for (spill, waiter, awaited) in [
        (Spill::Nothing, uploads, Lane::Update),
        (Spill::Everything, Lane::Read(Route::Weights(0)), Lane::Write(Route::Updates)),
    ] {
        let mut case = Case::new(UpdateMode::Exact, Clipping::Global, spill);
        let tasks = case.graphs.iter_mut().flat_map(|graph| &mut graph.tasks);
        for task in tasks.filter(|task| task.id.lane == waiter) {
            task.after.retain(|earlier| earlier.lane != awaited);
        }
        assert!(case.races() > 0, "{waiter:?} need not wait for {awaited:?}");
    }
}
