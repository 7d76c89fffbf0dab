//! Fitting a model to its machine: the size of a micro-batch, and the layout for it.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rpipe_devices::DType;
use rpipe_offload::{BLOCK, Location, StateFormat};
use rpipe_schedules::{
    Forecast, HostSlot, Layout, PerDirection, Prefetch, SimulatedRun, Span, StateClass, TierBytes,
    Updates, WeightKind, Workload,
};

use super::costs::{self, Unpacking};
use super::fit::{BudgetSearch, Fit, device_bytes};
use super::hardware::{Hardware, Rates};
use super::placement;
use super::shape::StepShape;
use crate::batch::MicroBatch;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::quantized_cache::QuantizedCache;
use crate::tensors::Tensors;

/// Everything about a run that is decided before a weight is read.
pub struct ExecutionPlan {
    /// What is trained.
    pub model: Arc<Model>,
    /// Where.
    pub hardware: Hardware,
    /// On what.
    pub shape: StepShape,
    /// The stages and the buffers.
    pub layout: Layout,
    /// The most tokens in a micro-batch of several rows.
    pub micro_batch_tokens: usize,
    /// Whether any state lives on disk.
    pub uses_disk: bool,
    /// The most tokens that the buffers hold.
    pub(crate) capacity: usize,
    pub(crate) workload: Workload,
}

impl ExecutionPlan {
    /// Takes the sizes of a micro-batch and of a round that give the shortest estimated step.
    pub fn new(
        model: Arc<Model>,
        hardware: Hardware,
        shape: StepShape,
        updates: Updates,
    ) -> Result<Self> {
        if hardware.workers.is_empty() || shape.typical().is_empty() {
            return Err(Error::Fault("a run needs at least one worker and one row".into()));
        }
        let wanted = BudgetSearch { model: &model, shape: &shape, updates };
        let fit = wanted.fit(&hardware).map_err(|short| wanted.refuse(&hardware, short))?;
        wanted.check_disk(&hardware, &fit.layout)?;
        Ok(Self::from_fit(model, hardware, shape, fit))
    }

    pub(super) fn from_fit(
        model: Arc<Model>,
        hardware: Hardware,
        shape: StepShape,
        fit: Fit,
    ) -> Self {
        let Fit { layout, tokens, capacity, workload } = fit;
        let uses_disk = layout.locations().iter().any(Span::on_disk);
        let micro_batch_tokens = tokens.min(capacity);
        Self { model, hardware, shape, layout, micro_batch_tokens, uses_disk, capacity, workload }
    }

    /// Plans again with the machine's own rates. The sizes of a micro-batch and of a round stay, as
    /// they alone can change a result, so no timing ever does.
    pub fn with_rates(mut self, rates: Rates) -> Self {
        self.hardware.rates = Some(rates);
        self.hardware.micro_batch_tokens = Some(self.micro_batch_tokens);
        self.hardware.round_size = Some(self.layout.round_size);
        let Self { model, hardware, shape, workload, capacity, .. } = &self;
        let wanted = BudgetSearch { model, shape, updates: workload.updates };
        let fit =
            wanted.fit(hardware).ok().filter(|fit| wanted.has_disk_for(hardware, &fit.layout));
        // Other rates lead the search elsewhere, and a job that fitted must still do so.
        let Some(fit) = fit else {
            let unpacking = Unpacking::of(&self.layout);
            self.layout.costs =
                costs::of(model, hardware, shape, workload.micro_batches, *capacity, unpacking);
            return self;
        };
        Self::from_fit(self.model, self.hardware, self.shape, fit)
    }

    /// Whether the workers and RAM could hold such a job.
    pub fn fits(model: &Model, hardware: &Hardware, shape: &StepShape, updates: Updates) -> bool {
        BudgetSearch { model, shape, updates }.fit(hardware).is_ok()
    }

    /// Simulates typical steps.
    pub fn forecast(&self, prefetch: Prefetch) -> Forecast {
        let layout = &self.layout;
        let machine = &self.hardware.machine();
        let clipping = self.workload.updates.clipping;
        SimulatedRun { layout, machine, clipping, prefetch }.forecast(self.workload)
    }

    /// The speed that one of its forecasts comes to.
    pub fn tokens_per_second(&self, forecast: &Forecast) -> f64 {
        self.shape.typical().iter().sum::<usize>() as f64 / forecast.step_seconds
    }

    /// Bytes on the worker that has most.
    pub fn device_bytes(&self) -> u64 {
        device_bytes(&self.layout)
    }

    /// Bytes of RAM, with those that are reserved.
    pub fn ram_bytes(&self) -> u64 {
        (self.layout.ram_bytes() - self.preloaded_bytes()) as u64 + self.hardware.storage.reserved
    }

    /// The bytes of a class that the host has in RAM, and those on disk.
    pub fn placed(&self, class: StateClass) -> TierBytes {
        let mut bytes = self.layout.placed(class);
        if class == StateClass::Frozen {
            bytes.in_ram -= self.preloaded_bytes();
        }
        bytes
    }

