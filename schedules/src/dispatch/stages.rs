//! A stage's turn on a worker: its activations in, its passes, and its results out.

use std::ops::Range;

use super::weights::{Turn, WeightSpans};
use super::{Dispatcher, Round, Seated};
use crate::arena::SLOTS;
use crate::partition::StageRole;
use crate::{
    Action, Buffer, DeviceBuffer, HostSlot, Lane, Owner, Pass, Purpose, Ring, Route, Span,
    StreamKind, WeightKind, Work,
};

impl Dispatcher {
    pub(super) fn take_turn(&mut self, round: &Round, number: usize) {
        let role = self.layout.partition.turn(number).1;
        let slices = self.layout.partition.slices;
        let (first, stride) =
            if let StageRole::Fused(slice) = role { (slice, slices) } else { (0, 1) };
        let is_evaluation = self.purpose != Purpose::Training;
        if is_evaluation && role == StageRole::Backward {
            return;
        }
        // A short round may leave a slice nothing.
        if first < round.seated.len() {
            let mut turn = self.begin(round, number);
            let own = round.seated.iter().copied().skip(first).step_by(stride);
            if role == StageRole::Forward {
                own.for_each(|seated| self.forward(&mut turn, seated));
            } else if is_evaluation {
                own.for_each(|seated| self.score(&mut turn, seated));
            } else {
                let gradients = self.clear(&turn);
                own.for_each(|seated| self.backward(&mut turn, seated, &gradients));
                // Losses come first on their lane, as nothing keeps them waiting.
                self.tally(round, role);
                return self.send_gradients(&turn, round, &gradients);
            }
        }
        self.tally(round, role);
    }

    fn forward(&mut self, turn: &mut Turn, seated: Seated) {
        let worker = turn.worker;
        let units = turn.units.clone();
        let held = self.layout.held.start;
        let batch = self.upload(worker, self.batch(seated), DeviceBuffer::Batch);
        let mut input = self.upload_activation(
            worker,
            seated,
            self.handover(seated, units.start),
            DeviceBuffer::Input,
        );
        let mut start = units.start;
        for end in units.start + 1..=units.end {
            // The stage pauses wherever a backward stage starts to recompute, to hand that one its
            // input, and where what is saved starts to be held.
            let kept = self.kept(seated, end);
            if end < units.end && end != held && kept.is_none() {
                continue;
            }
            let output = self.slot(worker, DeviceBuffer::Output, seated.size.activation);
            let work = match (std::mem::replace(&mut input, output.clone()), output.clone()) {
                (input, output) if start >= held => Work::Hold { input, output },
                (input, output) => Work::Forward { input, output },
            };
            self.pass(turn, start..end, seated, &batch, work);
            if end == units.end || kept.as_ref().is_some_and(|kept| !kept.on_disk()) {
                self.download(worker, &output, self.handover(seated, end));
            }
            if let Some(location) = kept.filter(Span::on_disk) {
                let staged = self.room(&location, Ring::Spilled(worker));
                self.download(worker, &output, staged.clone());
                self.store(staged, location, Route::Activations(worker));
            }
            start = end;
        }
    }

    fn score(&mut self, turn: &mut Turn, seated: Seated) {
        let worker = turn.worker;
        let batch = self.upload(worker, self.batch(seated), DeviceBuffer::Batch);
        let input = self.upload_activation(
            worker,
            seated,
            self.transit(seated, turn.units.start),
            DeviceBuffer::Input,
        );
        let losses = self.slot(worker, DeviceBuffer::Losses, seated.size.losses);
        let work = Work::Score { input, losses: losses.clone() };
        self.pass(turn, turn.units.clone(), seated, &batch, work);
        self.download(worker, &losses, self.losses(seated));
    }

