//! Replays plans with symbols in place of bytes, to see that each task reads what it should.

mod passes;

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use crate::hazards::Hazards;
use crate::{
    Action, Buffer, Chunk, HostSlot, Lane, Layout, Owner, Purpose, Span, StreamKind, Task,
    TaskGraph, WeightKind,
};

/// A plan that must not run.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the plan of step {step} is invalid: {problem}")]
pub struct Invalid {
    step: u64,
    problem: String,
}

/// A micro-batch of a step.
type Micro = (u64, usize);

/// What some bytes hold.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Value {
    Frozen(Chunk),
    Trained {
        chunk: Chunk,
        updates: u64,
    },
    State {
        chunk: Chunk,
        updates: u64,
    },
    /// A turn that takes gradients may need them in more forms than one that does not.
    Unpacked {
        unit: usize,
        step: u64,
        purpose: Purpose,
        is_for_gradients: bool,
    },
    Batch(Micro),
    Input {
        of: Micro,
        unit: usize,
    },
    InputGradient {
        of: Micro,
        unit: usize,
    },
    Saved {
        of: Micro,
        unit: usize,
    },
    AttentionOutput {
        of: Micro,
        unit: usize,
    },
    Losses(Micro),
    Logits(Micro),
    Zeros(Chunk),
    /// Of these micro-batches. A tied table's lacks the embedding's share of the last `pending`.
    Gradient {
        chunk: Chunk,
        step: u64,
        micros: Range<usize>,
        pending: usize,
    },
}

/// Checks the plans of a run, one after another.
#[derive(Debug)]
pub struct Validator {
    layout: Layout,
    sizes: HashMap<Buffer, usize>,
    hazards: Hazards,
    /// For each buffer, its values by their starts, each with its end.
    contents: HashMap<Buffer, BTreeMap<usize, (usize, Value)>>,
    /// The next losses to be tallied.
    tallied: Micro,
    step: u64,
    purpose: Purpose,
    micro_batches: usize,
}

type Check = Result<(), String>;

fn ensure(holds: bool, problem: &str) -> Check {
    if holds { Ok(()) } else { Err(problem.into()) }
}

impl Validator {
    /// Starts with the weights on the host, and nothing anywhere else.
    pub fn new(layout: Layout) -> Self {
        let locations = layout.locations();
        let mut sizes: HashMap<_, _> = locations.iter().map(|h| (h.buffer, h.bytes.end)).collect();
        for worker in 0..layout.workers() {
            sizes
                .extend(layout.device_buffers(worker).map(|(b, n)| (Buffer::Device(worker, b), n)));
        }
        let contents = locations.into_iter().filter_map(|Span { buffer, bytes }| {
            let (Buffer::Host(name) | Buffer::Disk(name)) = buffer else { return None };
            let value = match name {
                HostSlot::Frozen { chunk } => Value::Frozen(chunk),
                HostSlot::Trained { chunk, .. } | HostSlot::Reference { chunk } => {
                    Value::Trained { chunk, updates: 0 }
                }
                HostSlot::State { chunk } => Value::State { chunk, updates: 0 },
                _ => return None,
            };
            Some((buffer, BTreeMap::from([(0, (bytes.end, value))])))
        });
        Self {
            contents: contents.collect(),
            layout,
            sizes,
            hazards: Hazards::default(),
            tallied: (0, 0),
            step: 0,
            purpose: Purpose::Training,
            micro_batches: 0,
        }
    }

    /// Accepts the next plan, or says what is wrong with it.
    pub fn check(&mut self, plan: &TaskGraph) -> Result<(), Invalid> {
        self.step = plan.step;
        self.purpose = plan.purpose;
        self.micro_batches = plan.micro_batches;
        let invalid = |problem| Invalid { step: plan.step, problem };
        for task in &plan.tasks {
            let checked = self.place(task).and_then(|()| self.replay(&task.action));
            checked.map_err(|problem| invalid(format!("{problem}, at `{task}`")))?;
        }
        self.complete(plan).map_err(invalid)
    }

    /// Checks the task's lane, its waits and the bounds of its spans.
    fn place(&mut self, task: &Task) -> Check {
        let lane = task.id.lane;
        ensure(task.id == self.hazards.next(lane), "a task is out of its lane's order")?;
        ensure(suits(lane, &task.action), "a task is on the wrong lane")?;
        for (span, _) in task.action.accesses() {
            let inside = self.sizes.get(&span.buffer).is_some_and(|&size| span.bytes.end <= size);
            ensure(inside, "a span is outside its buffer")?;
        }
        for &earlier in &task.after {
            let exists = earlier.index < self.hazards.next(earlier.lane).index;
            ensure(exists, "a task waits for a later one")?;
            self.hazards.wait(lane, earlier);
        }
        if let Some(other) = self.hazards.unmet(lane, &task.action).first() {
            return Err(format!("a task races with {other}"));
        }
        self.hazards.append(lane, &task.action);
        Ok(())
    }

