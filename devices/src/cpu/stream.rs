//! A stream as a thread with a queue.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::view::View;
use super::{Shared, attention, columns, matmul, quantize, routing, rowwise};
use crate::{Error, Event, HostBuffer, Marker, Op, Region, Result, Stream, StreamRole, random};

pub(super) struct CpuStream {
    shared: Arc<Shared>,
    role: StreamRole,
    /// Taken on drop, which closes the queue and ends the thread.
    running: Option<(Sender<Work>, JoinHandle<()>)>,
}

enum Work {
    Upload { to: Region, from: HostBuffer, offset: usize },
    Download { to: HostBuffer, offset: usize, from: Region },
    Run(Box<Op>),
    Record(Arc<CpuEvent>),
    Wait(Event),
}

#[derive(Default)]
struct CpuEvent(OnceLock<Result<Instant>>);

impl Marker for CpuEvent {
    fn synchronize(&self) -> Result<()> {
        self.time().map(drop)
    }

    fn is_settled(&self) -> bool {
        self.0.get().is_some()
    }

    fn time(&self) -> Result<Instant> {
        self.0.wait().clone()
    }
}

impl CpuStream {
    pub(super) fn start(
        shared: Arc<Shared>,
        role: StreamRole,
        chaos_key: Option<u64>,
    ) -> Result<Self> {
        let (sender, queue) = crossbeam_channel::unbounded();
        let runner = Runner { shared: Arc::clone(&shared), role, queue, chaos_key, taken: 0 };
        let thread = std::thread::Builder::new()
            .name("rpipe-stream".into())
            .spawn(move || runner.serve())
            .map_err(|cause| Error::Fault(format!("cannot start a stream's thread: {cause}")))?;
        Ok(Self { shared, role, running: Some((sender, thread)) })
    }

    fn push(&self, work: Work) -> Result<()> {
        let sent = self.running.as_ref().and_then(|(sender, _)| sender.send(work).ok());
        sent.ok_or_else(|| Error::Fault("a CPU stream has stopped".into()))
    }
}

impl Stream for CpuStream {
    fn upload(&mut self, to: Region, from: &HostBuffer, offset: usize) -> Result<()> {
        to.check(self.shared.owner)?;
        from.pointer(offset, to.bytes)?;
        self.push(Work::Upload { to, from: from.clone(), offset })
    }

    fn download(&mut self, to: &HostBuffer, offset: usize, from: Region) -> Result<()> {
        from.check(self.shared.owner)?;
        to.pointer(offset, from.bytes)?;
        self.push(Work::Download { to: to.clone(), offset, from })
    }

    fn run(&mut self, op: Op) -> Result<()> {
        op.check(self.shared.owner, self.role)?;
        self.push(Work::Run(Box::new(op)))
    }

    fn record(&mut self) -> Result<Event> {
        let event = Arc::<CpuEvent>::default();
        self.push(Work::Record(Arc::clone(&event)))?;
        Ok(event)
    }

    fn stamp(&mut self) -> Result<Event> {
        self.record()
    }

    fn wait(&mut self, event: &Event) -> Result<()> {
        self.push(Work::Wait(Arc::clone(event)))
    }
}

impl Drop for CpuStream {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            // The thread turns its panics into failed events, so there is nothing to report.
            let _ = thread.join();
        }
    }
}

struct Runner {
    shared: Arc<Shared>,
    role: StreamRole,
    queue: Receiver<Work>,
    chaos_key: Option<u64>,
    taken: u64,
}

impl Runner {
    /// After a failure no more work runs, and every later event carries the failure.
    fn serve(mut self) {
        let mut state = Ok(());
        let mut next = None;
        while let Some(work) = next.take().or_else(|| self.queue.recv().ok()) {
            self.dawdle();
            if let Work::Record(event) = &work {
                let _ = event.0.set(state.clone().map(|()| Instant::now()));
            } else if state.is_ok() {
                state = catch_unwind(AssertUnwindSafe(|| self.perform(work, &mut next)))
                    .unwrap_or_else(|panic| Err(Error::from_panic(panic.as_ref())));
            }
        }
    }

    /// Does `work`, and any operations queued behind it. What follows those is left in `next`.
    fn perform(&self, work: Work, next: &mut Option<Work>) -> Result<()> {
        match work {
            Work::Upload { to, from, offset } => from.read(|host| {
                // SAFETY: the region is this device's, and events keep other streams off it.
                let to = unsafe { std::slice::from_raw_parts_mut(to.address as _, to.bytes) };
                self.shared.up.copy(to, &host[offset..][..to.len()]);
            }),
            Work::Download { to, offset, from } => to.write(|host| {
                // SAFETY: the region is this device's, and events keep writers off it.
                let from = unsafe { std::slice::from_raw_parts(from.address as _, from.bytes) };
                self.shared.down.copy(&mut host[offset..][..from.len()], from);
            }),
            // The compute stream may hold the pool for a whole pass.
            Work::Run(op) if self.role == StreamRole::Copy => run(*op),
            // Staying in the pool between operations keeps its threads from going to sleep.
            Work::Run(first) => self.shared.pool.install(|| {
                *next = Some(Work::Run(first));
                while let Some(Work::Run(op)) = next {
                    run(**op);
                    *next = self.queue.try_recv().ok();
                }
            }),
            Work::Wait(event) => event.synchronize()?,
            Work::Record(_) => {}
        }
        Ok(())
    }