    fn backward(&mut self, turn: &mut Turn, seated: Seated, gradients: &Span) {
        let worker = turn.worker;
        let units = turn.units.clone();
        let gradients = gradients.clone();
        let batch = self.upload(worker, self.batch(seated), DeviceBuffer::Batch);
        if let Some(location) = self.kept(seated, units.start) {
            let input = self.load(&location, Ring::Restored(worker), Route::Activations(worker));
            let input = self.upload_activation(worker, seated, input, DeviceBuffer::Input);
            self.pass(turn, units.clone(), seated, &batch, Work::Recompute { input });
        }
        let transit = self.transit(seated, units.start);
        let is_fused = self.layout.costs.ends_with_head(&units);
        let output = self.slot(worker, DeviceBuffer::Output, seated.size.activation);
        let losses = is_fused.then(|| self.slot(worker, DeviceBuffer::Losses, seated.size.losses));
        let work = match (losses.clone(), output.clone()) {
            (Some(losses), output) => {
                let input =
                    self.upload_activation(worker, seated, transit.clone(), DeviceBuffer::Input);
                Work::Fused { input, losses, output, gradients }
            }
            (None, output) => {
                let seed = self.upload_activation(
                    worker,
                    seated,
                    self.transit(seated, units.end),
                    DeviceBuffer::OutputGradient,
                );
                Work::Backward { seed, output, gradients }
            }
        };
        self.pass(turn, units.clone(), seated, &batch, work);
        if units.start > 0 || self.layout.costs.trained_table_owners().next().is_some() {
            self.download(worker, &output, transit);
        }
        if let Some(losses) = losses {
            self.download(worker, &losses, self.losses(seated));
        }
    }

    /// Takes a micro-batch through some of a turn's `units`.
    pub(super) fn pass(
        &mut self,
        turn: &mut Turn,
        units: Range<usize>,
        seated: Seated,
        batch: &Span,
        work: Work,
    ) {
        let layout = &self.layout;
        let worker = turn.worker;
        let saved_by = |units: &Range<usize>| layout.costs.sum(units, |unit| unit.saved);
        let costs = &layout.costs.units[units.clone()];
        // The whole turn's unpacked weights come first, so that no pass writes over them.
        let workspace = layout.device(worker, DeviceBuffer::Workspace);
        let unpacked_before =
            |end: usize| layout.costs.sum(&(turn.units.start..end), |unit| unit.unpacked);
        let unpacked = workspace.part(unpacked_before(units.start)..unpacked_before(units.end));
        let workspace = workspace.part(unpacked_before(turn.units.end)..workspace.bytes.end);
        let attention_outputs_of = |units: Range<usize>| {
            layout.costs.sum(&layout.keeps_attention_of(&units), |unit| unit.attention_output)
        };
        let held = layout.device(worker, DeviceBuffer::Held);
        let all_attention_outputs = attention_outputs_of(layout.keeps_attention.clone());
        let before =
            seated.micro % layout.round_size * (all_attention_outputs + saved_by(&layout.held));
        let is_decoding = matches!(work, Work::Decode { .. });
        let attention_outputs = held.part(if is_decoding {
            0..0
        } else {
            before + attention_outputs_of(0..units.start)
                ..before + attention_outputs_of(0..units.end)
        });
        let most_saved = costs.iter().map(|unit| unit.saved).max().unwrap_or(0);
        let saved = if is_decoding {
            // The workspace has no room for what a held unit saves.
            if most_saved <= held.bytes.len() { &held } else { &workspace }.part(0..most_saved)
        } else if layout.held.contains(&units.start) {
            let start =
                before + all_attention_outputs + saved_by(&(layout.held.start..units.start));
            held.part(start..start + saved_by(&units))
        } else if matches!(work, Work::Forward { .. }) {
            workspace.part(0..most_saved)
        } else {
            workspace.part(0..saved_by(&units))
        };
        let end = workspace.bytes.len();
        let scratch = costs.iter().map(|unit| unit.scratch).max().unwrap_or(0);
        let scratch = workspace.part(end - scratch..end);
        let WeightSpans { cached, frozen, trained } = self.places(turn, &units);
        let batch = batch.clone();
        let is_first = units.end > turn.reached;
        turn.reached = turn.reached.max(units.end);
        let pass = Pass {
            units,
            unpacked,
            is_first,
            micro: seated.micro,
            cached,
            frozen,
            trained,
            batch,
            saved,
            attention_outputs,
            scratch,
            work,
        };
        self.push(Lane::Worker(worker, StreamKind::Compute), Action::Pass(Box::new(pass)));
    }