    fn replay(&mut self, action: &Action) -> Check {
        let step = self.step;
        match action {
            Action::Embed { micro, table, batch, output } => {
                let chunks = Vec::from_iter(self.layout.table_chunks());
                ensure(chunks.len() == table.len(), "the embedding is not read whole")?;
                for ((kind, chunk), span) in chunks.into_iter().zip(table) {
                    self.expect(span, self.weights(kind, chunk))?;
                }
                self.write(batch, Some(Value::Batch((step, *micro))));
                self.write(output, Some(Value::Input { of: (step, *micro), unit: 0 }));
            }
            Action::EmbedBackward { chunk, micros, gradients, sum } => {
                let owned = self.layout.costs.trained_table_owners().any(|it| it == chunk.owner);
                ensure(owned && gradients.len() == micros.len(), "this is not the embedding")?;
                for (micro, gradient) in micros.clone().zip(gradients) {
                    self.expect(gradient, Value::InputGradient { of: (step, micro), unit: 0 })?;
                }
                if self.layout.costs.is_tied(chunk.owner) {
                    self.expect(sum, self.gradient(*chunk, 0..micros.end, micros.len()))?;
                } else if micros.start > 0 {
                    self.expect(sum, self.gradient(*chunk, 0..micros.start, 0))?;
                }
                self.write(sum, Some(self.gradient(*chunk, 0..micros.end, 0)));
            }
            Action::Copy { from, to } => {
                ensure(from.bytes.len() == to.bytes.len(), "a copy's ends differ in size")?;
                let value = self.read(from).ok_or("a copy reads nothing whole")?.clone();
                self.write(to, Some(value));
            }
            Action::Narrow { from, to } => {
                let block = self.layout.costs.block;
                let fits = from.bytes.len() * block.sent == to.bytes.len() * block.sum;
                ensure(fits, "narrowed gradients have the wrong size")?;
                self.write(to, self.read(from).cloned());
            }
            Action::Clear { units, gradients } => {
                for (chunk, span) in self.gradients(units, gradients)? {
                    self.write(&span, Some(Value::Zeros(chunk)));
                }
            }
            Action::Pass(pass) => self.pass(pass)?,
            Action::Tally { micro, losses } => {
                ensure(self.tallied == (step, *micro), "losses are tallied out of order")?;
                self.expect(losses, Value::Losses((step, *micro)))?;
                let last = micro + 1 == self.micro_batches;
                self.tallied = if last { (step + 1, 0) } else { (step, micro + 1) };
            }
            Action::Accumulate { chunk, micros, gradient, sum } => {
                self.expect(gradient, self.gradient(*chunk, micros.clone(), 0))?;
                if micros.start > 0 {
                    self.expect(sum, self.gradient(*chunk, 0..micros.start, 0))?;
                }
                let pending = if self.layout.costs.is_tied(chunk.owner) { micros.len() } else { 0 };
                self.write(sum, Some(self.gradient(*chunk, 0..micros.end, pending)));
            }
            Action::Norm { sums } => {
                let chunks = sums.iter().map(|(chunk, _)| *chunk);
                ensure(
                    chunks.eq(self.layout.all_chunks(WeightKind::Trained)),
                    "the norm misses a sum",
                )?;
                for (chunk, sum) in sums {
                    self.expect(sum, self.gradient(*chunk, 0..self.micro_batches, 0))?;
                }
            }
            &Action::Update { chunk, ref sum, ref state, ref from, ref to } => {
                self.expect(sum, self.gradient(chunk, 0..self.micro_batches, 0))?;
                self.expect(state, Value::State { chunk, updates: step })?;
                self.expect(from, Value::Trained { chunk, updates: step })?;
                self.write(state, Some(Value::State { chunk, updates: step + 1 }));
                self.write(to, Some(Value::Trained { chunk, updates: step + 1 }));
            }
        }
        Ok(())
    }

    /// The version of a chunk that this step must read.
    fn weights(&self, kind: WeightKind, chunk: Chunk) -> Value {
        let updates = match self.purpose {
            Purpose::Training => self.step.saturating_sub(self.layout.update.copies() as u64 - 1),
            Purpose::Evaluation | Purpose::Decoding => self.step,
            Purpose::Reference => 0,
        };
        match kind {
            WeightKind::Frozen => Value::Frozen(chunk),
            WeightKind::Trained => Value::Trained { chunk, updates },
        }
    }

