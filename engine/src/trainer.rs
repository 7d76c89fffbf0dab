//! The engine's face: `forward_backward`, then `step`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use rpipe_devices::Device;
use rpipe_offload::{AdamW, Notice};
use rpipe_schedules::{Action, Dispatcher, Kind, Layout, Plan, Prefetch, Validator};

use crate::batch::{self, MicroBatch};
use crate::executor::{self, Executor, Signal};
use crate::export::{self, Exported};
use crate::model::{EMBEDDING, HEAD};
use crate::state::{Master, State};
use crate::step::Step;
use crate::trace::{self, Log};
use crate::{
    Adapter, Base, Blueprint, Error, Example, Result, StepHandle, Trace, Weights, adapter,
};

/// How far the caller may run ahead: one step is ending, one running, and one ready behind it.
const STEPS_IN_FLIGHT: u64 = 3;
/// The first steps are traced: this many, or two if their passes have more tasks than the second.
const TRACED_STEPS: u64 = 4;
const MOST_TRACED_TASKS: usize = 20_000;

/// How the weights are trained.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The optimizer.
    pub adam: AdamW,
    /// The most that the whole gradient's norm may be, if it is clipped.
    pub max_grad_norm: Option<f64>,
    /// For a new adapter's values, and for dropout.
    pub seed: u64,
    /// Whether weights are sent ahead.
    pub prefetch: Prefetch,
}

/// A run in progress. Dropping it abandons the work that has not begun, and frees everything.
pub struct Trainer {
    executor: Executor<Step>,
    state: Arc<State>,
    dispatcher: Dispatcher,
    validator: Validator,
    /// The step whose passes are under way, and whose update is not yet committed.
    open: Option<Arc<Step>>,
    steps: u64,
    traced: Vec<Arc<Step>>,
    /// What has yet to be told.
    pin_notice: Option<Notice>,
}

impl Trainer {
    /// Allocates all memory, loads the weights, and starts the workers.
    ///
    /// `devices` are of the kind and number that were planned for. A device keeps what is allocated
    /// on it for as long as it lives, so each trainer should have its own.
    pub fn new(
        blueprint: Arc<Blueprint>,
        devices: Vec<Arc<dyn Device>>,
        weights: &Weights,
        start: Option<&Adapter>,
        settings: Settings,
    ) -> Result<Self> {
        blueprint.model.check(weights, start)?;
        let dispatcher = Dispatcher::new(blueprint.layout.clone(), settings.prefetch);
        let validator = Validator::new(blueprint.layout.clone());
        let state = Arc::new(State::load(blueprint, devices, weights, start, settings)?);
        let (executor, pin_notice) = (executor::start(&state)?, state.pin_notice());
        let (open, traced) = (None, Vec::new());
        Ok(Self { executor, state, dispatcher, validator, open, steps: 0, traced, pin_notice })
    }

    /// The slower paths that the run has had to take. Each is told once.
    pub fn notices(&mut self) -> Vec<Notice> {
        self.pin_notice.take().into_iter().chain(self.state.disk_notices()).collect()
    }

    /// Starts a step's forward and backward passes. It waits only if it is too far ahead.
    pub fn forward_backward(
        &mut self,
        examples: &[Example],
        learning_rate: f64,
    ) -> Result<StepHandle> {
        if self.open.is_some() {
            let help = "call `step` after each `forward_backward`, which takes a whole step's rows";
            return Err(Error::setup("the step before has not been committed", help));
        }
        if !(0.0..f64::INFINITY).contains(&learning_rate) {
            let help = "give a finite learning rate of 0 or more";
            return Err(Error::setup(format!("the learning rate is {learning_rate}"), help));
        }
        let blueprint = Arc::clone(&self.state.blueprint);
        let Blueprint { model, hardware, micro_batch_tokens, capacity, .. } = &*blueprint;
        batch::check(examples, model.config().vocabulary, *capacity)?;
        let ended = (self.steps + 1).saturating_sub(STEPS_IN_FLIGHT);
        self.executor.finish_before(ended)?;
        if ended > 1 && ended == self.traced.len() as u64 && hardware.workers.len() > 1 {
            self.rebalance()?;
        }

        let micros = MicroBatch::pack(examples, *micro_batch_tokens);
        let size =
            |m: &MicroBatch| batch::payload(model.config(), model.dtype(), m.tokens(), m.targets());
        let plan = self.dispatcher.passes(&micros.iter().map(size).collect::<Vec<_>>());
        let mut step = Step::new(self.steps, micros, learning_rate, model.units.len() + 1);
        let most = if plan.tasks.len() > MOST_TRACED_TASKS { 2 } else { TRACED_STEPS };
        step.log = (self.steps < most && self.steps == self.traced.len() as u64).then(Log::default);
        let step = Arc::new(step);
        self.traced.extend(step.log.is_some().then(|| Arc::clone(&step)));
        let tallied = self.submit(plan, &step, |action| matches!(action, Action::Tally { .. }))?;
        self.open = Some(Arc::clone(&step));
        let rows = Vec::from_iter(examples.iter().map(|example| example.input_ids.len()));
        let flops = model.flops(&rows, step.targets);
        Ok(StepHandle { step, tallied, flops })
    }

