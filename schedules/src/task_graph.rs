//! The plan: tasks, and the lanes that they run on.

use std::fmt;
use std::ops::Range;

use crate::{Chunk, Span};

/// A queue of tasks that run one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// On the host: lays out micro-batches and looks their embeddings up.
    Feed,
    /// On the host: sums losses and gradients as they arrive.
    Reduce,
    /// On the host: the optimizer.
    Update,
    /// One stream of the worker with this index.
    Worker(usize, StreamKind),
    /// From the disk to staging.
    Read(Route),
    /// From staging to the disk.
    Write(Route),
}

/// Whom a lane of the disk serves. Each has its own, so that none waits behind another's full ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Route {
    /// The weights of the worker with this index.
    Weights(usize),
    /// Its kept activations.
    Activations(usize),
    /// [`Lane::Reduce`].
    Sums,
    /// [`Lane::Update`].
    Updates,
}

/// A worker's streams. Activations have their own, so that they never queue behind weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "the names say it")]
pub enum StreamKind {
    Compute,
    ActivationsUp,
    WeightsUp,
    ActivationsDown,
    GradientsDown,
}

impl StreamKind {
    /// Every kind.
    pub const ALL: [Self; 5] = [
        Self::Compute,
        Self::ActivationsUp,
        Self::WeightsUp,
        Self::ActivationsDown,
        Self::GradientsDown,
    ];
}

/// A task's place in its lane, counted over all steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId {
    /// Where it runs.
    pub lane: Lane,
    /// How many tasks run there before it.
    pub index: u64,
}

/// One micro-batch's way through a run of units. Their weights lie one after another.
#[derive(Clone, Debug)]
pub struct Pass {
    /// Which units.
    pub units: Range<usize>,
    /// Which micro-batch of the step.
    pub micro: usize,
    /// Those of the units' frozen weights that stay on the worker.
    pub cached: Span,
    /// The rest of them.
    pub frozen: Span,
    /// The units' trained weights.
    pub trained: Span,
    /// Their packed weights, unpacked, if the turn keeps them so.
    pub unpacked: Span,
    /// Whether this is the turn's first pass through the units, which fills `unpacked`.
    pub is_first: bool,
    /// The description of the micro-batch.
    pub batch: Span,
    /// What the units save for their backward passes.
    pub saved: Span,
    /// The saved attention outputs of those of the units that have theirs kept.
    pub attention_outputs: Span,
    /// Room to work in.
    pub scratch: Span,
    /// What is done.
    pub work: Work,
}

/// What a pass does. Going backward, `output` is the gradient of the first unit's input, and the
/// weights' `gradients` are added to.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Work {
    /// Runs the units forward. Each saves over what the one before saved.
    Forward { input: Span, output: Span },
    /// The same, but all that they save is held for their backward pass.
    Hold { input: Span, output: Span },
    /// Runs the units forward for what they save, overwriting `input`, and stops short of the last
    /// one's output. It needs no gradient yet.
    Recompute { input: Span },
    /// Runs the units backward from `seed`, the gradient of their output.
    Backward { seed: Span, output: Span, gradients: Span },
    /// Runs the last units forward to the `losses`, overwriting `input`, and then backward.
    Fused { input: Span, losses: Span, output: Span, gradients: Span },
    /// Runs the last units forward to the `losses`, overwriting `input`, and no further.
    Score { input: Span, losses: Span },
    /// Runs the units on the newest tokens of some texts, in place in `input`, and extends their `caches`.
    /// The LM head runs only if there are `logits`.
    Decode { input: Span, caches: Span, logits: Option<Logits> },
}

/// Where a step of decoding writes its logits.
#[derive(Clone, Debug)]
pub struct Logits {
    /// Those of every row, padding included.
    pub all: Span,
    /// How many bytes at the front are of texts.
    pub wanted: usize,
}

impl Work {
    /// Whether it is part of a turn that takes gradients.
    pub fn is_for_gradients(&self) -> bool {
        matches!(self, Self::Recompute { .. } | Self::Backward { .. } | Self::Fused { .. })
    }

    /// A word for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Forward { .. } | Self::Hold { .. } | Self::Score { .. } => "forward",
            Self::Decode { .. } => "decode",
            Self::Recompute { .. } => "recompute",
            Self::Backward { .. } | Self::Fused { .. } => "backward",
        }
    }
}

/// What a task does.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Action {
    /// Writes a micro-batch's description to `batch`, and the first unit's input to `output`. The
    /// embedding is among the weights in `table`, whose spans may be on disk.
    Embed { micro: usize, table: Vec<Span>, batch: Span, output: Span },
    /// Adds the `gradients` of a round's embeddings to the rows of `sum` that they came from.
    EmbedBackward { chunk: Chunk, micros: Range<usize>, gradients: Vec<Span>, sum: Span },
    /// An upload, a download, a read or a write.
    Copy { from: Span, to: Span },
    /// Rounds gradients to the type that they are sent in.
    Narrow { from: Span, to: Span },
    /// Zeroes a stage's gradients.
    Clear { units: Range<usize>, gradients: Span },
    /// Runs units.
    Pass(Box<Pass>),
    /// Adds a micro-batch's losses to the step's.
    Tally { micro: usize, losses: Span },
    /// Adds the gradient from the round of `micros` to its `sum`; the first round replaces that.
    Accumulate { chunk: Chunk, micros: Range<usize>, gradient: Span, sum: Span },
    /// Takes the norm of all `sums`, whose squares were added up as they became whole.
    Norm { sums: Vec<(Chunk, Span)> },
    /// Applies `sum` to the weights in `from`, giving those in `to`, which may be the same span.
    Update { chunk: Chunk, sum: Span, state: Span, from: Span, to: Span },
}

