//! A micro-batch's way through the units of a stage.

use rpipe_devices::{BumpAllocator, DType, HostBuffer, Matrix, Op, Region, Stream, random};
use rpipe_schedules::{Buffer, Logits, Pass, Purpose, Span, Work};

use crate::batch::{BatchView, MicroBatch};
use crate::border::Carry;
use crate::error::{Error, Result};
use crate::pass::{Goal, Ops, Reweigh, Workspace};
use crate::planning::execution_plan::ExecutionPlan;
use crate::runtime::loss::CustomLoss;
use crate::runtime::state::State;
use crate::runtime::step::Step;
use crate::units::decoding::Decoding;
use crate::units::unit::{Direction, Unit};
use crate::units::unpacked::Unpacker;

/// A pass, with its spans found on the worker.
pub(super) struct PassRun<'a> {
    state: &'a State,
    step: &'a Step,
    pass: &'a Pass,
    micro: &'a MicroBatch,
    batch: BatchView,
    shares: Vec<UnitShare<'a>>,
    losses: Option<Region>,
    loss_weight: f32,
    exchange: &'a HostBuffer,
}

/// A unit's share of its stage's buffers.
struct UnitShare<'a> {
    unit: &'a (dyn Unit + 'static),
    goal: Goal,
    frozen: Region,
    trained: Region,
    unpacked: Option<Region>,
    gradients: Option<Region>,
    saved: Region,
    attention_output: Option<Region>,
    scratch: Region,
}

impl<'a> PassRun<'a> {
    /// `exchange` has room for a micro-batch's losses.
    pub fn new(
        state: &'a State,
        step: &'a Step,
        pass: &'a Pass,
        exchange: &'a HostBuffer,
    ) -> Result<Self> {
        let micro = &step.micros[pass.micro];
        let losses = match &pass.work {
            Work::Fused { losses, .. } | Work::Score { losses, .. } => Some(state.region(losses)?),
            _ => None,
        };
        let loss_weight = match pass.work {
            Work::Fused { .. } | Work::Backward { .. } => {
                state.loss_scale(step)?.unwrap_or(1.0 / step.loss_tokens as f32)
            }
            _ => 0.0,
        };
        let batch = micro.view(state.region(&pass.batch)?, state.plan.model.widths);
        let shares = shares(state, pass)?;
        Ok(Self { state, step, pass, micro, batch, shares, losses, loss_weight, exchange })
    }

    pub fn run(&self, stream: &mut dyn Stream) -> Result<()> {
        let pass = self.pass;
        let dtype = self.state.plan.model.dtype();
        for share in self.shares.iter().filter(|_| pass.is_first) {
            let UnitShare { unit, frozen, trained, unpacked, scratch, .. } = *share;
            let Some(unpacked) = unpacked else { continue };
            let unpacker = Unpacker { frozen, trained, unpacked, scratch, dtype };
            unpacker.run(stream, unit.weights(), pass.work.is_for_gradients())?;
        }
        let forward =
            |stream: &mut dyn Stream, x| self.each(stream, self.shares.iter(), Unit::forward, x);
        let backward = |stream: &mut dyn Stream, dx| {
            self.each(stream, self.shares.iter().rev(), Unit::backward, dx)
        };
        match &pass.work {
            Work::Forward { input, output } | Work::Hold { input, output } => {
                self.copy(stream, output, input, pass.units.start)?;
                forward(stream, output)
            }
            Work::Recompute { input } | Work::Score { input, .. } => forward(stream, input),
            Work::Backward { seed, output, .. } => {
                self.copy(stream, output, seed, pass.units.end)?;
                backward(stream, output)
            }
            Work::Fused { input, output, .. } => {
                forward(stream, input)?;
                backward(stream, output)
            }
            Work::Decode { input, caches, logits } => {
                self.decode(stream, input, caches, logits.as_ref())
            }
        }
    }

    fn activation(&self, span: &Span) -> Result<(Matrix, Carry)> {
        let model = &self.state.plan.model;
        Ok(model.widths.activation.view(
            self.state.region(span)?,
            model.dtype(),
            self.micro.tokens(),
        ))
    }

    /// Copies what crosses a `border`.
    fn copy(&self, stream: &mut dyn Stream, to: &Span, from: &Span, border: usize) -> Result<()> {
        let model = &self.state.plan.model;
        let width = model.border_width(border);
        let crossing = |span| -> Result<_> {
            Ok(self.state.region(span)?.matrix(self.micro.tokens(), width, model.dtype()))
        };
        stream.run(Op::Copy { out: crossing(to)?, x: crossing(from)? })
    }