    /// Commits the step's update, which runs as soon as its gradients allow.
    pub fn step(&mut self) -> Result<()> {
        let early = || Error::setup("there is no step to commit", "call `forward_backward` first");
        let step = self.open.take().ok_or_else(early)?;
        let plan = self.dispatcher.update(self.state.clipping());
        let updated = self.submit(plan, &step, |_| true)?;
        step.updated.get_or_init(|| updated);
        self.steps += 1;
        Ok(())
    }

    /// Waits for every committed update, and writes what is trained into `folder`: a PEFT adapter,
    /// or the model's weights under the names and in the types that its checkpoint had.
    pub fn save(&mut self, folder: &Path, base: &Base) -> Result<()> {
        self.executor.finish_before(self.steps)?;
        let State { blueprint, source, .. } = &*self.state;
        let (model, mut tensors) = (&blueprint.model, Vec::new());
        for unit in 0..=model.units.len() {
            for tensor in &model.tensors(Kind::Trained, unit).list {
                // A tied head is the embedding, and is stored twice only if it was before.
                let tied = tensor.name == HEAD && model.config().tied_head;
                let own = (!tied || source.stored_type(HEAD).is_some()).then_some(&*tensor.name);
                for name in own.into_iter().chain(tied.then_some(EMBEDDING)) {
                    let dtype = source.stored_type(name).unwrap_or(model.usual_saved_type());
                    tensors.push(Exported { name, dtype, unit, tensor });
                }
            }
        }
        let values = &mut Master::new(&self.state, self.steps)?;
        match model.lora() {
            Some(lora) => adapter::write(folder, model, lora, &tensors, values, base),
            None => export::write_model(
                folder,
                &tensors,
                values,
                blueprint.hardware.storage.shard_bytes,
            ),
        }
    }

    /// Waits for those of the first few steps that are committed, and says when their tasks ran.
    pub fn trace(&mut self) -> Result<Trace> {
        let steps = self.steps.min(self.traced.len() as u64);
        self.executor.finish_before(steps)?;
        Trace::new(&self.traced[..steps as usize], self.layout().used_workers())
    }

    /// The stages that the next step will have.
    pub fn layout(&self) -> &Layout {
        self.dispatcher.layout()
    }

    /// Moves the stages' borders, if the traced steps call for it. The first only warmed up.
    fn rebalance(&mut self) -> Result<()> {
        let blueprint @ Blueprint { layout, workload, .. } = &*self.state.blueprint;
        let timings = trace::timings(&self.traced[1..], blueprint)?;
        if let Some(better) = layout.rebalanced(&blueprint.hardware.machine(), *workload, &timings)
        {
            self.dispatcher.change_to(better);
        }
        Ok(())
    }

    /// Runs a plan if it is valid. Returns the signal of each lane's last task that is `wanted`.
    fn submit(
        &mut self,
        plan: Plan,
        step: &Arc<Step>,
        wanted: fn(&Action) -> bool,
    ) -> Result<Vec<Signal>> {
        let bug = |invalid| Error::Fault(format!("a bug in rpipe's planner: {invalid}"));
        self.validator.check(&plan).map_err(bug)?;
        let wanted = plan.tasks.iter().filter(|task| wanted(&task.action));
        let last: BTreeMap<_, _> = wanted.map(|task| (task.id.lane, task.id)).collect();
        self.executor.submit(plan, step);
        Ok(last.into_values().filter_map(|id| self.executor.signal(id)).collect())
    }
}