/// How a task touches a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It leaves the bytes as they are.
    Read,
    /// It changes them, and may read them too.
    Write,
}

impl Action {
    /// Every span that the task touches.
    pub fn accesses(&self) -> Vec<(&Span, Access)> {
        use Access::{Read, Write};
        match self {
            Self::Embed { table, batch, output, .. } => table
                .iter()
                .map(|table| (table, Read))
                .chain([(batch, Write), (output, Write)])
                .collect(),
            Self::EmbedBackward { gradients, sum, .. } => {
                gradients.iter().map(|gradient| (gradient, Read)).chain([(sum, Write)]).collect()
            }
            Self::Copy { from, to }
            | Self::Narrow { from, to }
            | Self::Accumulate { gradient: from, sum: to, .. } => vec![(from, Read), (to, Write)],
            Self::Update { sum, state, from, to, .. } => {
                vec![(sum, Read), (state, Write), (from, Read), (to, Write)]
            }
            Self::Clear { gradients, .. } => vec![(gradients, Write)],
            Self::Pass(pass) => {
                let Pass {
                    cached,
                    frozen,
                    trained,
                    batch,
                    saved,
                    attention_outputs,
                    scratch,
                    work,
                    ..
                } = &**pass;
                let read = [cached, frozen, trained, batch].map(|span| (span, Read));
                let own: &[_] = match work {
                    Work::Forward { input, output } | Work::Hold { input, output } => {
                        &[(input, Read), (output, Write)]
                    }
                    Work::Recompute { input } => &[(input, Write)],
                    Work::Score { input, losses } => &[(input, Write), (losses, Write)],
                    Work::Backward { seed, output, gradients } => {
                        &[(seed, Read), (output, Write), (gradients, Write)]
                    }
                    // A loss of the log-probabilities writes the batch's weights.
                    Work::Fused { input, losses, output, gradients } => {
                        &[input, losses, output, gradients, batch].map(|span| (span, Write))
                    }
                    Work::Decode { input, caches, logits: None } => {
                        &[(input, Write), (caches, Write)]
                    }
                    Work::Decode { input, caches, logits: Some(logits) } => {
                        &[input, caches, &logits.all].map(|span| (span, Write))
                    }
                };
                let written =
                    [&pass.unpacked, saved, attention_outputs, scratch].map(|span| (span, Write));
                [&read, &written[..], own].concat()
            }
            Self::Tally { losses, .. } => vec![(losses, Read)],
            Self::Norm { sums } => sums.iter().map(|(_, sum)| (sum, Read)).collect(),
        }
    }
}

/// One piece of work.
#[derive(Clone, Debug)]
pub struct Task {
    /// Where it runs.
    pub id: TaskId,
    /// What it does.
    pub action: Action,
    /// Tasks of other lanes that must end before it starts. They may be from earlier plans.
    pub after: Vec<TaskId>,
}

/// What passes are run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A step's gradient.
    Training,
    /// Losses alone, between two steps and on the weights that have every update.
    Evaluation,
    /// The same, on the weights that the run began with.
    Reference,
    /// The next tokens of some texts, on the weights that have every update.
    Decoding,
}

/// The tasks of a step's passes, of its update or of an evaluation, in an order that they could run in.
#[derive(Clone, Debug)]
pub struct TaskGraph {
    /// Which step, from 0. An evaluation has the number of the step after it.
    pub step: u64,
    /// What its passes are for.
    pub purpose: Purpose,
    /// How many micro-batches the step has.
    pub micro_batches: usize,
    /// The work.
    pub tasks: Vec<Task>,
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.lane {
            Lane::Worker(worker, stream) => write!(f, "{stream:?}@{worker}#{}", self.index),
            lane => write!(f, "{lane:?}#{}", self.index),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Embed { micro, .. } => write!(f, "embed micro-batch {micro}"),
            Self::EmbedBackward { chunk, micros, .. } => {
                write!(f, "backward embedding, {chunk}, micro-batches {micros:?}")
            }
            Self::Copy { from, to } => write!(f, "copy {from} to {to}"),
            Self::Narrow { from, .. } => write!(f, "narrow {from}"),
            Self::Clear { units, .. } => write!(f, "clear the gradients of units {units:?}"),
            Self::Pass(pass) => {
                write!(f, "{} units {:?}, micro-batch {}", pass.work.name(), pass.units, pass.micro)
            }
            Self::Tally { micro, .. } => write!(f, "tally micro-batch {micro}"),
            Self::Accumulate { chunk, micros, .. } => {
                write!(f, "accumulate {chunk}, micro-batches {micros:?}")
            }
            Self::Norm { .. } => write!(f, "norm"),
            Self::Update { chunk, .. } => write!(f, "update {chunk}"),
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.id, self.action)?;
        self.after.iter().try_for_each(|earlier| write!(f, ", after {earlier}"))
    }
}

impl fmt::Display for TaskGraph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tasks.iter().try_for_each(|task| writeln!(f, "{task}"))
    }
}
