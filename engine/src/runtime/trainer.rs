//! The engine's face: `forward_backward`, then `step`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rpipe_devices::check::answers;
use rpipe_devices::{DType, Device};
use rpipe_offload::Notice;
use rpipe_schedules::{Action, DecodingRound, Dispatcher, Layout, Purpose, TaskGraph, Validator};

use super::executor;
use super::lanes::{Executor, Signal};
use super::log::{Log, LoggedTasks};
use super::loss::CustomLoss;
use super::settings::{Start, TrainerSettings};
use super::state::State;
use super::state::master::Types;
use super::step::{Step, StepHandle};
use super::trace::{self, Trace};
use super::watch::pace::TaskSpeeds;
use super::watch::stalls::Watchdog;
use crate::adapters::files::{Adapter, Base};
use crate::batch::{self, Example, MicroBatch};
use crate::error::{Error, Result};
use crate::model::loaded::LoadedModel;
use crate::planning::execution_plan::ExecutionPlan;
use crate::weights::export;
use crate::weights::folder::Folder;
use crate::weights::source::Weights;

/// How far the caller may run ahead: one step is ending, one running, and one ready behind it.
const STEPS_IN_FLIGHT: u64 = 3;
/// The first steps are traced: this many, or two if their passes have more tasks than the second.
const TRACED_STEPS: u64 = 4;
const MOST_TRACED_TASKS: usize = 20_000;

/// What a failure has left.
#[derive(Debug)]
pub struct FailureReport {
    /// The workers that no longer answer.
    pub lost: Vec<usize>,
    /// Whether the host's state is just that after [`Trainer::steps`] steps, and so can be saved.
    pub is_whole: bool,
}

/// Cuts a batch into micro-batches of up to so many tokens.
pub(crate) trait Pack: FnOnce(usize) -> Vec<MicroBatch> {}

impl<F: FnOnce(usize) -> Vec<MicroBatch>> Pack for F {}

/// A run in progress. Dropping it abandons the work that has not begun, and frees everything.
pub struct Trainer {
    executor: Executor<Step>,
    pub(super) state: Arc<State>,
    dispatcher: Dispatcher,
    validator: Validator,
    /// The step whose passes are under way, and whose update is not yet committed.
    open: Option<Arc<Step>>,
    /// The committed steps that may be unfinished, each with its serial number.
    running: VecDeque<(u64, Arc<Step>)>,
    /// How many steps this trainer has committed.
    steps: u64,
    /// The same, with the batches of evaluations.
    serial: u64,
    traced: Vec<Arc<Step>>,
    /// How many of them came before an evaluation parted them, which would pass for a wait.
    unbroken: Option<u64>,
    watchdog: Watchdog,
    pace: TaskSpeeds,
    /// What has yet to be told.
    notices: Vec<Notice>,
    /// What the logits are divided by, in all but decoding.
    temperature: f32,
}

impl Trainer {
    /// Allocates all memory, loads the weights, and starts the workers.
    ///
    /// `devices` are of the kind and number that were planned for. A device keeps what is allocated
    /// on it for as long as it lives, so each trainer should have its own.
    pub fn new(
        plan: Arc<ExecutionPlan>,
        devices: Vec<Arc<dyn Device>>,
        start: Start,
        settings: TrainerSettings,
    ) -> Result<Self> {
        plan.model.check(start.weights, start.adapter)?;
        Self::load(plan, devices, start, settings)
    }

    /// For a `plan` that is [`ExecutionPlan::for_decoding`], of a model that has the
    /// [`LoadedModel::structure`] for `adapter`. It can only serve a [`Decoder`](crate::Decoder).
    pub fn for_decoding(
        plan: ExecutionPlan,
        device: Arc<dyn Device>,
        weights: &Weights,
        adapter: Option<&Adapter>,
    ) -> Result<Self> {
        LoadedModel::check(&plan.model, weights, adapter)?;
        let start = Start { weights, adapter, resume: None };
        Self::load(Arc::new(plan), vec![device], start, TrainerSettings::IDLE)
    }

