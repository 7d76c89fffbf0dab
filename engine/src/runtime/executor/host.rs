//! The host's tasks: feeding micro-batches, summing what comes back, updating, and the disk's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};
use rpipe_devices::{StreamEvent, Write};
use rpipe_offload::{DiskQueue, UpdateStep, clip_factor};
use rpipe_schedules::{Action, Chunk, Clipping, Lane, Owner, Span, Task, WeightKind};

use crate::arch::Embedding;
use crate::batch::MicroBatch;
use crate::error::{Error, Result};
use crate::model::lookups::{RowPlace, TableLookup};
use crate::runtime::lanes::{Runner, misplaced};
use crate::runtime::log::Moment;
use crate::runtime::loss_scale::BEYOND_F16;
use crate::runtime::state::State;
use crate::runtime::step::Step;

/// One bad batch can be skipped. This many in a row mean that the run has diverged.
const MOST_FAILURES: u32 = 5;

pub(super) struct HostRunner {
    state: Arc<State>,
    /// Only lanes that may touch the disk have one.
    queue: Option<DiskQueue>,
}

impl HostRunner {
    pub fn new(state: &Arc<State>, lane: Lane) -> Result<Self> {
        let needs_queue = !matches!(lane, Lane::Reduce | Lane::Update);
        let queue = needs_queue.then(|| state.disk.queue()).transpose()?;
        Ok(Self { state: Arc::clone(state), queue })
    }

    fn run(&mut self, action: &Action, step: &Step) -> Result<()> {
        let state = &*self.state;
        if matches!(action, Action::Norm { .. } | Action::Update { .. }) {
            step.is_updating.store(true, Ordering::Relaxed);
        }
        match (action, &mut self.queue) {
            (Action::Embed { micro, table, batch, output }, Some(queue)) => {
                embed(state, queue, &step.micros[*micro], table, batch, output)
            }
            (Action::Copy { from, to }, Some(queue)) if from.on_disk() => {
                state.host(to)?.write(|slot| state.take(queue, from, slot))
            }
            (Action::Copy { from, to }, Some(queue)) => {
                state.host(from)?.read(|slot| state.put(queue, slot, to))
            }
            (Action::Tally { micro, losses }, _) => state.read(losses, |bytes| {
                step.tally(*micro, &cast_slice(bytes)[..step.micros[*micro].loss_tokens()])
            }),
            (Action::Accumulate { chunk, micros, gradient, sum }, _) => {
                accumulate(state, step, chunk.owner, micros, gradient, sum)
            }
            (Action::EmbedBackward { chunk, micros, gradients, sum }, _) => state
                .write(sum, |sum| {
                    embed_backward(state, step, *chunk, micros, gradients, cast_slice_mut(sum))
                })?,
            (Action::Norm { .. }, _) => self.judge(step),
            (Action::Update { chunk, sum, state, from, to }, _) => {
                self.update(step, *chunk, sum, state, from, to)
            }
            _ => Err(misplaced(action)),
        }
    }

    fn judge(&self, step: &Step) -> Result<()> {
        let state = &*self.state;
        step.totals().loss_scale = state.loss_scale(step)?;
        let overflowed = !step.norm().is_finite();
        // No scale can mend a forward pass.
        let in_backward = overflowed && step.totals().loss.is_finite();
        let settled = state.scales.as_ref().map(|scales| scales.settle(step.index, in_backward));
        let is_curable = settled.transpose()? == Some(true);
        let mut skips = state.skips();
        skips.in_a_row = if overflowed && !is_curable { skips.in_a_row + 1 } else { 0 };
        skips.all += u64::from(overflowed);
        if skips.in_a_row < MOST_FAILURES {
            return Ok(());
        }
        Err(diverged(state, step, &format!("as in the {} steps before it", MOST_FAILURES - 1)))
    }

