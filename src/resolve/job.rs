//! Resolving a recipe: all that it leaves open is settled here, once, for `plan`, `finetune` and `eval`.

use std::sync::Arc;

use rpipe_engine::{Adapter, Base};
use rpipe_recipes::hub::ModelFolder;
use rpipe_recipes::{ByteSize, Dataset, Devices, Loader, Objective, Outline, Recipe};

use super::data;
use super::fit::{Fitted, Fitting};
use super::machine::TargetMachine;
use super::source::{ModelSource, ModelUse};
use crate::error::Result;
use crate::event::Event;
use crate::job::estimate::Estimate;

/// What is to be resolved.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub recipe: &'a Recipe,
    pub target: &'a TargetMachine,
    pub purpose: ModelUse,
    /// The recipe that the run began with, if it is being resumed. What was planned for it stays.
    pub earlier: Option<&'a Recipe>,
}

/// As much as a caller needs of a recipe's data.
pub(crate) trait JobData: Sized {
    fn read(
        source: &ModelSource,
        keeps_questions: bool,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self>;

    fn outline(&self) -> Outline;

    /// Fills in the commit of each data set on the hub.
    fn pin(&self, _: &mut rpipe_recipes::DataSection) {}
}

impl JobData for Arc<Dataset> {
    fn read(
        source: &ModelSource,
        keeps_questions: bool,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        data::load(&Loader { keeps_questions, ..Loader::from_env() }, source, observer)
            .map(Arc::new)
    }

    fn outline(&self) -> Outline {
        Dataset::outline(self)
    }

    fn pin(&self, data: &mut rpipe_recipes::DataSection) {
        Dataset::pin(self, data);
    }
}

impl JobData for Outline {
    fn read(source: &ModelSource, _: bool, observer: &mut dyn FnMut(Event)) -> Result<Self> {
        data::outline(source, observer)
    }

    fn outline(&self) -> Outline {
        self.clone()
    }
}

pub(crate) struct ResolvedJob<R> {
    pub folder: ModelFolder,
    pub base: Base,
    /// The adapter to continue.
    pub start: Option<Adapter>,
    pub rows: R,
    pub estimate: Estimate,
}

/// Reads no weight. The data is read, unless its `rows` are at hand.
pub(crate) fn resolve<R: JobData>(
    request: Request,
    rows: Option<R>,
    observer: &mut dyn FnMut(Event),
) -> Result<ResolvedJob<R>> {
    let Request { target, earlier, purpose, .. } = request;
    let source = ModelSource::open(request.recipe, observer)?;
    let mut recipe = source.recipe.clone();
    let earlier_precision = earlier.map(|earlier| earlier.train.precision);
    recipe.train.precision = target.precision(recipe.train.precision, earlier_precision, observer);
    let model = source.model(purpose)?;
    let is_answering = matches!(purpose, ModelUse::Answering(_));
    let decodes = is_answering || recipe.train.objective == Objective::Grpo;
    let model = Arc::new(target.admit(model, recipe.train.precision, decodes)?);

    let rows = rows.map_or_else(|| R::read(&source, is_answering, observer), Ok)?;
    rows.pin(&mut recipe.data);
    let outline = rows.outline();

    let fitting = Fitting { target, recipe: &recipe, model: &model, outline: &outline, purpose };
    let Fitted { plan, sizes } = match earlier {
        Some(earlier) => fitting.after(earlier, observer)?,
        None => fitting.afresh()?,
    };
    let hardware = &mut recipe.hardware;
    if let TargetMachine::Here(workers) = target {
        hardware.devices = Devices::List(workers.names.clone());
    }
    hardware.vram = Some(ByteSize(plan.hardware.most_vram()));
    hardware.ram = Some(ByteSize(plan.hardware.storage.budget()));
    hardware.micro_batch_tokens = sizes.micro_batch_tokens;
    hardware.round_size = sizes.round_size;

    let ModelSource { folder, base, start, .. } = source;
    let estimate = Estimate::new(recipe, plan, outline, folder.path());
    Ok(ResolvedJob { folder, base, start, rows, estimate })
}