    fn load(
        plan: Arc<ExecutionPlan>,
        devices: Vec<Arc<dyn Device>>,
        start: Start,
        settings: TrainerSettings,
    ) -> Result<Self> {
        let state = Arc::new(State::load(Arc::clone(&plan), devices, start, settings)?);
        Ok(Self {
            executor: executor::start(&state)?,
            dispatcher: Dispatcher::new(plan.layout.clone(), settings.prefetch),
            validator: Validator::new(plan.layout.clone()),
            open: None,
            running: VecDeque::new(),
            steps: 0,
            serial: 0,
            traced: Vec::new(),
            unbroken: None,
            temperature: 1.0,
            pace: TaskSpeeds::new(plan.layout.workers(), settings.patience),
            watchdog: Watchdog::new(plan, settings.patience),
            notices: Vec::from_iter(state.pin_notice()),
            state,
        })
    }

    /// The slower paths that the run has had to take, and the workers that have slowed. Each is told
    /// once.
    pub fn notices(&mut self) -> Vec<Notice> {
        self.notices.drain(..).chain(self.state.disk_notices()).collect()
    }

    /// For another thread to poll.
    pub fn watchdog(&self) -> Watchdog {
        self.watchdog.clone()
    }

    /// How many steps of the run are committed, a checkpoint's included.
    pub fn steps(&self) -> u64 {
        self.state.first_step + self.steps
    }

    /// Starts a step's forward and backward passes. It waits only if it is too far ahead.
    pub fn forward_backward(
        &mut self,
        examples: &[Example],
        learning_rate: f64,
    ) -> Result<StepHandle> {
        self.check(examples)?;
        self.train(|limit| MicroBatch::pack(examples, limit), learning_rate)
    }

    /// The same, with another `loss` than the mean cross-entropy. Its groups must be whole.
    pub fn forward_backward_with(
        &mut self,
        examples: &[Example],
        learning_rate: f64,
        loss: CustomLoss,
    ) -> Result<StepHandle> {
        self.check(examples)?;
        let size = loss.group_size;
        batch::check_groups(examples, size, self.state.plan.capacity)?;
        self.train_on(
            |limit| MicroBatch::pack_groups(examples, size, limit),
            learning_rate,
            Some(loss),
        )
    }

    /// From the next batch on, log-probabilities are those of the logits over `temperature`.
    pub fn set_temperature(&mut self, temperature: f32) {
        self.temperature = temperature;
    }

    /// [`Trainer::forward_backward`] for a checked batch, which `pack` cuts up once it is its turn.
    pub(crate) fn train(&mut self, pack: impl Pack, learning_rate: f64) -> Result<StepHandle> {
        self.train_on(pack, learning_rate, None)
    }

    fn train_on(
        &mut self,
        pack: impl Pack,
        learning_rate: f64,
        loss: Option<CustomLoss>,
    ) -> Result<StepHandle> {
        if !(0.0..f64::INFINITY).contains(&learning_rate) {
            let help = "give a finite learning rate of 0 or more";
            return Err(Error::setup(format!("the learning rate is {learning_rate}"), help));
        }
        let (mut step, graph) = self.plan_passes(Purpose::Training, pack)?;
        let most = if graph.tasks.len() > MOST_TRACED_TASKS { 2 } else { TRACED_STEPS };
        let is_traced = self.steps < most && self.steps == self.traced.len() as u64;
        step.learning_rate = learning_rate;
        step.custom_loss = loss;
        step.log = if is_traced {
            Some(Log::new(LoggedTasks::All))
        } else {
            self.pace.wants_a_step().then(|| Log::new(LoggedTasks::Passes))
        };
        let handle = self.start(step, graph)?;
        self.traced.extend(is_traced.then(|| Arc::clone(&handle.step)));
        self.open = Some(Arc::clone(&handle.step));
        Ok(handle)
    }

    /// Commits the step's update, which runs as soon as its gradients allow.
    pub fn step(&mut self) -> Result<()> {
        let early = || Error::setup("there is no step to commit", "call `forward_backward` first");
        let step = self.open.take().ok_or_else(early)?;
        let graph = self.dispatcher.update(self.state.clipping());
        let updated = self.submit(graph, &step, |_| true)?;
        step.updated.get_or_init(|| updated);
        self.running.push_back((self.serial, step));
        self.steps += 1;
        self.serial += 1;
        Ok(())
    }

    /// Starts a batch's forward passes alone, on the weights that have every committed update. It
    /// changes no state. The handle's report cannot be read.
    pub fn evaluate(&mut self, examples: &[Example]) -> Result<StepHandle> {
        self.check(examples)?;
        self.score(|limit| MicroBatch::pack(examples, limit))
    }

