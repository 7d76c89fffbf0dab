//! The search for the micro-batch size and the layout that give the shortest step.

use rpipe_schedules::{Layout, Planner, TooSmall, Updates, Workload};

use super::costs::{self, Unpacking};
use super::hardware::Hardware;
use super::shape::{Rollouts, StepShape};
use crate::batch;
use crate::model::Model;
use crate::units::decoding::STEP_ROWS;

/// The smallest micro-batch that the planner tries, in tokens.
pub(super) const FEWEST_TOKENS: usize = 32;

/// Each expert gets a share of a micro-batch, so a mixture's may be up to this many times as large.
pub(super) const MOST_WIDENING: f64 = 4.0;

/// A layout, and the micro-batches that it is for.
pub(super) struct Fit {
    pub layout: Layout,
    pub tokens: usize,
    pub capacity: usize,
    pub workload: Workload,
}

/// A job whose budgets can be tried one after another.
#[derive(Clone, Copy)]
pub(super) struct BudgetSearch<'a> {
    pub model: &'a Model,
    pub shape: &'a StepShape,
    pub updates: Updates,
}

impl BudgetSearch<'_> {
    pub fn fit(self, hardware: &Hardware) -> std::result::Result<Fit, TooSmall> {
        self.fit_as_shaped(hardware).or_else(|short| {
            // Caches take a share of any budget, and so the least budget is that for one text at a time.
            let Some(rollouts) = self.shape.rollouts else { return Err(short) };
            let rollouts = Some(Rollouts { texts: 1, ..rollouts });
            let shape = &StepShape { rollouts, ..self.shape.clone() };
            BudgetSearch { shape, ..self }.fit_as_shaped(hardware)
        })
    }

    fn fit_as_shaped(self, hardware: &Hardware) -> std::result::Result<Fit, TooSmall> {
        let Self { model, shape, updates } = self;
        let machine = hardware.machine();
        let updates = Updates { clipping: model.clipping(updates.clipping), ..updates };
        let rows = shape.typical();
        let ample = hardware.workers[0].nominal.ample_tokens;
        let at_once = model.units.iter().filter_map(|unit| unit.most_tokens_at_once()).min();
        let room = at_once.map_or(1, |tokens| (tokens / ample).max(1));
        let ample = ample << (model.sparsity().min(MOST_WIDENING) as usize).min(room).ilog2();
        // One example of an app's own may be as large as many tokens.
        let fewest = if model.architecture.is_some() { FEWEST_TOKENS } else { 1 };
        let halvings = std::iter::successors(Some(ample), |tokens| Some(tokens / 2));
        let sizes = hardware.micro_batch_tokens.map_or_else(
            || halvings.take_while(|&tokens| tokens >= fewest).collect(),
            |tokens| vec![tokens],
        );

        let mut best = None::<Fit>;
        let mut short = TooSmall::Vram(usize::MAX);
        let mut tried = None;
        for tokens in sizes {
            let capacity = tokens.clamp(shape.longest_row, rows.len() * shape.longest_row);
            let capacity = capacity.max(if shape.rollouts.is_some() { STEP_ROWS } else { 0 });
            let count = |rows: &[usize]| batch::group(rows.iter().copied(), tokens).len();
            let most_micro_batches = shape.steps.iter().map(|rows| count(rows)).max().unwrap_or(0);
            let micro_batches = count(rows);
            let alike = (capacity, micro_batches, most_micro_batches);
            if tried.replace(alike) == Some(alike) {
                continue;
            }
            let each = rows.iter().sum::<usize>() / micro_batches;
            let workload = Workload {
                micro_batches,
                most_micro_batches,
                typical: batch::payload(model.widths, model.dtype(), each, each),
                // No step has more micro-batches than rows, so larger rounds would only waste memory.
                round_size: hardware.round_size.map(|size| size.min(rows.len())),
                updates,
                most_fused: None,
            };
            for &unpacking in Unpacking::choices(model, hardware) {
                let costs = costs::of(model, hardware, shape, micro_batches, capacity, unpacking);
                match Planner::new(&costs, &machine, workload).choose() {
                    Ok(layout)
                        if best.as_ref().is_none_or(|best| layout.score < best.layout.score) =>
                    {
                        best = Some(Fit { layout, tokens, capacity, workload });
                    }
                    Ok(_) => {}
                    Err(too_small) => short = short.min(too_small),
                }
            }
        }
        best.ok_or(short)
    }
}

pub(super) fn device_bytes(layout: &Layout) -> u64 {
    (0..layout.workers()).map(|worker| layout.device_bytes(worker) as u64).max().unwrap_or(0)
}
