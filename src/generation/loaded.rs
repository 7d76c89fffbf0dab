//! A model's files on an executor that only decodes.

use std::path::PathBuf;
use std::sync::Arc;

use rpipe_devices::{Needs, cuda};
use rpipe_engine::{
    Adapter, Architecture, Checkpoint, Decoder, ExecutionPlan, LoadedModel, Model, NextToken,
    Packing, Sampler, Trainer, Weights,
};

use super::options::DecodingHardware;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::resolve::machine::with_suitable_head;
use crate::resolve::workers;

/// Where a model's weights are.
pub(crate) struct ModelFiles {
    pub folder: PathBuf,
    pub adapter: Option<Adapter>,
    /// What the base is to be quantised to.
    pub packing: Option<Packing>,
    /// Tokens that prompts may have, though the model's files lack them.
    pub more_tokens: Vec<u32>,
}

/// A model that is loaded once it is known how much text it is for, and again if it must take more.
pub(crate) struct DecodingModel {
    model: Arc<Model>,
    adapter: Option<Adapter>,
    hardware: DecodingHardware,
    weights: Option<Weights>,
    running: Option<RunningModel>,
}

pub(crate) struct RunningModel {
    pub decoder: Decoder<Sampler>,
    engine: Trainer,
    size: TextSize,
}

/// How many texts, and the most tokens of each.
#[derive(Clone, Copy)]
pub(crate) struct TextSize {
    pub texts: usize,
    pub length: usize,
}

impl DecodingModel {
    /// Refuses an adapter or a device that does not suit the model. No weight is read.
    pub fn new(files: ModelFiles, mut hardware: DecodingHardware) -> Result<Self> {
        let ModelFiles { folder, adapter, packing, more_tokens } = files;
        let DecodingHardware { workers, precision, budgets } = &mut hardware;
        let architecture = Architecture::read(&folder)?.with_tokens(&more_tokens)?;
        let mut model = LoadedModel::structure(architecture, adapter.as_ref(), *precision)?;
        if let Some(packing) = packing {
            model = model.quantized(packing)?;
        }
        let model = with_suitable_head(model, !workers.on_vulkan())?;
        workers.devices[0].supports(&model.needs()).map_err(|error| {
            Error::setup(
                error.to_string(),
                "pass --device cpu, which runs any model in any precision",
            )
        })?;
        workers.check(&Needs { has_backward: false, decodes: true, ..model.needs() })?;
        if workers.on_cuda() {
            let tables = cuda::page_table_bytes(budgets.host.min(model.frozen_bytes() as u64));
            budgets.device = budgets.device.min(workers.free_memory()?[0].saturating_sub(tables));
        }
        Ok(Self { model: Arc::new(model), adapter, hardware, weights: None, running: None })
    }

    pub fn context(&self) -> usize {
        self.model.architecture().context
    }

    /// Leaves it idle, and with room for `size`. If it is loaded anew, texts get twice their length or else
    /// `room` tokens, unless that is 0 or would push weights out. `open` is called once, after a plan is found.
    pub fn make_room(
        &mut self,
        size: TextSize,
        room: usize,
        open: impl FnOnce(&mut dyn FnMut(Event)) -> Result<Checkpoint>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<&mut RunningModel> {
        let has_room =
            |it: &RunningModel| size.texts <= it.size.texts && size.length <= it.size.length;
        if !self.running.as_ref().is_some_and(has_room) {
            let length = room.max(2 * size.length).min(self.context());
            let roomy = (room > 0).then(|| self.plan(TextSize { length, ..size }).ok()).flatten();
            let resident = roomy.filter(|(plan, _)| plan.streaming_notice().is_none());
            let (plan, size) = resident.map_or_else(|| self.plan(size), Ok)?;
            self.running = None;
            let weights = match &mut self.weights {
                Some(weights) => weights,
                none => none.insert(Weights::Checkpoint(open(observer)?)),
            };
            plan.streaming_notice().iter().for_each(|notice| observer(Event::warning(notice)));
            // A device keeps its memory for as long as it lives.
            let device = workers::open(&self.hardware.workers.names)?.remove(0);
            let mut engine = Trainer::for_decoding(plan, device, weights, self.adapter.as_ref())?;
            engine.notices().iter().for_each(|notice| observer(Event::warning(notice)));
            self.running =
                Some(RunningModel { decoder: Decoder::new(&engine, size.length)?, engine, size });
        }
        let running = self.running.as_mut().expect("it has been loaded");
        running.decoder.clear();
        Ok(running)
    }

    /// As [`DecodingModel::make_room`] has left it.
    pub fn running(&mut self) -> Result<&mut RunningModel> {
        self.running.as_mut().ok_or_else(|| Error::failure("the model is not loaded".into()))
    }

    fn plan(&self, size: TextSize) -> Result<(ExecutionPlan, TextSize)> {
        let DecodingHardware { workers, budgets, .. } = &self.hardware;
        let worker = workers.described().remove(0);
        let plan = ExecutionPlan::for_decoding(
            Arc::clone(&self.model),
            worker,
            *budgets,
            size.texts,
            size.length,
        )?;
        Ok((plan, size))
    }
}

impl RunningModel {
    pub fn step(&mut self) -> Result<Vec<NextToken>> {
        Ok(self.decoder.step(&mut self.engine)?)
    }
}