    fn update(
        &self,
        step: &Step,
        chunk: Chunk,
        sum: &Span,
        moments: &Span,
        from: &Span,
        to: &Span,
    ) -> Result<()> {
        let state = &*self.state;
        let gradient_factor = match state.clipping() {
            Clipping::Global if step.norm().is_finite() => {
                let clip = |max_norm| clip_factor(step.norm(), max_norm);
                (f64::from(state.settings.max_grad_norm.map_or(1.0, clip)) / step.gain()) as f32
            }
            // A skipped update still brings this copy of the weights up to date.
            Clipping::Global if from == to => return Ok(()),
            Clipping::Global => {
                return state.read(from, |from| state.write(to, |to| to.copy_from_slice(from)))?;
            }
            Clipping::Off if step.squares(chunk.owner).is_finite() => 1.0,
            Clipping::Off => {
                return Err(diverged(state, step, "and only a run with clipping can skip a step"));
            }
        };
        let number = step.index + 1 - state.skips().all;
        let update = UpdateStep { learning_rate: step.learning_rate, gradient_factor, number };
        let model = &state.plan.model;
        let tensors = model.tensors(WeightKind::Trained, chunk.owner).list.iter();
        let decayed = tensors.filter(|it| model.decays(it)).map(|it| it.elements.clone());
        let decayed = &Vec::from_iter(decayed);
        let start = state.elements(WeightKind::Trained, chunk).start;
        let packed = state.packed(WeightKind::Trained, chunk);
        let apply = |previous: Option<&[u8]>| {
            state.read(sum, |sum| {
                state.write(moments, |moments| {
                    state.write(to, |weights| {
                        let gradient = cast_slice(sum);
                        let chunk = rpipe_offload::ParameterChunk {
                            weights,
                            packed,
                            previous,
                            state: moments,
                            gradient,
                            start,
                            decayed,
                        };
                        state.optimizer.update(chunk, update);
                    })
                })?
            })?
        };
        if from == to { apply(None) } else { state.read(from, |from| apply(Some(from)))? }
    }
}

fn embed(
    state: &State,
    queue: &mut DiskQueue,
    micro: &MicroBatch,
    table: &[Span],
    batch: &Span,
    output: &Span,
) -> Result<()> {
    let model = &state.plan.model;
    state.write(batch, |bytes| micro.describe(&state.angles, bytes))?;
    let size = model.dtype().size();
    if model.architecture.is_none() {
        let inputs = micro.inputs.chunks_exact(micro.inputs.len() / micro.tokens());
        return state.write(output, |out| {
            for (row, input) in out.chunks_mut(model.widths.activation.width() * size).zip(inputs) {
                row[..size_of_val(input)].copy_from_slice(cast_slice(input));
            }
        });
    }
    for lookup in &model.lookups {
        state.write(output, |out| {
            let out = &mut out[lookup.place(micro.tokens(), model.dtype())];
            if state.has_own_embedding && lookup.holders[0].owner != Owner::Embedding {
                state.read_pieces(queue, lookup.pieces(&micro.ids), out)?;
            } else {
                state.gather(queue, &rows_of(lookup, &micro.ids, table, size), out)?;
            }
            lookup.scale(out, model.dtype());
            Ok::<_, Error>(())
        })??;
    }
    let Some(place) = model.ngram_place(micro.tokens()) else { return Ok(()) };
    let rows = state.source.ngrams.pieces(micro.texts().into_iter().map(|it| (it.ids, it.first)));
    state.write(output, |out| state.source.read(queue, &rows, &mut out[place], model.dtype()))?
}

/// Where the rows of `ids` are among the chunks of all `tables`, and the byte that each piece goes
/// to. A row may run from one chunk into the next.
fn rows_of(lookup: &TableLookup, ids: &[u32], tables: &[Span], size: usize) -> Vec<(Span, usize)> {
    let by_owner = tables.chunk_by(|a, b| a.weights() == b.weights());
    let by_owner = Vec::from_iter(by_owner.map(|chunks| (chunks[0].weights(), chunks)));
    let row_bytes = lookup.width * size;
    let mut pieces = Vec::new();
    for (token, &id) in ids.iter().enumerate() {
        let RowPlace { kind, owner, elements: row } = lookup.row(id);
        let found = by_owner.iter().find(|(weights, _)| *weights == Some((kind, owner)));
        let (_, chunks) = found.expect("the validator has seen every table's chunks");
        let chunk_bytes = chunks[0].bytes.len();
        let mut done = 0;
        while done < row_bytes {
            let at = row.start * size + done;
            let start = at % chunk_bytes;
            let bytes = start..chunk_bytes.min(start + row_bytes - done);
            let place = token * row_bytes + done;
            done += bytes.len();
            pieces.push((Span { buffer: chunks[at / chunk_bytes].buffer, bytes }, place));
        }
    }
    pieces
}

