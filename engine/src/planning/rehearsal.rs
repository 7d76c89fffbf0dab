//! One unit's two passes outside any run: to time them, or only to count their operations.

use rpipe_devices::{BumpAllocator, DType, HostBuffer, Op, Region, Stream, StreamEvent, Tiling};

use super::hardware::Passes;
use crate::batch::{self, Example, MicroBatch};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::pass::{Goal, Ops, Workspace};
use crate::units::unit::{Direction, Unit};

/// A micro-batch of even rows for a model, in which every token has a label.
pub(super) struct Rehearsal<'a> {
    pub model: &'a Model,
    pub micro: &'a MicroBatch,
    pub tiling: Tiling,
}

/// All that a unit's passes use.
pub(super) struct RehearsalRegions {
    frozen: Region,
    trained: Region,
    unpacked: Option<Region>,
    gradients: Region,
    saved: Region,
    scratch: Region,
    /// Its input, with what is carried beside it.
    pub x: Region,
    losses: Region,
}

/// As many rows of `row_length` as fit so many `tokens`.
pub(super) fn even_rows(row_length: usize, tokens: usize) -> MicroBatch {
    let input_ids = &vec![0; row_length];
    let labels = &vec![Some(0); row_length];
    let examples = vec![Example { input_ids, labels, weights: None }; tokens / row_length];
    MicroBatch::pack(&examples, tokens).swap_remove(0)
}

impl Rehearsal<'_> {
    /// The size of the micro-batch's description.
    pub fn batch_bytes(&self) -> usize {
        let Self { model, micro, .. } = self;
        batch::payload(model.widths, model.dtype(), micro.tokens(), micro.loss_tokens()).batch
    }

    pub fn allocate(&self, unit: &dyn Unit, allocator: &mut BumpAllocator) -> RehearsalRegions {
        let weights = unit.weights();
        let tokens = self.micro.tokens();
        let dtype = self.model.dtype();
        let workspace = Workspace::measure(unit, tokens, dtype, self.tiling);
        let wide = DType::F32.size();
        RehearsalRegions {
            frozen: allocator.region(weights.frozen.bytes(dtype)),
            trained: allocator.region(weights.trained.bytes(dtype)),
            unpacked: None,
            gradients: allocator.region(weights.trained.elements * wide),
            saved: allocator.region(workspace.saved),
            scratch: allocator.region(workspace.scratch),
            x: allocator.region(tokens * self.model.widths.activation.width() * dtype.size()),
            losses: allocator.region(2 * tokens * wide),
        }
    }

    /// Queues one of a unit's passes. The backward pass needs the forward pass before it.
    pub fn pass(
        &self,
        (unit, direction): (&(dyn Unit + 'static), Direction),
        stream: &mut dyn Stream,
        regions: &RehearsalRegions,
        batch: Region,
    ) -> Result<()> {
        let Self { model, micro, tiling } = *self;
        let RehearsalRegions { frozen, trained, unpacked, gradients, saved, scratch, x, losses } =
            *regions;
        let (x, carry) = model.widths.activation.view(x, model.dtype(), micro.tokens());
        let mut ops = Ops {
            stream,
            precision: model.precision(),
            goal: Goal::Both,
            has_attention_output: false,
            frozen,
            trained,
            unpacked,
            gradients: Some(gradients),
            losses: Some(losses),
            carry,
            batch: micro.view(batch, model.widths),
            micro,
            loss_weight: 1.0,
            random_key: Some(0),
            logit_factor: 1.0,
            reweigh: None,
        };
        let mut workspace = Workspace {
            saved: &mut BumpAllocator::new(saved),
            attention_output: None,
            scratch: &mut BumpAllocator::new(scratch),
            tokens: micro.tokens(),
            loss_tokens: micro.loss_tokens(),
            dtype: model.dtype(),
            tiling,
        };
        direction(unit, &mut ops, &mut workspace, x)
    }

    /// How many operations the host queues for each pass. A pass that only a device could run counts for none.
    pub fn operations(&self, unit: &(dyn Unit + 'static), is_unpacked: bool) -> Passes {
        let mut passes = Passes { forward: 0.0, backward: 0.0 };
        BumpAllocator::measure(|allocator| {
            let unpacked =
                allocator.region(unit.weights().packable().unpacked_bytes(self.model.dtype()));
            let unpacked = is_unpacked.then_some(unpacked);
            let regions = RehearsalRegions { unpacked, ..self.allocate(unit, allocator) };
            let batch = allocator.region(self.batch_bytes());
            let count = |direction| {
                let mut counter = OpCounter(0);
                let queued = self.pass((unit, direction), &mut counter, &regions, batch);
                queued.map_or(0.0, |()| counter.0 as f64)
            };
            passes = Passes { forward: count(Unit::forward), backward: count(Unit::backward) };
        });
        passes
    }
}

/// A stream that runs nothing.
struct OpCounter(usize);

fn only_counts<T>() -> Result<T> {
    Err(Error::Fault("this stream only counts operations".into()))
}

impl Stream for OpCounter {
    fn run(&mut self, _: Op) -> Result<()> {
        self.0 += 1;
        Ok(())
    }

    fn upload(&mut self, _: Region, _: &HostBuffer, _: usize) -> Result<()> {
        only_counts()
    }

    fn download(&mut self, _: &HostBuffer, _: usize, _: Region) -> Result<()> {
        only_counts()
    }

    fn record(&mut self) -> Result<StreamEvent> {
        only_counts()
    }

    fn stamp(&mut self) -> Result<StreamEvent> {
        only_counts()
    }

    fn wait(&mut self, _: &StreamEvent) -> Result<()> {
        only_counts()
    }
}
