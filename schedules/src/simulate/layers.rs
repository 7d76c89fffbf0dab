//! Schedules on bare layer times: no weights are sent, and updates take no time.

use std::ops::Range;

use foldhash::HashMap;

use super::baselines::{Baseline, Move};
use super::events::{Price, World};
use crate::{
    Assignment, Block, Borders, Cause, Clipping, Costs, Host, HostRates, HostTables, Lane, Layout,
    Machine, Partition, Payload, PerDirection, Planner, Prefetch, SimulatedRun, Spill, StreamKind,
    TaskId, Timed, Timeline, TooSmall, UnitCost, UpdateMode, Updates, Worker, Workload,
};

const NOTHING_MUCH: Payload = Payload { activation: 1, batch: 1, losses: 1 };
/// Delayed steps overlap, and take this many to settle.
const SETTLING_STEPS: u64 = 4;
/// Fewer steps are simulated than the assignment takes to repeat, if they would have more passes.
const MOST_PASSES: usize = 200_000;

/// Equal layers and a head, on devices that may differ in speed.
#[derive(Clone, Debug)]
pub struct LayerTimes {
    /// How many, without the head.
    pub layers: usize,
    /// A layer's seconds for a micro-batch, forward and backward.
    pub layer: PerDirection,
    /// The head's.
    pub head: PerDirection,
    /// The delay between two devices.
    pub hop_seconds: f64,
    /// Each device's speed, where 1 gives the times above.
    pub speeds: Vec<f64>,
    /// Micro-batches in a step.
    pub micro_batches: usize,
    /// `Exact` steps do not overlap.
    pub update: UpdateMode,
}

/// How a schedule went.
#[derive(Clone, Debug)]
pub struct ScheduleResult {
    /// Every task.
    pub timeline: Timeline,
    /// The steps that count: those after the first have settled.
    pub steps: Range<u64>,
}

impl ScheduleResult {
    /// The mean length of a step.
    pub fn step_seconds(&self) -> f64 {
        self.timeline.step_seconds(&self.steps)
    }

    /// The share of the workers' time without a pass.
    pub fn idle(&self) -> f64 {
        let busy = self.timeline.shares(&self.steps).get(&Cause::Compute).copied();
        (1.0 - busy.unwrap_or(0.0)).max(0.0)
    }
}

impl LayerTimes {
    /// The planner's choice, among pipelines whose fused stage has at most so many layers.
    pub fn plan(&self, most_fused_layers: usize) -> Result<Layout, TooSmall> {
        let workload =
            Workload { most_fused: Some(most_fused_layers.saturating_add(1)), ..self.workload() };
        Planner::new(&self.costs(), &self.machine(), workload).choose()
    }

    /// The paper's schedule: these layers in each stage, and a micro-batch a round for each device.
    /// The first `backward` stage is fused, and has the head too.
    pub fn round_robin(&self, forward: &[usize], backward: &[usize]) -> Result<Layout, TooSmall> {
        let mut backward = runs(backward.iter().rev());
        backward.reverse();
        backward[0].end += 1;
        let forward = runs(forward);
        let order = (0..self.speeds.len()).collect();
        let partition =
            Partition { forward, backward, slices: 1, assignment: Assignment::Stages, order };
        let workload = Workload { round_size: Some(self.speeds.len()), ..self.workload() };
        Planner::new(&self.costs(), &self.machine(), workload).adopt(partition)
    }

    /// Runs the plans of a layout from [`LayerTimes::plan`] or [`LayerTimes::round_robin`].
    pub fn simulate(&self, layout: &Layout) -> ScheduleResult {
        let machine = &self.machine();
        let partition = &layout.partition;
        let rounds = self.micro_batches.div_ceil(layout.round_size);
        let lap = partition.lap();
        let repeats = (1..lap).find(|steps| (steps * rounds).is_multiple_of(lap)).unwrap_or(lap);
        let steps = self.counted(repeats, partition.turns());
        let simulation =
            SimulatedRun { layout, machine, clipping: Clipping::Global, prefetch: Prefetch::On };
        let micro_batches = vec![NOTHING_MUCH; self.micro_batches];
        // A device that is left out counts as idle.
        let lanes = simulation.run(&micro_batches, self.with_next(&steps)).lanes;
        ScheduleResult {
            timeline: Timeline { lanes, workers: (0..self.speeds.len()).collect() },
            steps,
        }
    }

