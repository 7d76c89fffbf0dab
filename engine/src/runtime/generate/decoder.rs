//! Many texts at once, a token a step. One that ends gives its slot to the next in the queue.

use std::collections::VecDeque;
use std::sync::Arc;

use rayon::prelude::*;
use rpipe_devices::cpu;
use rpipe_schedules::{DecodingRound, HostSlot, Payload, Purpose};

use super::sampler::{Pick, Picker};
use super::slots::{GrowingText, RoundLimits, SlotGroup, TextSlot};
use crate::error::{Error, Result};
use crate::planning::caches::CacheMap;
use crate::planning::execution_plan::ExecutionPlan;
use crate::runtime::state::State;
use crate::runtime::step::Step;
use crate::runtime::trainer::Trainer;
use crate::units::decoding::CacheShape;

/// The texts of one trainer, whose weights must not change while any is under way.
///
/// No text's logits depend on the others, or on how many have a slot at once.
pub struct Decoder<P> {
    plan: Arc<ExecutionPlan>,
    caches: Arc<CacheMap>,
    groups: Vec<SlotGroup<P>>,
    waiting: VecDeque<GrowingText<P>>,
}

/// A text's next token.
#[derive(Clone, Copy, Debug)]
pub struct NextToken {
    /// What the text was pushed with.
    pub key: usize,
    /// The token.
    pub id: u32,
    /// Whether the text ends with it.
    pub is_last: bool,
}

impl<P: Picker> Decoder<P> {
    /// For texts of up to `length` tokens, or as many as the trainer was planned for.
    pub fn new(trainer: &Trainer, length: usize) -> Result<Self> {
        let plan = Arc::clone(&trainer.state.plan);
        let unplanned = || Error::Fault("the plan has no room for generated text".into());
        let length = length.min(plan.shape.rollouts.ok_or_else(unplanned)?.length);
        let tiling = plan.hardware.workers[0].nominal.tiling;
        let caches = Arc::new(CacheMap::new(&plan.model, trainer.layout(), tiling, length));
        let groups =
            (0..caches.groups()).map(|index| SlotGroup::new(index, caches.shape)).collect();
        Ok(Self { plan, caches, groups, waiting: VecDeque::new() })
    }

    /// Queues a prompt. Its text ends when `picker` says so, or when it is full.
    pub fn push(&mut self, key: usize, ids: Vec<u32>, picker: P) -> Result<()> {
        let vocabulary = self.plan.model.architecture().vocabulary;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::setup(
                format!("token {id} is outside the model's vocabulary of {vocabulary}"),
                "use the tokenizer that belongs to this model, with no tokens added to it",
            ));
        }
        let capacity = self.caches.shape.capacity;
        if !(1..capacity).contains(&ids.len()) {
            let problem = format!("prompt {key} has {} tokens", ids.len());
            return Err(Error::setup(problem, format!("give it from 1 to {}", capacity - 1)));
        }
        self.waiting.push_back(GrowingText { key, ids, read: 0, picker });
        Ok(())
    }

    /// Whether every text has ended.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.groups.iter().all(|group| group.count() == 0)
    }

    /// Drops every text.
    pub fn clear(&mut self) {
        self.waiting.clear();
        self.groups.iter_mut().flat_map(|group| &mut group.slots).for_each(TextSlot::abandon);
    }

    /// Reads some prompts, and picks a token of each text that is ready. There may be none.
    pub fn step(&mut self, trainer: &mut Trainer) -> Result<Vec<NextToken>> {
        let state = Arc::clone(&trainer.state);
        let ExecutionPlan { model, layout, capacity, .. } = &*state.plan;
        self.admit(&state);
        let limits = RoundLimits {
            micro_batches: layout.round_size,
            packed_tokens: if self.caches.shape.padding > 0 { 0 } else { *capacity },
        };
        let row_bytes = model.architecture().vocabulary * size_of::<f32>();
        let mut micros = Vec::new();
        let mut rounds = Vec::new();
        for group in &mut self.groups {
            let mut round = DecodingRound::default();
            for micro in group.next_round(limits) {
                let payload = micro.payload(model.widths, model.dtype());
                match micro.decoded.as_ref().filter(|it| it.is_step) {
                    Some(step) => {
                        round.tokens =
                            Some(Payload { losses: step.pieces.len() * row_bytes, ..payload })
                    }
                    None => round.prefills.push(payload),
                }
                micros.push(micro);
            }
            rounds.push(round);
        }
        let mut step = Step::new(trainer.steps(), Purpose::Decoding, micros);
        step.caches = Some(Arc::clone(&self.caches));
        trainer.decode(step, &rounds)?;
        let picked = (0..self.groups.len()).map(|group| self.pick(&state, group));
        Ok(picked.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Fills the groups evenly, one after another, so that twin prompts stay together.
    fn admit(&mut self, state: &State) {
        let model = &self.plan.model;
        let CacheShape { slots, capacity, .. } = self.caches.shape;
        let is_stateless =
            model.units.iter().all(|it| it.state_bytes(model.dtype(), capacity) == 0);
        let all = self.waiting.len() + self.groups.iter().map(SlotGroup::count).sum::<usize>();
        let share = all.div_ceil(self.groups.len()).min(slots);
        for group in &mut self.groups {
            let room = share.saturating_sub(group.count()).min(self.waiting.len());
            let free = group.slots.iter_mut().filter(|slot| slot.text.is_none());
            for (slot, text) in free.zip(self.waiting.drain(..room)) {
                slot.admit(text, is_stateless, &state.angles);
            }
        }
    }

    /// For each text of a group that the last step has read to its end.
    fn pick(&mut self, state: &State, group: usize) -> Result<Vec<NextToken>> {
        let arch = self.plan.model.architecture();
        let capacity = self.caches.shape.capacity;
        let is_read =
            |slot: &&mut TextSlot<P>| slot.text.as_ref().is_some_and(|it| it.read == it.ids.len());
        let ready = Vec::from_iter(self.groups[group].slots.iter_mut().filter(is_read));
        let pick = |(slot, logits): (&mut TextSlot<P>, &mut [f32])| {
            let text = slot.text.as_mut().expect("it is ready");
            arch.head.cap.inspect(|&cap| cpu::soft_cap(logits, cap));
            let Pick { id, is_last } = text.picker.pick(logits)?;
            let next =
                NextToken { key: text.key, id, is_last: is_last || text.ids.len() + 1 == capacity };
            if next.is_last {
                slot.text = None;
            }
            slot.extend(id, &state.angles);
            Ok(next)
        };
        state.write(&self.plan.layout.location(HostSlot::Logits { group }), |all| {
            let rows = bytemuck::cast_slice_mut(all).par_chunks_exact_mut(arch.vocabulary);
            ready.into_par_iter().zip(rows).map(pick).collect()
        })?
    }
}