    /// Mostly short delays and a few long ones, so that any stream can fall far behind.
    fn dawdle(&mut self) {
        let Some(key) = self.chaos_key else { return };
        self.taken += 1;
        let draw = random::unit(key, self.taken);
        if draw > 0.7 {
            std::thread::sleep(Duration::from_secs_f32(4e-3 * draw.powi(16)));
        }
    }
}

/// Runs an operation that has passed [`Op::check`] for a live CPU device.
fn run(op: Op) {
    match op {
        Op::MatMul { out, a, b, scale, write, sums: _ } => {
            matmul::parallel(out.into(), a.into(), b.into(), scale, write);
        }
        Op::Quantize { out, x, peaks: _ } => quantize::quantize(out, x.into()),
        Op::Unpack { out, runs, peaks: _ } => quantize::unpack(out, runs.into()),
        Op::ScaledMatMul { out, a, b, write } => {
            let scale = View::from(a.scale).get(0, 0) * View::from(b.scale).get(0, 0);
            matmul::parallel(
                out.into(),
                View::from(a.codes).into(),
                b.codes.t().into(),
                scale,
                write,
            );
        }
        Op::Attention(forward) => attention::forward(forward),
        Op::AttentionBackward { forward, d_out, dq, dk, dv, delta: _ } => {
            attention::backward(forward, d_out.into(), [dq, dk, dv].map(Into::into));
        }
        Op::Zero { out } => rowwise::zero(out.into()),
        Op::Copy { out, x } => rowwise::copy(out.into(), x.into()),
        Op::Narrow { out, x } => rowwise::narrow(out.into(), x.into()),
        Op::AddBias { x, bias } => rowwise::add_bias(x.into(), bias.into()),
        Op::RmsNorm { out, x, weight, epsilon } => {
            rowwise::rms_norm(out.into(), x.into(), weight.into(), epsilon);
        }
        Op::RmsNormBackward { dx, dy, x, weight, epsilon, write } => {
            let [dx, dy, x, weight] = [dx, dy, x, weight].map(Into::into);
            rowwise::rms_norm_backward(dx, dy, x, weight, epsilon, write);
        }
        Op::RmsNormWeightGradient { out, dy, x, inverses, epsilon } => {
            rowwise::inverse_rms_of_groups(inverses.into(), x.into(), epsilon);
            columns::rms_norm_weight_gradient(out.into(), dy.into(), x.into(), inverses.into());
        }
        Op::SumRows { out, x } => columns::sum_rows(out.into(), x.into()),
        Op::Rope { x, angles, turn } => rowwise::rope(x.into(), angles.into(), turn),
        Op::SwiGlu { out, gate, up } => rowwise::swiglu(out.into(), gate.into(), up.into()),
        Op::SwiGluBackward { gate, up, dy } => {
            rowwise::swiglu_backward(gate.into(), up.into(), dy.into());
        }
        Op::Dequantize { out, runs, packing } => {
            quantize::dequantize(out.into(), runs.into(), packing)
        }
        Op::Sink { out, lse, sinks } => {
            attention::sinks::sink(out.into(), lse.into(), sinks.into())
        }
        Op::SinkBackward { d_sinks, d_out, out, lse, sinks } => {
            attention::sinks::sink_backward([d_sinks, d_out, out, lse, sinks].map(Into::into));
        }
        Op::ClampedGlu { out, gate_up, clamp } => {
            rowwise::clamped_glu(out.into(), gate_up.into(), clamp)
        }
        Op::ClampedGluBackward { gate_up, dy, clamp } => {
            rowwise::clamped_glu_backward(gate_up.into(), dy.into(), clamp);
        }
        Op::Route { weights, logits, choice } => {
            routing::route(weights.into(), logits.into(), choice)
        }
        Op::RouteBackward { logits, d_weights, choice } => {
            routing::route_backward(logits.into(), d_weights.into(), choice);
        }
        Op::Weigh { out, x, weights, pairs } => {
            routing::weigh(out.into(), x.into(), weights.into(), pairs.into());
        }
        Op::WeighBackward { d_weights, dy, x, weights, pairs } => {
            routing::weigh_backward([d_weights, dy, x, weights, pairs].map(Into::into));
        }
        Op::Collect { out, x, slots, first } => {
            routing::collect(out.into(), x.into(), slots.into(), first)
        }
        Op::Gather { out, x, rows } => rowwise::gather(out.into(), x.into(), rows.into()),
        Op::Scatter { out, x, rows } => rowwise::scatter(out.into(), x.into(), rows.into()),
        Op::CrossEntropy { logits, labels, weights, losses, scale } => {
            rowwise::cross_entropy(
                logits.into(),
                labels.into(),
                weights.into(),
                losses.into(),
                scale,
            );
        }
        Op::Dropout { out, x, probability, key, first_row, write } => {
            rowwise::dropout(out.into(), x.into(), probability, key, first_row, write);
        }
    }
}