    fn each<'s>(
        &self,
        stream: &mut dyn Stream,
        mut shares: impl Iterator<Item = &'s UnitShare<'s>>,
        direction: Direction,
        activation: &Span,
    ) -> Result<()> {
        let (x, carry) = self.activation(activation)?;
        shares.try_for_each(|share| {
            self.with_unit(stream, share, carry, |ops, workspace| {
                direction(share.unit, ops, workspace, x)
            })
        })
    }

    fn decode(
        &self,
        stream: &mut dyn Stream,
        input: &Span,
        caches: &Span,
        logits: Option<&Logits>,
    ) -> Result<()> {
        let model = &self.state.plan.model;
        let lacking = || Error::Fault("a pass decodes, and its step has no texts".into());
        let (batch, map) =
            self.micro.decoded.as_ref().zip(self.step.caches.as_ref()).ok_or_else(lacking)?;
        let (x, carry) = self.activation(input)?;
        let all_caches = self.state.region(caches)?;
        let logits = logits.map(|it| self.state.region(&it.all)).transpose()?;
        let end = if logits.is_some() { model.units.len() } else { model.head().start };
        let rows = if logits.is_some() { x.rows() } else { 0 };
        let logits =
            logits.unwrap_or(all_caches).matrix(rows, model.architecture().vocabulary, DType::F32);
        for (unit, share) in (self.pass.units.start..end).zip(&self.shares) {
            let caches = map.of(model, batch.group, unit, all_caches);
            let decoding = Decoding { batch, caches, logits };
            self.with_unit(stream, share, carry, |ops, workspace| {
                share.unit.decode(ops, workspace, x, decoding)?;
                decoding.fork(ops)
            })?;
        }
        Ok(())
    }

    fn with_unit(
        &self,
        stream: &mut dyn Stream,
        share: &UnitShare,
        carry: Carry,
        work: impl FnOnce(&mut Ops, &mut Workspace) -> Result<()>,
    ) -> Result<()> {
        let Self { state, step, micro, batch, losses, loss_weight, .. } = *self;
        let UnitShare { goal, frozen, trained, unpacked, gradients, .. } = *share;
        let model = &state.plan.model;
        let reweigh = step
            .custom_loss
            .as_ref()
            .map(|loss| move |stream: &mut dyn Stream| self.reweigh(stream, loss));
        let mut ops = Ops {
            stream,
            precision: model.precision(),
            goal,
            has_attention_output: share.attention_output.is_some()
                && matches!(self.pass.work, Work::Recompute { .. }),
            frozen,
            trained,
            unpacked,
            gradients,
            losses,
            carry,
            batch,
            micro,
            loss_weight,
            random_key: (step.purpose == Purpose::Training)
                .then(|| random::bits(state.settings.seed, step.index)),
            logit_factor: step.logit_factor,
            reweigh: reweigh.as_ref().map(|it| it as Reweigh),
        };
        let mut attention_output = share.attention_output.map(BumpAllocator::new);
        let mut workspace = Workspace {
            saved: &mut BumpAllocator::new(share.saved),
            attention_output: attention_output.as_mut(),
            scratch: &mut BumpAllocator::new(share.scratch),
            tokens: micro.tokens(),
            loss_tokens: if micro.decoded.is_some() { micro.tokens() } else { micro.loss_tokens() },
            dtype: model.dtype(),
            tiling: state.plan.hardware.workers[0].nominal.tiling,
        };
        work(&mut ops, &mut workspace)
    }

    /// The worker waits meanwhile: for two copies of a few kilobytes, and for `loss`.
    fn reweigh(&self, stream: &mut dyn Stream, loss: &CustomLoss) -> Result<()> {
        let missing = || Error::Fault("only the fused stage has losses".into());
        let bytes = self.micro.loss_tokens() * size_of::<[f32; 2]>();
        stream.download(self.exchange, 0, self.losses.ok_or_else(missing)?.slice(0..bytes))?;
        stream.record()?.synchronize()?;
        self.exchange.write(|all| {
            let weights =
                self.step.reweigh(loss, self.pass.micro, bytemuck::cast_slice(&all[..bytes]))?;
            all[..size_of_val(&weights[..])].copy_from_slice(bytemuck::cast_slice(&weights));
            Ok::<_, Error>(())
        })?;
        stream.upload(self.batch.weights.region(), self.exchange, 0)
    }
}

/// Units keep what they save apart if a backward pass will read it, and otherwise reuse one place.
fn shares<'a>(state: &'a State, pass: &Pass) -> Result<Vec<UnitShare<'a>>> {
    let ExecutionPlan { model, layout, .. } = &*state.plan;
    let Buffer::Device(worker, _) = pass.batch.buffer else {
        return Err(Error::Fault(format!("{} is on no worker", pass.batch)));
    };
    let allocator = |span| state.region(span).map(BumpAllocator::new);
    let mut cached = allocator(&pass.cached)?;
    let mut frozen = allocator(&pass.frozen)?;
    let mut trained = allocator(&pass.trained)?;
    let mut saved = allocator(&pass.saved)?;
    let mut attention_outputs = allocator(&pass.attention_outputs)?;
    let mut unpacked = allocator(&pass.unpacked)?;
    let mut gradients = match &pass.work {
        Work::Backward { gradients, .. } | Work::Fused { gradients, .. } => {
            Some(allocator(gradients)?)
        }
        _ => None,
    };
    let all_saved = state.region(&pass.saved)?;
    let scratch = state.region(&pass.scratch)?;
    let shares = pass.units.clone().map(|index| {
        let cost = &layout.costs.units[index];
        let frozen = if layout.is_cached(worker, index) { &mut cached } else { &mut frozen };
        UnitShare {
            unit: model.units[index].as_ref(),
            goal: match pass.work {
                Work::Forward { .. } | Work::Score { .. } | Work::Decode { .. } => Goal::Output,
                Work::Recompute { .. } if index + 1 == pass.units.end => Goal::Saved,
                _ => Goal::Both,
            },
            attention_output: (layout.keeps_attention.contains(&index)
                && !matches!(pass.work, Work::Decode { .. }))
            .then(|| attention_outputs.region(cost.attention_output)),
            frozen: frozen.region(cost.frozen),
            trained: trained.region(cost.trained),
            unpacked: (cost.unpacked > 0).then(|| unpacked.region(cost.unpacked)),
            gradients: gradients.as_mut().map(|gradients| gradients.region(cost.gradients)),
            saved: if matches!(pass.work, Work::Forward { .. } | Work::Decode { .. }) {
                all_saved
            } else {
                saved.region(cost.saved)
            },
            scratch,
        }
    });
    Ok(shares.collect())
}
