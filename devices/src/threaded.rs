//! A stream as a thread with a queue, for back ends whose calls block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use crate::{
    Error, Event, HostBuffer, Marker, Op, Owner, Region, Result, Stream, StreamRole, random,
};

/// Does a stream's work. All that it is given has been checked, and is its own device's.
pub(crate) trait Performer: Send + 'static {
    fn upload(&self, to: Region, from: &[u8]) -> Result<()>;

    fn download(&self, to: &mut [u8], from: Region) -> Result<()>;

    /// Runs all of `ops`, which end where the queue has something else or nothing.
    fn run(&self, ops: &mut (dyn Iterator<Item = Op> + Send)) -> Result<()>;

    #[cfg(feature = "burn")]
    fn call(&self, code: crate::TensorCode) -> Result<()>;

    /// Waits for whatever the calls above have left running.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct ThreadedStream {
    owner: Owner,
    role: StreamRole,
    /// Taken on drop, which closes the queue and ends the thread.
    running: Option<(Sender<Work>, JoinHandle<()>)>,
}

enum Work {
    Upload {
        to: Region,
        from: HostBuffer,
        offset: usize,
    },
    Download {
        to: HostBuffer,
        offset: usize,
        from: Region,
    },
    Run(Box<Op>),
    #[cfg(feature = "burn")]
    Call(crate::TensorCode),
    Record(Arc<Reached>),
    Wait(Event),
}

#[derive(Default)]
struct Reached(OnceLock<Result<Instant>>);

impl Marker for Reached {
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

impl ThreadedStream {
    /// With a `chaos_key`, its work is delayed at random.
    pub fn start(
        performer: impl Performer,
        owner: Owner,
        role: StreamRole,
        chaos_key: Option<u64>,
    ) -> Result<Self> {
        let (sender, queue) = crossbeam_channel::unbounded();
        let runner = Runner { performer, queue, chaos_key, taken: 0 };
        let thread = std::thread::Builder::new()
            .name("rpipe-stream".into())
            .spawn(move || runner.serve())
            .map_err(|cause| Error::Fault(format!("cannot start a stream's thread: {cause}")))?;
        Ok(Self { owner, role, running: Some((sender, thread)) })
    }

    fn push(&self, work: Work) -> Result<()> {
        let sent = self.running.as_ref().and_then(|(sender, _)| sender.send(work).ok());
        sent.ok_or_else(|| Error::Fault("a stream's thread has stopped".into()))
    }
}

impl Stream for ThreadedStream {
    fn upload(&mut self, to: Region, from: &HostBuffer, offset: usize) -> Result<()> {
        to.check(self.owner)?;
        from.pointer(offset, to.bytes)?;
        self.push(Work::Upload { to, from: from.clone(), offset })
    }

    fn download(&mut self, to: &HostBuffer, offset: usize, from: Region) -> Result<()> {
        from.check(self.owner)?;
        to.pointer(offset, from.bytes)?;
        self.push(Work::Download { to: to.clone(), offset, from })
    }

    fn run(&mut self, op: Op) -> Result<()> {
        op.check(self.owner, self.role)?;
        self.push(Work::Run(Box::new(op)))
    }

    #[cfg(feature = "burn")]
    fn call(&mut self, code: crate::TensorCode) -> Result<()> {
        self.push(Work::Call(code))
    }

    fn record(&mut self) -> Result<Event> {
        let event = Arc::<Reached>::default();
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

impl Drop for ThreadedStream {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            // The thread turns its panics into failed events, so there is nothing to report.
            let _ = thread.join();
        }
    }
}

struct Runner<P> {
    performer: P,
    queue: Receiver<Work>,
    chaos_key: Option<u64>,
    taken: u64,
}

impl<P: Performer> Runner<P> {
    /// After a failure no more work runs, and every later event carries the failure.
    fn serve(mut self) {
        let mut state = Ok(());
        let mut next = None;
        while let Some(work) = next.take().or_else(|| self.queue.recv().ok()) {
            self.dawdle();
            let event =
                if let Work::Record(event) = &work { Some(Arc::clone(event)) } else { None };
            if state.is_ok() {
                state = catch_unwind(AssertUnwindSafe(|| self.perform(work, &mut next)))
                    .unwrap_or_else(|panic| Err(Error::from_panic(panic.as_ref())));
            }
            if let Some(event) = event {
                let _ = event.0.set(state.clone().map(|()| Instant::now()));
            }
        }
    }

    /// Does `work`, and any operations queued behind it. What follows those is left in `next`.
    fn perform(&self, work: Work, next: &mut Option<Work>) -> Result<()> {
        let Self { performer, queue, .. } = self;
        match work {
            Work::Upload { to, from, offset } => {
                from.read(|host| performer.upload(to, &host[offset..][..to.bytes]))
            }
            Work::Download { to, offset, from } => {
                to.write(|host| performer.download(&mut host[offset..][..from.bytes], from))
            }
            Work::Run(first) => {
                let later = std::iter::from_fn(|| match queue.try_recv().ok()? {
                    Work::Run(op) => Some(*op),
                    other => {
                        *next = Some(other);
                        None
                    }
                });
                performer.run(&mut std::iter::once(*first).chain(later.fuse()))
            }
            #[cfg(feature = "burn")]
            Work::Call(code) => performer.call(code),
            Work::Wait(event) => event.synchronize(),
            Work::Record(_) => performer.finish(),
        }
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
