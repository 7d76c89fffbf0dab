//! A worker's tasks: copies, and passes through the units of a stage.

use std::sync::Arc;

use rpipe_devices::{DType, HostArena, HostBuffer, Matrix, Op, Stream, StreamEvent, StreamRole};
use rpipe_offload::BLOCK;
use rpipe_schedules::{Action, Buffer, Prefetch, Span, StreamKind, Task};

use super::bulk::BulkQueue;
use super::passes::PassRun;
use crate::error::Result;
use crate::planning::execution_plan::ExecutionPlan;
use crate::runtime::lanes::{Runner, misplaced};
use crate::runtime::log::Moment;
use crate::runtime::state::State;
use crate::runtime::step::Step;

pub(super) struct StreamRunner {
    stream: Box<dyn Stream>,
    state: Arc<State>,
    /// Only on a stream of weights or gradients.
    bulk: Option<BulkQueue>,
    /// Where a micro-batch's losses turn into weights. Only a compute stream's has any room.
    exchange: HostBuffer,
}

impl StreamRunner {
    pub fn new(state: &Arc<State>, worker: usize, kind: StreamKind) -> Result<Self> {
        let role = if kind == StreamKind::Compute { StreamRole::Compute } else { StreamRole::Copy };
        let is_bulk = matches!(kind, StreamKind::WeightsUp | StreamKind::GradientsDown)
            && state.settings.prefetch != Prefetch::Plain;
        let device = &state.devices[worker];
        let ExecutionPlan { hardware, layout, .. } = &*state.plan;
        let link_rate = hardware.machine().workers[worker].link_bytes_per_second;
        let chunk_bytes = layout.chunk_blocks() * layout.costs.block.weights;
        let bulk = is_bulk.then(|| BulkQueue::new(link_rate, chunk_bytes));
        let bytes = if role == StreamRole::Compute { layout.costs.largest.losses } else { 0 };
        let exchange = HostArena::new(bytes)?.take(bytes);
        Ok(Self { stream: device.stream(role)?, state: Arc::clone(state), bulk, exchange })
    }

    /// A span as short rows, so that no width overflows and the work spreads over threads.
    fn blocks(&self, span: &Span, dtype: DType) -> Result<Matrix> {
        Ok(self.state.region(span)?.matrix(span.bytes.len() / dtype.size() / BLOCK, BLOCK, dtype))
    }

    fn copy(&mut self, from: &Span, to: &Span) -> Result<()> {
        if matches!(from.buffer, Buffer::Host(location) if self.state.plan.is_preloaded(location)) {
            return Ok(());
        }
        let is_download = matches!(from.buffer, Buffer::Device(..));
        let (on_worker, on_host) = if is_download { (from, to) } else { (to, from) };
        let region = self.state.region(on_worker)?;
        let host = self.state.host(on_host)?;
        let piece = self.bulk.as_ref().map_or(usize::MAX, BulkQueue::piece_bytes);
        for start in (0..region.bytes()).step_by(piece) {
            let part = region.slice(start..start + piece.min(region.bytes() - start));
            if let Some(bulk) = &mut self.bulk {
                bulk.make_room(part.bytes())?;
            }
            if is_download {
                self.stream.download(host, on_host.bytes.start + start, part)?;
            } else {
                self.stream.upload(part, host, on_host.bytes.start + start)?;
            }
            if let Some(bulk) = &mut self.bulk {
                bulk.push(self.stream.record()?, part.bytes());
            }
        }
        Ok(())
    }
}

impl Runner<Step> for StreamRunner {
    fn wait(&mut self, event: &StreamEvent) -> Result<()> {
        self.stream.wait(event)
    }

    fn perform(&mut self, task: &Task, step: &Step) -> Result<Option<StreamEvent>> {
        let log = step.log.as_ref().filter(|log| log.wants(task));
        let start = log.map(|_| self.stream.stamp()).transpose()?;
        match &task.action {
            Action::Copy { from, to } => self.copy(from, to)?,
            Action::Narrow { from, to } => {
                let out = self.blocks(to, self.state.plan.sent_type())?;
                self.stream.run(Op::Narrow { out, x: self.blocks(from, DType::F32)? })?;
            }
            Action::Clear { gradients, .. } => {
                self.stream.run(Op::Zero { out: self.blocks(gradients, DType::F32)? })?;
            }
            Action::Pass(pass) => {
                PassRun::new(&self.state, step, pass, &self.exchange)?.run(self.stream.as_mut())?
            }
            action => return Err(misplaced(action)),
        }
        let end = if start.is_some() { self.stream.stamp() } else { self.stream.record() }?;
        if let Some((log, start)) = log.zip(start) {
            log.add(
                task,
                &self.state.plan.layout,
                Moment::Device(start)..Moment::Device(Arc::clone(&end)),
            );
        }
        Ok(Some(end))
    }
}
