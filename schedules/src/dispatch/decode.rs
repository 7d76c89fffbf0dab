//! A step of decoding: each group of texts takes the forward stages, always on the same workers.

use super::weights::Turn;
use super::{Dispatcher, Round, Seated};
use crate::{DeviceBuffer, HostSlot, Logits, Payload, Purpose, TaskGraph, Work};

/// One group's micro-batches in a step of decoding: at most a round of them.
#[derive(Clone, Debug, Default)]
pub struct DecodingRound {
    /// Pieces of prompts, which give no logits.
    pub prefills: Vec<Payload>,
    /// One token of each text, after those. Its `losses` are the bytes of the texts' logits.
    pub tokens: Option<Payload>,
}

impl Dispatcher {
    /// The passes of each of [`crate::Layout::decoding_groups`], whose logits end up in its
    /// [`HostSlot::Logits`]. Micro-batches are numbered over all groups.
    pub fn decode(&mut self, groups: &[DecodingRound]) -> TaskGraph {
        self.purpose = Purpose::Decoding;
        self.micro_batches = 0;
        let table = self.table();
        let mut rounds = Vec::new();
        for (group, DecodingRound { prefills, tokens }) in groups.iter().enumerate() {
            let mut seated = Vec::new();
            for (at, &size) in prefills.iter().chain(tokens).enumerate() {
                let seat = group * self.layout.round_size + at;
                seated.push(Seated { micro: self.micro_batches + at, seat, kept_seat: 0, size });
            }
            self.micro_batches += seated.len();
            let round = Round { number: self.layout.decoding_rounds()[group], seated };
            self.embed(&round, &table);
            rounds.push(round);
        }
        let last = self.layout.partition.forward.len();
        for number in 0..=last {
            for (group, round) in rounds.iter().enumerate().filter(|it| !it.1.seated.is_empty()) {
                let mut turn = self.begin(round, number);
                for (at, &seated) in round.seated.iter().enumerate() {
                    let has_logits = number == last && at == groups[group].prefills.len();
                    self.decode_pass(&mut turn, seated, has_logits.then_some(group));
                }
            }
        }
        self.plan()
    }

    fn decode_pass(&mut self, turn: &mut Turn, seated: Seated, logits_of: Option<usize>) {
        let worker = turn.worker;
        let units = turn.units.clone();
        let batch = self.upload(worker, self.batch(seated), DeviceBuffer::Batch);
        let waiting = self.transit(seated, units.start);
        let input = self.upload_activation(worker, seated, waiting, DeviceBuffer::Input);
        let caches = self.layout.device(worker, DeviceBuffer::Caches);
        let all = self.layout.device(worker, DeviceBuffer::Logits);
        let wanted = seated.size.losses;
        let logits = logits_of.map(|_| Logits { all: all.clone(), wanted });
        let work = Work::Decode { input: input.clone(), caches, logits };
        self.pass(turn, units.clone(), seated, &batch, work);
        if let Some(group) = logits_of {
            let to = self.layout.location(HostSlot::Logits { group }).front(wanted);
            self.download(worker, &all, to);
        } else if !self.layout.costs.ends_with_head(&units) {
            self.download(worker, &input, self.transit(seated, units.end));
        }
    }
}