    /// Whether `buffer` is frozen weights that are loaded straight into the worker. A lone CPU worker
    /// keeps what fits it for the whole run, so a copy on the host would be the same bytes twice in RAM.
    pub(crate) fn is_preloaded(&self, buffer: HostSlot) -> bool {
        let (HostSlot::Frozen { chunk }, [worker]) = (buffer, &self.hardware.workers[..]) else {
            return false;
        };
        // The host looks rows up in a tied table, and an app reads its own layers back from there.
        let tied = self.layout.costs.tied_units(WeightKind::Frozen);
        self.model.architecture.is_some()
            && worker.nominal.cores > 0
            && chunk
                .owner
                .unit()
                .is_some_and(|unit| self.layout.is_cached(0, unit) && !tied.contains(&unit))
            && !self.layout.location(buffer).on_disk()
    }

    fn preloaded_bytes(&self) -> usize {
        let buffers =
            self.layout.all_chunks(WeightKind::Frozen).map(|chunk| HostSlot::Frozen { chunk });
        buffers
            .filter(|it| self.is_preloaded(*it))
            .map(|it| self.layout.location(it).bytes.len())
            .sum()
    }

    /// The bytes of those that are pinned, if the driver allows.
    pub fn pinned_bytes(&self) -> u64 {
        let pinned = self.locations().into_iter().filter(|(.., location)| location.is_pinned());
        pinned.map(|(_, bytes, _)| bytes as u64).sum()
    }

    /// Bytes of the scratch file.
    pub fn scratch_bytes(&self) -> u64 {
        if self.uses_disk { placement::scratch_bytes(&self.hardware, &self.layout) } else { 0 }
    }

    /// The folder and about the bytes of the weights that rpipe quantises, if it keeps them.
    pub fn cache(&self) -> Option<(&Path, u64)> {
        placement::cache_folder(&self.model, &self.hardware)
            .map(|it| (it, QuantizedCache::bytes(&self.model)))
    }

    /// Those bytes, unless an earlier run has left them there.
    pub fn uncached_bytes(&self) -> u64 {
        placement::uncached_bytes(&self.model, &self.hardware)
    }

    /// About the bytes of the saved weights.
    pub fn saved_bytes(&self) -> u64 {
        let usual = self.model.usual_saved_type().bitsize() / 8;
        (self.saved_values() * self.hardware.storage.saved_type.map_or(usual, |it| it.size()))
            as u64
    }

    fn saved_values(&self) -> usize {
        self.model.saved_tensors().iter().map(|(_, tensor)| tensor.elements.len()).sum()
    }

    /// About the bytes of a checkpoint.
    pub fn checkpoint_bytes(&self) -> u64 {
        let model = &self.model;
        let moments = self.hardware.moments.block_bytes();
        let bytes = |tensors: &Tensors| {
            tensors.elements / BLOCK * moments
                + (self.layout.update.copies() - 1) * tensors.bytes(model.dtype())
        };
        let others = model.buffers(WeightKind::Trained).map(bytes).sum::<usize>();
        (self.saved_values() * size_of::<f32>() + others) as u64
    }

    /// The arithmetic of a pass that does these shares of its units' forward and backward work. Its
    /// fixed costs count as more tokens.
    pub(crate) fn pass_flops(
        &self,
        units: &Range<usize>,
        shares: PerDirection,
        micro: &MicroBatch,
    ) -> f64 {
        let all = &self.model.units;
        let length = micro.row_length();
        let each = units.clone().map(|index| {
            let tokens = if self.model.head().contains(&index) {
                micro.loss_tokens()
            } else {
                micro.tokens()
            };
            let flops = all[index].flops(length, 1.0);
            (tokens + self.hardware.workers[0].nominal.overhead_tokens) as f64
                * (shares.forward * flops.forward + shares.backward * flops.backward)
        });
        each.sum()
    }

    /// How many typical micro-batches one of so many tokens counts for.
    pub(crate) fn amount(&self, tokens: usize) -> f64 {
        let overhead = self.hardware.workers[0].nominal.overhead_tokens as f64;
        let typical = self.workload.typical.activation
            / self.model.widths.activation.width()
            / self.model.dtype().size();
        (tokens as f64 + overhead) / (typical as f64 + overhead)
    }

    /// What the offload manager keeps for the host: each buffer, with its bytes and its location.
    pub(crate) fn locations(&self) -> Vec<(HostSlot, usize, Location)> {
        let mut locations = placement::locations(&self.hardware, &self.layout);
        locations.retain(|(buffer, ..)| !self.is_preloaded(*buffer));
        locations
    }

    /// Whether it has room for gradients, unlike one [`ExecutionPlan::for_decoding`].
    pub(crate) fn trains(&self) -> bool {
        self.layout.costs.block.sum > 0
    }

    /// How weights and their state are stored.
    pub(crate) fn format(&self) -> StateFormat {
        self.hardware.format(&self.model)
    }

    /// The type in which gradients cross the link.
    pub(crate) fn sent_type(&self) -> DType {
        costs::sent_type(&self.model)
    }
}