    /// The same on the weights that the run began with, which the plan must keep.
    pub fn evaluate_reference(&mut self, examples: &[Example]) -> Result<StepHandle> {
        self.check(examples)?;
        if !self.layout().costs.decoding.keeps_reference {
            let help = "set train.objective = \"grpo\", and grpo.beta above 0";
            return Err(Error::setup("the job does not keep the weights that it began with", help));
        }
        self.score_for(Purpose::Reference, |limit| MicroBatch::pack(examples, limit))
    }

    /// [`Trainer::evaluate`] for a checked batch.
    pub(crate) fn score(&mut self, pack: impl Pack) -> Result<StepHandle> {
        self.score_for(Purpose::Evaluation, pack)
    }

    fn score_for(&mut self, purpose: Purpose, pack: impl Pack) -> Result<StepHandle> {
        let (step, graph) = self.plan_passes(purpose, pack)?;
        let handle = self.start(step, graph)?;
        self.interrupt();
        Ok(handle)
    }

    /// Runs a step of decoding to its end.
    pub(super) fn decode(&mut self, step: Step, rounds: &[DecodingRound]) -> Result<()> {
        self.check_turn()?;
        let graph = self.dispatcher.decode(rounds);
        self.submit(graph, &Arc::new(step), |_| false)?;
        self.interrupt();
        self.finish_before(self.serial)
    }

    /// Counts passes that are no step's.
    fn interrupt(&mut self) {
        self.serial += 1;
        self.unbroken = self.unbroken.or((self.steps > 0).then_some(self.steps));
    }

    /// Waits for every committed update, and writes what is trained into `folder`: a PEFT adapter,
    /// or the model's weights under the names that its files had.
    pub fn save(&mut self, folder: &Folder, base: &Base) -> Result<()> {
        self.finish_before(self.serial)?;
        self.state.save_weights(folder, base, self.steps, Types::Result)
    }

    /// The type in which [`Trainer::save`] writes a whole model, going by its embedding.
    pub fn saved_type(&self) -> DType {
        export::float_type(
            self.state.saved_type(self.state.plan.model.architecture().names.embedding),
        )
    }

    /// As [`Trainer::save`], but in f32, with all else that [`Start::resume`] needs. It seals the
    /// folder. The passes of an open step change no state, and go on meanwhile.
    pub fn checkpoint(
        &mut self,
        folder: &Folder,
        base: &Base,
        fingerprint: serde_json::Value,
    ) -> Result<()> {
        // Only the host's tasks are waited for, as a worker may have failed since.
        self.running.iter().try_for_each(|(_, step)| step.finished())?;
        self.state.save_weights(folder, base, self.steps, Types::Master)?;
        self.state.save_optimizer(folder, self.steps, fingerprint)
    }

    /// After a failure: lets all tasks end, forgets the steps that did not, and tries each worker.
    /// The trainer can then do no more than save a checkpoint.
    pub fn salvage(&mut self) -> FailureReport {
        self.executor.drain();
        let ended = self.running.iter().take_while(|(_, step)| step.finished().is_ok()).count();
        let unfinished = self.running.split_off(ended);
        self.steps -= unfinished.len() as u64;
        let devices = self.state.devices.iter().enumerate();
        FailureReport {
            lost: devices.filter(|(_, it)| answers(it.as_ref()).is_err()).map(|it| it.0).collect(),
            is_whole: !unfinished.iter().any(|(_, step)| step.is_updating.load(Ordering::Relaxed)),
        }
    }

    /// Waits for those of the first few steps that are committed, and says when their tasks ran.
    pub fn trace(&mut self) -> Result<Trace> {
        let count = self.steps.min(self.unbroken.unwrap_or(u64::MAX));
        let traced = &self.traced[..self.traced.len().min(count as usize)];
        traced.iter().try_for_each(|step| step.finished())?;
        Trace::new(traced, self.layout().used_workers())
    }

    /// The stages that the next step will have.
    pub fn layout(&self) -> &Layout {
        self.dispatcher.layout()
    }

    /// Refuses what [`Trainer::forward_backward`] and [`Trainer::evaluate`] could not take now.
    pub fn check(&self, examples: &[Example]) -> Result<()> {
        self.check_turn()?;
        let ExecutionPlan { model, capacity, .. } = &*self.state.plan;
        batch::check(examples, model.architecture().vocabulary, *capacity)
    }

    pub(crate) fn check_turn(&self) -> Result<()> {
        if self.open.is_some() {
            let help = "call `step` after each `forward_backward`, which takes a whole step's rows";
            return Err(Error::setup("the step before has not been committed", help));
        }
        Ok(())
    }

