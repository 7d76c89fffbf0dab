//! Where a layout decodes, and the layout of a model that does nothing else.

use std::ops::Range;

use foldhash::HashSet;

use crate::arena::{Arena, Sizes};
use crate::tiers::{Demand, Stock};
use crate::{
    Assignment, Costs, HostSlot, Layout, Owner, Partition, UnitCost, UpdateMode, WeightKind,
};

/// Micro-batches in a round, where no weight waits for them.
const RESIDENT_ROUND: usize = 4;

impl Layout {
    /// How many groups of texts it decodes side by side: one for each worker under data parallelism.
    pub fn decoding_groups(&self) -> usize {
        self.decoding_rounds().len()
    }

    /// The worker that runs a unit for a group, and so has that unit's caches of its texts.
    pub fn decoding_worker(&self, group: usize, unit: usize) -> usize {
        let turn = self.partition.forward.partition_point(|stage| stage.end <= unit);
        self.partition.worker(self.decoding_rounds()[group], turn)
    }

    /// The round that each group counts as, in every step.
    pub(crate) fn decoding_rounds(&self) -> Vec<usize> {
        let Partition { assignment, order, .. } = &self.partition;
        match assignment {
            Assignment::Stages => vec![0],
            Assignment::Rounds => {
                (0..order.len()).filter(|&at| !order[..at].contains(&order[at])).collect()
            }
        }
    }

    /// For one worker that only decodes. What `vram` cannot hold is streamed from `ram`, or else from the
    /// model's files, past up to `most_micro_batches` at a time. The error is the least `vram` that would do.
    pub fn for_decoding(
        costs: Costs,
        vram: usize,
        ram: usize,
        most_micro_batches: usize,
    ) -> Result<Self, usize> {
        let arena = arena(&costs, vram)?;
        let mut forward = stages(&costs, &arena);
        let backward = Vec::from_iter(forward.pop());
        let seat_bytes = costs.largest.activation + costs.largest.batch + costs.largest.losses;
        let round_size = match arena.sizes.window {
            0 => RESIDENT_ROUND,
            _ => (ram / 4 / seat_bytes).max(RESIDENT_ROUND),
        };
        let round_size = round_size.min(most_micro_batches);
        let demand = Demand {
            workers: 1,
            copies: 1,
            seats: round_size,
            kept_seats: 0,
            kept: 0,
            first_kept_bytes: 0,
            other_kept_bytes: 0,
            stage: 0,
        };
        let assignment = Assignment::Rounds;
        let mut layout = Self {
            partition: Partition { forward, backward, slices: 1, assignment, order: vec![0] },
            held: 0..0,
            keeps_attention: 0..0,
            round_size,
            update: UpdateMode::Exact,
            score: 0.0,
            arenas: vec![arena],
            demand,
            kept_bytes: Vec::new(),
            shares: Stock::of(&costs).for_reading(),
            on_disk: HashSet::default(),
            costs,
        };
        layout.leave_in_files(ram);
        Ok(layout)
    }

    /// Only streamed weights get RAM, as all others are read once or a row at a time.
    fn leave_in_files(&mut self, ram: usize) {
        let frozen = Vec::from_iter(self.all_chunks(WeightKind::Frozen));
        self.on_disk.extend(frozen.iter().map(|&chunk| HostSlot::Frozen { chunk }));
        let mut room = ram.saturating_sub(self.ram_bytes());
        for chunk in frozen {
            let is_streamed = matches!(chunk.owner, Owner::Unit(unit) if !self.is_cached(0, unit));
            let bytes = self.weights_extent(WeightKind::Frozen, chunk).len();
            if is_streamed && bytes <= room {
                room -= bytes;
                self.on_disk.remove(&HostSlot::Frozen { chunk });
            }
        }
    }
}

fn arena(costs: &Costs, vram: usize) -> Result<Arena, usize> {
    let all = 0..costs.units.len();
    let most = |units: &Range<usize>, size: fn(&UnitCost) -> usize| {
        costs.units[units.clone()].iter().map(size).max().unwrap_or(0)
    };
    let sizes = Sizes {
        trained: costs.sum(&all, |unit| unit.trained),
        workspace: most(&all, |unit| unit.saved) + most(&all, |unit| unit.scratch),
        ..Sizes::default()
    };
    let fixed = sizes.total(costs);
    let frozen = costs.sum(&all, |unit| unit.frozen);
    if fixed + frozen <= vram {
        return Ok(Arena::new(costs, Sizes { cache: frozen, ..sizes }, |_| true));
    }
    // A whole LM head is much the largest unit. If it stays, the window need only hold layers.
    let head = costs.head();
    let of_head = costs.units[head].frozen;
    let of_layer = most(&(0..head), |unit| unit.frozen);
    let of_any = of_layer.max(of_head);
    let choices = [(of_head, 2 * of_layer), (of_head, of_layer), (0, of_any)];
    let fitting = choices.into_iter().find(|(stays, window)| fixed + stays + window <= vram);
    let (stays, window) = fitting.ok_or(fixed + of_any)?;
    let cache = vram - fixed - stays - window;
    let layers = Arena::new(costs, Sizes { cache, ..sizes }, |unit| unit < head);
    let is_cached =
        |unit| if unit == head { stays > 0 } else { !layers.cached(&(unit..unit + 1)).is_empty() };
    Ok(Arena::new(costs, Sizes { cache: layers.sizes.cache + stays, window, ..sizes }, is_cached))
}

/// Runs of units whose streamed weights take half of the window, so that the next run's can follow.
fn stages(costs: &Costs, arena: &Arena) -> Vec<Range<usize>> {
    let mut stages = Vec::<Range<usize>>::new();
    let mut streamed = 0;
    for (unit, cost) in costs.units.iter().enumerate() {
        let own = cost.frozen - arena.cached(&(unit..unit + 1)).len();
        match stages.last_mut() {
            Some(stage) if own == 0 || streamed + own <= arena.sizes.window / 2 => {
                stage.end += 1;
                streamed += own;
            }
            _ => {
                stages.push(unit..unit + 1);
                streamed = own;
            }
        }
    }
    stages
}