    fn clear(&mut self, turn: &Turn) -> Span {
        let gradients = self.gradients(turn);
        if !gradients.bytes.is_empty() {
            let action = Action::Clear { units: turn.units.clone(), gradients: gradients.clone() };
            self.push(Lane::Worker(turn.worker, StreamKind::Compute), action);
        }
        gradients
    }

    /// After the fused stage's last slice, adds the round's losses up in order.
    fn tally(&mut self, round: &Round, role: StageRole) {
        if role == StageRole::Fused(self.layout.partition.slices - 1) {
            for &seated in &round.seated {
                self.push(
                    Lane::Reduce,
                    Action::Tally { micro: seated.micro, losses: self.losses(seated) },
                );
            }
        }
    }

    fn send_gradients(&mut self, turn: &Turn, round: &Round, gradients: &Span) {
        // The next stage's gradients may need the room that is nearest to the buffer's middle.
        let mut order: Vec<_> = turn.units.clone().collect();
        if gradients.bytes.start == 0 {
            order.reverse();
        }
        let worker = turn.worker;
        let block = self.layout.costs.block;
        let lane = Lane::Worker(worker, StreamKind::GradientsDown);
        for unit in order {
            let of_unit = self.part(turn, DeviceBuffer::Gradients, gradients, &(unit..unit + 1));
            for chunk in self.layout.chunks(WeightKind::Trained, Owner::Unit(unit)) {
                let mut from =
                    of_unit.part(self.layout.extent(WeightKind::Trained, chunk, block.sum));
                let bytes = self.layout.extent(WeightKind::Trained, chunk, block.sent).len();
                if block.sent < block.sum {
                    let to = self.layout.device(worker, DeviceBuffer::Narrowed).front(bytes);
                    self.push(lane, Action::Narrow { from, to: to.clone() });
                    from = to;
                }
                let to = self.staging(Ring::Gradients(worker), bytes);
                self.push(lane, Action::Copy { from, to: to.clone() });
                self.accumulate(chunk, round.micros(), to);
            }
        }
    }

    fn losses(&self, Seated { seat, size, .. }: Seated) -> Span {
        self.layout.location(HostSlot::Losses { seat }).front(size.losses)
    }

    fn slot(&mut self, worker: usize, kind: fn(usize) -> DeviceBuffer, bytes: usize) -> Span {
        let slot = self.take(Buffer::Device(worker, kind(0))) % SLOTS;
        Span { buffer: Buffer::Device(worker, kind(slot)), bytes: 0..bytes }
    }

    pub(super) fn upload(
        &mut self,
        worker: usize,
        from: Span,
        kind: fn(usize) -> DeviceBuffer,
    ) -> Span {
        let to = self.slot(worker, kind, from.bytes.len());
        let lane = Lane::Worker(worker, StreamKind::ActivationsUp);
        self.push(lane, Action::Copy { from, to: to.clone() });
        to
    }

    /// Gives the whole slot, as a pass may need all of it, however little crosses the border.
    pub(super) fn upload_activation(
        &mut self,
        worker: usize,
        seated: Seated,
        from: Span,
        kind: fn(usize) -> DeviceBuffer,
    ) -> Span {
        Span { bytes: 0..seated.size.activation, ..self.upload(worker, from, kind) }
    }

    /// Copies as much of the front of `from` as `to` takes.
    pub(super) fn download(&mut self, worker: usize, from: &Span, to: Span) {
        let lane = Lane::Worker(worker, StreamKind::ActivationsDown);
        self.push(lane, Action::Copy { from: from.clone().front(to.bytes.len()), to });
    }
}
