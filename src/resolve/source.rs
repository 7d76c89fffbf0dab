//! The model that a recipe names, and what is trained of it. No weight is read.

use rpipe_engine::{
    Adapter, Architecture, Base, Lora, Method, Model, Packing, Tables, TargetModules, TokenRows,
};
use rpipe_recipes::hub::{Hub, ModelFolder};
use rpipe_recipes::{Limits, Quantize, Recipe};

use super::{added_tokens, inherit};
use crate::error::{Error, Result};
use crate::event::Event;

/// What a job's model is for.
#[derive(Clone, Copy)]
pub(crate) enum ModelUse {
    Training,
    /// Only scoring the weights that the recipe starts from.
    Evaluation,
    /// The same, and answering the held-out prompts with up to so many tokens.
    Answering(usize),
}

pub(crate) struct ModelSource {
    /// With a hub model's commit, the template's date, and what is inherited from an adapter.
    pub recipe: Recipe,
    pub folder: ModelFolder,
    pub base: Base,
    architecture: Architecture,
    /// Those of `model.add_tokens`.
    token_ids: Vec<u32>,
    /// The adapter to continue.
    pub start: Option<Adapter>,
    pub limits: Limits,
}

impl ModelSource {
    /// Fetches the model's small files.
    pub fn open(given: &Recipe, observer: &mut dyn FnMut(Event)) -> Result<Self> {
        let mut recipe = inherit::from_adapter(given, observer)?;
        let folder = Hub::from_env().open(&recipe.model, |at| observer(Event::download(at)))?;
        recipe.model.eos_token = inherit::eos_token(&recipe, folder.path())?;
        let revision = Some(recipe.model.revision.clone()).filter(|name| name != "main");
        let base = Base {
            name_or_path: recipe.model.written_path.clone(),
            revision: folder.commit().and(revision),
        };
        if let Some(commit) = folder.commit() {
            recipe.model.revision = commit.into();
        }
        recipe.model.template_date = Some(recipe.model.template_date());
        let config = Architecture::read(folder.path())?;
        let start = recipe.lora.from.as_deref().map(|it| Adapter::open(it, &config)).transpose()?;
        let token_ids = added_tokens::settle(&mut recipe, folder.path(), &config, start.as_ref())?;
        let config = config.with_tokens(&token_ids)?;
        let limits = Limits { vocab_size: config.vocabulary, context_length: config.context };
        Ok(Self { recipe, folder, base, architecture: config, token_ids, start, limits })
    }

    pub(super) fn model(&self, purpose: ModelUse) -> Result<Model> {
        let Self { recipe, start, token_ids, .. } = self;
        let config = self.architecture.clone();
        let model = match (purpose, recipe.train.method) {
            (ModelUse::Evaluation | ModelUse::Answering(_), _) if start.is_none() => {
                Model::new(config, Method::Frozen)?
            }
            (ModelUse::Evaluation | ModelUse::Answering(_), _) => {
                let as_it_is = rpipe_recipes::LoraSection {
                    rank: None,
                    alpha: None,
                    use_rslora: None,
                    use_dora: None,
                    dropout: 0.0,
                    targets: None,
                    train_modules: Vec::new(),
                    ..recipe.lora.clone()
                };
                adapted_model(config, &as_it_is, token_ids, start.as_ref())?
            }
            (_, rpipe_recipes::Method::Lora) => {
                adapted_model(config, &recipe.lora, token_ids, start.as_ref())?
            }
            (_, rpipe_recipes::Method::Full) => Model::new(config, Method::Full)?,
        };
        Ok(match recipe.model.quantize {
            Quantize::None => model,
            Quantize::Fp8 => model.quantized(Packing::Fp8)?,
            Quantize::Nf4 => model.quantized(Packing::Nf4)?,
        })
    }
}

/// An adapter to continue brings its own shape, which the recipe may repeat but not contradict.
fn adapted_model(
    config: Architecture,
    wanted: &rpipe_recipes::LoraSection,
    token_ids: &[u32],
    start: Option<&Adapter>,
) -> Result<Model> {
    let targets = match wanted.targets() {
        rpipe_recipes::Targets::AllLinear => TargetModules::AllLinear,
        rpipe_recipes::Targets::Modules(names) => TargetModules::Named(names),
    };
    let dropout = wanted.dropout;
    let tables = Tables::named(&wanted.train_modules);
    let token_rows = TokenRows { ids: token_ids.into(), of_head: !config.is_tied() };
    let lora = Lora {
        dropout,
        targets,
        tables,
        use_rslora: wanted.use_rslora == Some(true),
        use_dora: wanted.use_dora == Some(true),
        token_rows: (!token_ids.is_empty()).then_some(token_rows),
        ..Lora::new(wanted.rank(), wanted.alpha())
    };
    let Some(start @ Adapter { rank, alpha, tables: held, .. }) = start else {
        return Ok(Model::new(config, Method::Lora(lora))?);
    };
    start.check_vocabulary(config.vocabulary)?;
    let as_written =
        wanted.targets.is_some().then(|| Model::new(config.clone(), Method::Lora(lora)));
    let as_written = as_written.transpose()?;

    let lora = Lora { tables: held.and(tables), ..start.lora() };
    let model = Model::new(config.clone(), Method::Lora(lora.clone())).map_err(|error| {
        let problem = format!("the adapter in lora.from is not for this model: {error}");
        Error::setup(problem, "set model.path to the model that the adapter was trained on")
    })?;
    let model = if dropout > 0.0 {
        Model::new(config, Method::Lora(Lora { dropout, ..lora }))?
    } else {
        model
    };
    let names = model.target_names();
    let (key, found) = if wanted.rank.is_some_and(|wanted| wanted != *rank) {
        ("rank", rank.to_string())
    } else if wanted.alpha.is_some_and(|wanted| wanted != *alpha) {
        ("alpha", alpha.to_string())
    } else if wanted.use_rslora == Some(!start.use_rslora) {
        ("use_rslora", start.use_rslora.to_string())
    } else if wanted.use_dora == Some(!start.use_dora) {
        ("use_dora", start.use_dora.to_string())
    } else if as_written.is_some_and(|it| it.target_names() != names) {
        ("targets", names.join(", "))
    } else {
        return Ok(model);
    };
    Err(Error::setup(
        format!("lora.{key} differs from that of the adapter in lora.from, which is {found}"),
        format!("remove lora.{key}: an adapter that is continued keeps its own"),
    ))
}