    /// Checks that the plan leaves every result at its location.
    fn complete(&mut self, plan: &TaskGraph) -> Check {
        if self.purpose == Purpose::Decoding {
            return Ok(());
        }
        ensure(self.tallied == (self.step + 1, 0), "a micro-batch's losses are never tallied")?;
        if self.purpose != Purpose::Training {
            self.tallied = (self.step, 0);
            return Ok(());
        }
        let is_update = plan.tasks.iter().any(|task| task.id.lane == Lane::Update);
        let is_norm = |task: &Task| matches!(task.action, Action::Norm { .. });
        ensure(!is_update || plan.tasks.iter().any(is_norm), "the norm is never taken")?;
        let copy = self.step as usize % self.layout.update.copies();
        let updates = self.step + 1;
        let holds = |buffer, value| self.expect(&self.layout.location(buffer), value);
        self.layout.all_chunks(WeightKind::Trained).try_for_each(|chunk| {
            if !is_update {
                let whole = self.gradient(chunk, 0..self.micro_batches, 0);
                return holds(HostSlot::Sum { chunk, copy }, whole);
            }
            holds(HostSlot::State { chunk }, Value::State { chunk, updates })?;
            holds(HostSlot::Trained { chunk, copy }, Value::Trained { chunk, updates })
        })
    }

    fn gradient(&self, chunk: Chunk, micros: Range<usize>, pending: usize) -> Value {
        Value::Gradient { chunk, step: self.step, micros, pending }
    }

    fn gradients(&self, units: &Range<usize>, span: &Span) -> Result<Vec<(Chunk, Span)>, String> {
        let bytes = |chunk| {
            self.layout.extent(WeightKind::Trained, chunk, self.layout.costs.block.sum).len()
        };
        self.shares(units.clone(), WeightKind::Trained, span, bytes)
    }

    /// Each chunk's part of `span`.
    fn shares(
        &self,
        units: impl Iterator<Item = usize>,
        kind: WeightKind,
        span: &Span,
        bytes: impl Fn(Chunk) -> usize,
    ) -> Result<Vec<(Chunk, Span)>, String> {
        let mut shares = Vec::new();
        let mut end = 0;
        for chunk in units.flat_map(|unit| self.layout.chunks(kind, Owner::Unit(unit))) {
            let bytes = bytes(chunk);
            shares.push((chunk, span.part(end..end + bytes)));
            end += bytes;
        }
        ensure(end == span.bytes.len(), "a span's size is not that of its units")?;
        Ok(shares)
    }

    fn read(&self, span: &Span) -> Option<&Value> {
        let (end, value) = self.contents.get(&span.buffer)?.get(&span.bytes.start)?;
        (*end == span.bytes.end).then_some(value)
    }

    fn expect(&self, span: &Span, expected: Value) -> Check {
        match self.read(span) {
            Some(found) if *found == expected => Ok(()),
            found => Err(format!("{span} should hold {expected:?}, but holds {found:?}")),
        }
    }

    fn write(&mut self, Span { buffer, bytes }: &Span, value: Option<Value>) {
        if bytes.is_empty() {
            return;
        }
        let contents = self.contents.entry(*buffer).or_default();
        while let Some((&start, (end, _))) = contents.range(..bytes.end).next_back()
            && *end > bytes.start
        {
            contents.remove(&start);
        }
        contents.extend(value.map(|value| (bytes.start, (bytes.end, value))));
    }
}

/// Whether `lane` can do `action`, and reach all that it touches.
fn suits(lane: Lane, action: &Action) -> bool {
    use StreamKind::{ActivationsDown, ActivationsUp, Compute, GradientsDown, WeightsUp};
    let in_ram = |span: &Span| matches!(span.buffer, Buffer::Host(_));
    let on = |worker, span: &Span| matches!(span.buffer, Buffer::Device(at, _) if at == worker);
    let all = |holds: &dyn Fn(&Span) -> bool| action.accesses().iter().all(|(span, _)| holds(span));
    match (lane, action) {
        (Lane::Feed, Action::Embed { batch, output, .. }) => in_ram(batch) && in_ram(output),
        (Lane::Update, Action::Norm { .. }) => true,
        (
            Lane::Reduce,
            Action::Tally { .. } | Action::Accumulate { .. } | Action::EmbedBackward { .. },
        )
        | (Lane::Update, Action::Update { .. }) => all(&in_ram),
        (Lane::Worker(worker, Compute), Action::Clear { .. } | Action::Pass(_))
        | (Lane::Worker(worker, GradientsDown), Action::Narrow { .. }) => {
            all(&|span| on(worker, span))
        }
        (Lane::Worker(worker, ActivationsUp | WeightsUp), Action::Copy { from, to })
        | (
            Lane::Worker(worker, ActivationsDown | GradientsDown),
            Action::Copy { from: to, to: from },
        ) => in_ram(from) && on(worker, to),
        // Only staging is aligned for direct I/O.
        (Lane::Read(_), Action::Copy { from, to })
        | (Lane::Write(_), Action::Copy { from: to, to: from }) => {
            from.on_disk() && matches!(to.buffer, Buffer::Host(HostSlot::Staging { .. }))
        }
        _ => false,
    }
}