    /// Runs a schedule that [`Baseline::takes`] this job, with so many layers in each stage. The head
    /// joins the last. A backward pass recomputes its layers once its gradient has come.
    pub fn baseline(&self, baseline: Baseline, stages: &[usize]) -> ScheduleResult {
        let machine = self.machine();
        let devices = self.speeds.len();
        let units = runs(stages);
        let order = |device| baseline.order(device, devices, stages.len(), self.micro_batches);
        let orders: Vec<_> = (0..devices).map(order).collect();
        let places: HashMap<_, _> =
            orders.iter().flat_map(|order| order.iter().copied().zip(0..)).collect();
        let length = orders[0].len() as u64;
        let last = stages.len() - 1;
        let id = |step: u64, of: Move| TaskId {
            lane: Lane::Worker(of.stage % devices, StreamKind::Compute),
            index: step * length + places[&of],
        };
        let steps = self.counted(1, 2 * stages.len());
        let mut world = World::new(&machine, Prefetch::On);
        for step in 0..self.with_next(&steps) {
            for &this @ Move { is_backward, stage, micro } in orders.iter().flatten() {
                let mut after = match (is_backward, stage) {
                    (false, 0) => vec![],
                    (false, _) => vec![id(step, Move { stage: stage - 1, ..this })],
                    (true, _) if stage == last => vec![],
                    (true, _) => vec![id(step, Move { stage: stage + 1, ..this })],
                };
                // A step ends on the device where the next begins, so exact ones need no barrier.
                after.retain(|earlier| earlier.lane != id(step, this).lane);
                let layers = stages[stage] as f64;
                let head = if is_backward { self.head.backward } else { self.head.forward };
                let seconds = layers
                    * (self.layer.forward + f64::from(is_backward) * self.layer.backward)
                    + f64::from(stage == last) * head;
                let name = if is_backward { "backward" } else { "forward" };
                let pass = Some((units[stage].clone(), micro));
                let task = Timed { id: id(step, this), after, step, name, pass, time: 0.0..0.0 };
                world.add(
                    task,
                    Price { seconds: seconds / self.speeds[stage % devices], ..Price::default() },
                );
            }
        }
        ScheduleResult {
            timeline: Timeline { lanes: world.play(), workers: (0..devices).collect() },
            steps,
        }
    }

    /// The steps that count, where the assignment `repeats` after so many.
    fn counted(&self, repeats: usize, turns: usize) -> Range<u64> {
        let affordable = (MOST_PASSES / (turns * self.micro_batches)).max(1);
        let is_even = self.speeds.iter().all(|&speed| speed == self.speeds[0]);
        match self.update {
            UpdateMode::Exact if is_even => 0..1,
            UpdateMode::Exact => 0..repeats.min(affordable) as u64,
            UpdateMode::Delayed => {
                let first = SETTLING_STEPS.min(affordable as u64 + 1);
                first..first + repeats.max(2).min(affordable) as u64
            }
        }
    }

    /// A delayed step's last passes run beside the next step's first.
    fn with_next(&self, steps: &Range<u64>) -> u64 {
        steps.end + u64::from(self.update == UpdateMode::Delayed)
    }

    /// Only the layers are trained, so the head may be sliced. A flop is a second.
    fn costs(&self) -> Costs {
        let unit = |flops: PerDirection, trained| UnitCost {
            forward_flops: flops.forward,
            backward_flops: flops.backward,
            trained,
            gradients: trained,
            saved: 1,
            scratch: 1,
            ..UnitCost::default()
        };
        let mut units = vec![unit(self.layer, 1); self.layers];
        units.push(unit(self.head, 0));
        // So much state that no number of activations counts against a layout.
        let block = Block { weights: 1, packed: 1, sum: 1, sent: 1, state: 1 << 30, stored: None };
        Costs {
            decoding: Default::default(),
            units,
            borders: Borders::default(),
            tables: HostTables { frozen: 1, ..HostTables::default() },
            largest: NOTHING_MUCH,
            block,
        }
    }

    fn machine(&self) -> Machine {
        let worker = |&flops_per_second| Worker {
            vram: 1 << 40,
            flops_per_second,
            link_bytes_per_second: f64::INFINITY,
            cores: 0,
        };
        let host = Host {
            ram: 1 << 60,
            spill: Spill::Nothing,
            disk: usize::MAX,
            cores: 1,
            rates: HostRates::INSTANT,
        };
        Machine {
            workers: self.speeds.iter().map(worker).collect(),
            host,
            hop_seconds: self.hop_seconds,
        }
    }

    fn workload(&self) -> Workload {
        Workload {
            micro_batches: self.micro_batches,
            most_micro_batches: self.micro_batches,
            typical: NOTHING_MUCH,
            round_size: None,
            updates: Updates { mode: self.update, clipping: Clipping::Global },
            most_fused: None,
        }
    }
}

/// Runs of these lengths, one after another from 0.
fn runs<'a>(lengths: impl IntoIterator<Item = &'a usize>) -> Vec<Range<usize>> {
    let run = |end: &mut usize, length: &usize| Some(std::mem::replace(end, *end + length)..*end);
    lengths.into_iter().scan(0, run).collect()
}
