//! Where a stage's weights lie on its worker, and the copies that bring them.

use std::ops::Range;

use super::{Dispatcher, Round};
use crate::partition::StageRole;
use crate::window::Window;
use crate::{
    Action, DeviceBuffer, Lane, Layout, Owner, Purpose, Ring, Route, Span, StreamKind, WeightKind,
};

/// A stage on its worker, with its weights on the way.
pub(super) struct Turn {
    pub worker: usize,
    pub units: Range<usize>,
    /// The end of the units that a pass has been through so far.
    pub reached: usize,
    /// Its round's number, and its own in that round.
    number: (usize, usize),
    frozen: Span,
    trained: Span,
}

/// Where a worker has some units' weights.
pub(super) struct WeightSpans {
    /// The frozen weights that stay on it.
    pub cached: Span,
    /// The other frozen weights.
    pub frozen: Span,
    pub trained: Span,
}

/// How a turn's weights are sent.
#[derive(Clone, Copy, PartialEq)]
enum Sending {
    Forwards,
    Backwards,
    /// They are there from the last step of decoding.
    Needless,
}

impl Layout {
    /// The bytes of `units` in one of the buffers that stages slide through.
    fn sliding(&self, worker: usize, buffer: DeviceBuffer, units: &Range<usize>) -> usize {
        match buffer {
            DeviceBuffer::Window => self.streamed(worker, units),
            DeviceBuffer::Trained => self.costs.sum(units, |unit| unit.trained),
            _ => self.costs.sum(units, |unit| unit.gradients),
        }
    }
}

impl Dispatcher {
    /// Sends the worker whose turn it is the stage's weights.
    pub(super) fn begin(&mut self, round: &Round, turn: usize) -> Turn {
        let partition = &self.layout.partition;
        let number = (round.number, turn);
        let worker = partition.worker(round.number, turn);
        let units = partition.turn(turn).0.clone();
        let (frozen, frozen_order) = self.place(number, DeviceBuffer::Window);
        let (trained, trained_order) = self.place(number, DeviceBuffer::Trained);
        let turn = Turn { worker, reached: units.start, units, number, frozen, trained };
        // Frozen weights go first: unlike trained ones, they never wait for the optimizer.
        self.send(&turn, WeightKind::Frozen, frozen_order);
        self.send(&turn, WeightKind::Trained, trained_order);
        turn
    }

    /// The weights of `some` of a turn's units.
    pub(super) fn places(&self, turn: &Turn, some: &Range<usize>) -> WeightSpans {
        let cache = self.layout.device(turn.worker, DeviceBuffer::Cache);
        WeightSpans {
            cached: cache.part(self.layout.arenas[turn.worker].cached(some)),
            frozen: self.part(turn, DeviceBuffer::Window, &turn.frozen, some),
            trained: self.part(turn, DeviceBuffer::Trained, &turn.trained, some),
        }
    }

    /// A place for the gradients of a turn's units.
    pub(super) fn gradients(&mut self, turn: &Turn) -> Span {
        self.slide(turn.number, DeviceBuffer::Gradients).0
    }

    /// The share of `some` of a turn's units in `all` that it has of `buffer`.
    pub(super) fn part(
        &self,
        turn: &Turn,
        buffer: DeviceBuffer,
        all: &Span,
        some: &Range<usize>,
    ) -> Span {
        let start = self.layout.sliding(turn.worker, buffer, &(turn.units.start..some.start));
        all.part(start..start + self.layout.sliding(turn.worker, buffer, some))
    }

    fn send(&mut self, turn: &Turn, kind: WeightKind, order: Sending) {
        if order == Sending::Needless {
            return;
        }
        let worker = turn.worker;
        let mut copies = Vec::new();
        for unit in turn.units.clone() {
            let WeightSpans { cached, frozen, trained } = self.places(turn, &(unit..unit + 1));
            let place = match kind {
                WeightKind::Trained => trained,
                WeightKind::Frozen if cached.bytes.is_empty() => frozen,
                WeightKind::Frozen if std::mem::replace(&mut self.cached[worker][unit], true) => {
                    continue;
                }
                WeightKind::Frozen => cached,
            };
            copies.extend(self.layout.chunks(kind, Owner::Unit(unit)).map(|chunk| {
                let to = place.part(self.layout.weights_extent(kind, chunk));
                (self.weights(kind, chunk), to)
            }));
        }
        if order == Sending::Backwards {
            copies.reverse();
        }
        for (location, to) in copies {
            let from = self.load(&location, Ring::Weights(worker), Route::Weights(worker));
            self.push(Lane::Worker(worker, StreamKind::WeightsUp), Action::Copy { from, to });
        }
    }

    /// Where a turn's weights go. While decoding, they stay there if the buffer holds all of the worker's turns.
    fn place(&mut self, (round, turn): (usize, usize), buffer: DeviceBuffer) -> (Span, Sending) {
        if self.purpose == Purpose::Decoding {
            let layout @ Layout { partition, .. } = &self.layout;
            let worker = partition.worker(round, turn);
            let before = |end: usize| -> usize {
                let own = (0..end).filter(|&turn| partition.worker(round, turn) == worker);
                own.map(|turn| layout.sliding(worker, buffer, partition.turn(turn).0)).sum()
            };
            let all = layout.device(worker, buffer);
            if before(partition.forward.len() + 1) <= all.bytes.len() {
                let is_new = self.left.insert((all.buffer, turn));
                let order = if is_new { Sending::Forwards } else { Sending::Needless };
                return (all.part(before(turn)..before(turn + 1)), order);
            }
        }
        let (place, backwards) = self.slide((round, turn), buffer);
        (place, if backwards { Sending::Backwards } else { Sending::Forwards })
    }

    /// The place in `buffer` of a round's turn: see [`Window::place`].
    fn slide(&mut self, (round, turn): (usize, usize), buffer: DeviceBuffer) -> (Span, bool) {
        let layout = &self.layout;
        let worker = self.layout.partition.worker(round, turn);
        let bytes = |turn| match layout.partition.turn(turn) {
            (_, StageRole::Forward) if buffer == DeviceBuffer::Gradients => 0,
            (units, _) => layout.sliding(worker, buffer, units),
        };
        let all = layout.device(worker, buffer);
        if bytes(turn) == 0 {
            return (all.front(0), false);
        }
        let next = layout.partition.later_turns(round, turn).map(bytes).find(|&bytes| bytes > 0);
        let window = self.windows.entry(all.buffer).or_insert(Window::new(all.bytes.end));
        let (place, backwards) = window.place(bytes(turn), next.unwrap_or(0));
        (all.part(place), backwards)
    }
}