    /// Waits for every committed update, and reads one tensor of an f32 model.
    #[cfg(feature = "burn")]
    pub(crate) fn values(&mut self, unit: usize, name: &str) -> Result<Vec<f32>> {
        use rpipe_schedules::Owner;
        use rpipe_schedules::WeightKind::{Frozen, Trained};
        self.finish_before(self.serial)?;
        let model = &self.state.plan.model;
        let all = [Frozen, Trained].map(|kind| {
            model.tensors(kind, Owner::Unit(unit)).list.iter().map(move |it| (kind, it))
        });
        let (kind, tensor) = (all.into_iter().flatten().find(|(_, it)| it.name == name))
            .ok_or_else(|| Error::Fault(format!("there is no {name}")))?;
        self.state.values(kind, Owner::Unit(unit), tensor, self.steps)
    }

    /// Waits until it is not too far ahead, packs a batch, and plans its passes.
    fn plan_passes(&mut self, purpose: Purpose, pack: impl Pack) -> Result<(Step, TaskGraph)> {
        let plan = Arc::clone(&self.state.plan);
        let ExecutionPlan { model, hardware, micro_batch_tokens, .. } = &*plan;
        self.finish_before((self.serial + 1).saturating_sub(STEPS_IN_FLIGHT))?;
        let ended = (self.steps + 1).saturating_sub(STEPS_IN_FLIGHT);
        let is_time = ended > 1 && ended == self.traced.len() as u64;
        if is_time && purpose == Purpose::Training && hardware.workers.len() > 1 {
            self.rebalance()?;
        }

        let micros = pack(*micro_batch_tokens);
        let size = |micro: &MicroBatch| micro.payload(model.widths, model.dtype());
        let graph = self.dispatcher.passes_for(purpose, &Vec::from_iter(micros.iter().map(size)));
        let mut step = Step::new(self.steps(), purpose, micros);
        step.logit_factor = self.temperature.recip();
        Ok((step, graph))
    }

    fn start(&mut self, step: Step, graph: TaskGraph) -> Result<StepHandle> {
        let step = Arc::new(step);
        // A handle's loss then waits for the last draw.
        let draws = self.state.plan.model.shares_generator();
        let is_wanted = |action: &Action| draws || matches!(action, Action::Tally { .. });
        let tallied = self.submit(graph, &step, is_wanted)?;
        let rows = Vec::from_iter(step.micros.iter().flat_map(MicroBatch::rows));
        let flops = self.state.plan.model.flops(&rows, step.loss_tokens);
        Ok(StepHandle { step, tallied, flops })
    }

    /// Waits for all that was submitted before `serial`.
    fn finish_before(&mut self, serial: u64) -> Result<()> {
        self.executor.finish_before(serial)?;
        self.watchdog.forget_before(serial);
        while let Some((_, step)) = self.running.pop_front_if(|(own, _)| *own < serial) {
            self.notices.extend(self.pace.judge(&step, &self.state.plan)?);
        }
        Ok(())
    }

    /// Moves the stages' borders, if the traced steps call for it. The first only warmed up.
    fn rebalance(&mut self) -> Result<()> {
        let plan @ ExecutionPlan { layout, workload, .. } = &*self.state.plan;
        let timings = trace::timings(&self.traced[1..], plan)?;
        if let Some(better) = layout.rebalanced(&plan.hardware.machine(), *workload, &timings) {
            self.dispatcher.change_to(better);
        }
        Ok(())
    }

    /// Runs a task graph if it is valid. Returns the signal of each lane's last task that is `wanted`.
    fn submit(
        &mut self,
        graph: TaskGraph,
        step: &Arc<Step>,
        wanted: impl Fn(&Action) -> bool,
    ) -> Result<Vec<Signal>> {
        let bug = |invalid| Error::Fault(format!("a bug in rpipe's planner: {invalid}"));
        self.validator.check(&graph).map_err(bug)?;
        let wanted = graph.tasks.iter().filter(|task| wanted(&task.action));
        let last: BTreeMap<_, _> = wanted.map(|task| (task.id.lane, task.id)).collect();
        let expected = graph.tasks.iter().map(|task| self.watchdog.expect(task, step)).collect();
        self.executor.submit(graph, self.serial, step);
        self.watchdog.add(expected, self.serial, |id| self.executor.signal(id));
        Ok(last.into_values().filter_map(|id| self.executor.signal(id)).collect())
    }
}