fn accumulate(
    state: &State,
    step: &Step,
    owner: Owner,
    micros: &Range<usize>,
    gradient: &Span,
    sum: &Span,
) -> Result<()> {
    let plan = &state.plan;
    let write = if micros.start == 0 { Write::Set } else { Write::Add };
    // A tied table's sum is whole only with the embedding's share.
    let whole = micros.end == step.micros.len() && !plan.layout.costs.is_tied(owner);
    let mut squares = step.squares(owner);
    state.read(gradient, |gradient| {
        state.write(sum, |sum| {
            let sum = cast_slice_mut(sum);
            let squares = whole.then_some(&mut squares);
            state.optimizer.accumulate(sum, gradient, plan.sent_type(), write, squares);
        })
    })??;
    step.totals().squares.insert(owner, squares);
    Ok(())
}

fn embed_backward(
    state: &State,
    step: &Step,
    chunk: Chunk,
    micros: &Range<usize>,
    gradients: &[Span],
    sum: &mut [f32],
) -> Result<()> {
    let model = &state.plan.model;
    let dtype = model.dtype();
    let held = state.elements(WeightKind::Trained, chunk);
    // A tied table's sum starts with the head's share.
    if micros.start == 0 && chunk.owner == Owner::Embedding {
        sum.fill(0.0);
    }
    let lookups = model.lookups.iter();
    for lookup in lookups.filter(|it| it.is_trained()) {
        let Embedding { pad_token, scale, .. } = lookup.settings;
        for (micro, gradient) in step.micros[micros.clone()].iter().zip(gradients) {
            state.read(gradient, |gradient| {
                let rows = &gradient[lookup.place(micro.tokens(), dtype)];
                for (&id, row) in
                    micro.ids.iter().zip(rows.chunks_exact(lookup.width * dtype.size()))
                {
                    let RowPlace { kind, owner, elements: Range { start, end } } = lookup.row(id);
                    let from = start.max(held.start);
                    let to = end.min(held.end);
                    let is_held = kind == WeightKind::Trained && owner == chunk.owner;
                    if is_held && from < to && pad_token != Some(id) {
                        let row = &row[(from - start) * dtype.size()..(to - start) * dtype.size()];
                        let sums = sum[from - held.start..].iter_mut();
                        sums.zip(dtype.decode(row)).for_each(|(sum, value)| *sum += scale * value);
                    }
                }
            })?;
        }
    }
    if micros.end == step.micros.len() {
        let mut squares = step.squares(chunk.owner);
        state.optimizer.add_squares(sum, &mut squares);
        step.totals().squares.insert(chunk.owner, squares);
    }
    Ok(())
}

fn diverged(state: &State, step: &Step, detail: &str) -> Error {
    let cure = if state.scales.is_some() {
        BEYOND_F16
    } else {
        "lower the learning rate, keep train.max_grad_norm above 0, and check the model's weights"
    };
    Error::Fault(format!("the gradient of step {} is not finite, {detail}; {cure}", step.index + 1))
}

impl Runner<Step> for HostRunner {
    fn wait(&mut self, event: &StreamEvent) -> Result<()> {
        event.synchronize()
    }

    fn perform(&mut self, task: &Task, step: &Step) -> Result<Option<StreamEvent>> {
        let start = Instant::now();
        self.run(&task.action, step)?;
        if let Some(log) = step.log.as_ref().filter(|log| log.wants(task)) {
            log.add(
                task,
                &self.state.plan.layout,
                Moment::Host(start)..Moment::Host(Instant::now()),
            );
        }
        Ok(None)
    }
}
