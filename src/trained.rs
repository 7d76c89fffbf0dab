//! What a `RUN_OR_MODEL` argument stands for: a run's folder, one of its checkpoints, an adapter's
//! folder, a model's folder, or a name on the hub.

use std::fs;
use std::path::{Path, PathBuf};

use rpipe_engine::{Adapter, Checkpoint, Model, RECORD, Resume, Tuned, Unusable};
use rpipe_recipes::hub::{self, Hub, ModelFolder};
use rpipe_recipes::{ChatTemplate, ModelPath, Recipe, Weights};
use serde_json::{Value, json};

use crate::Event;
use crate::error::{Error, Result};
use crate::report::history::History;
use crate::run::{self, Checkpoints};

const RECIPE: &str = "recipe.toml";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const MODEL_CONFIG: &str = "config.json";
/// The names of a finished run's result.
const RESULTS: [&str; 2] = ["adapter", "model"];
/// Either tells a run's folder from one where the user keeps a recipe and a model.
const RUN_MARKS: [&str; 2] = [".rpipe-run.json", "metrics.jsonl"];
const NAME_THE_BASE: &str = "give the base model's folder or hub name with --base";

/// A model to use. Its small files are at hand, and no weight has been read.
pub(crate) struct Trained {
    /// The run's, if it came from one. Its `model.path` is that of `base`.
    pub recipe: Option<Recipe>,
    /// The recipe's `[model]` or the defaults, with the template that is in `tokenizer`.
    pub settings: rpipe_recipes::Model,
    /// The adapter's base model, or else the model itself.
    pub base: ModelFolder,
    pub adapter: Option<PathBuf>,
    /// The folder with the tokenizer and the template.
    pub tokenizer: PathBuf,
    /// Its run's folder, and its step if it is a checkpoint.
    origin: Option<(PathBuf, Option<u64>)>,
}

impl Trained {
    /// `base` takes the place of the model that an adapter names. `overrides` change the recipe.
    pub fn find(
        name: &Path,
        base: Option<&Path>,
        overrides: &[String],
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let help = "give a run's folder, one of its checkpoints, an adapter's or a model's folder, or \
                    a hub name as owner/name";
        let (own, recipe, origin) = match locate(name, help)? {
            ModelPath::Folder(folder) => {
                let (folder, step) = with_weights(folder, help, observer)?;
                let origin = run_of(&folder, step).map(|run| (run.to_owned(), step));
                let home =
                    if step.is_some() { Some(&folder) } else { origin.as_ref().map(|it| &it.0) };
                let recipe = home.map(|home| home.join(RECIPE)).filter(|file| file.is_file());
                (ModelPath::Folder(folder), recipe, origin)
            }
            on_hub => (on_hub, None, None),
        };
        let adapter = match &own {
            ModelPath::Folder(folder) if folder.join(ADAPTER_CONFIG).is_file() => {
                Some(folder.clone())
            }
            _ => None,
        };
        let chosen = match (&adapter, base) {
            (Some(_), base) => base.map(|base| locate(base, NAME_THE_BASE)).transpose()?,
            (None, None) => Some(own),
            (None, Some(_)) => {
                let problem = format!("{} is a whole model, and has no base", name.display());
                return Err(Error::setup(problem, "leave out --base"));
            }
        };
        let recipe =
            recipe.map(|file| load_recipe(&file, chosen.as_ref(), overrides)).transpose()?;
        let mut settings = match (&recipe, chosen) {
            (Some(recipe), _) => recipe.model.clone(),
            (None, Some(path)) => defaults(path, None),
            (None, None) => base_of(adapter.as_deref().unwrap_or(name))?,
        };
        if matches!(&settings.path, ModelPath::Folder(at) if !at.join(MODEL_CONFIG).is_file()) {
            let problem = format!("the base model {} has no {MODEL_CONFIG}", settings.path);
            return Err(Error::setup(problem, NAME_THE_BASE));
        }
        let base = Hub::from_env().open(&settings, |at| observer(Event::download(at)))?;
        let saved = adapter.clone().filter(|folder| folder.join("tokenizer.json").is_file());
        // The result holds the template that it was trained with, whatever became of the file.
        if saved.is_some() || adapter.is_none() {
            settings.chat_template = ChatTemplate::Model;
        }
        let tokenizer = saved.unwrap_or_else(|| base.path().into());
        Ok(Self { recipe, settings, base, adapter, tokenizer, origin })
    }

    /// The steps that led to it, if its run's metrics are at hand.
    pub fn history(&self) -> History {
        let read =
            |(run, step): &(PathBuf, Option<u64>)| run::history(run, step.unwrap_or(u64::MAX)).ok();
        self.origin.as_ref().and_then(read).unwrap_or_default()
    }

    /// That of the data that it was trained on, if its run or its checkpoint says.
    pub fn data_fingerprint(&self) -> Option<String> {
        let own = self.adapter.as_deref().unwrap_or(self.base.path());
        match fs::read(own.join(RECORD)) {
            Ok(text) => Some(
                serde_json::from_slice::<Value>(&text).ok()?["fingerprint"]["data"]
                    .as_str()?
                    .into(),
            ),
            Err(_) => run::result_record(&self.origin.as_ref()?.0).1,
        }
    }

    /// The adapter, if there is one.
    pub fn open_adapter(&self) -> Result<Option<Adapter>> {
        if self.settings.weights == Weights::Random {
            let problem = "the adapter was trained on random weights, so it belongs to no model";
            return Err(Error::setup(problem, "train without model.weights = \"random\""));
        }
        self.adapter.as_deref().map(Adapter::open).transpose().map_err(|error| match error {
            // That cure is for a run that would continue the adapter.
            rpipe_engine::Error::Setup { problem, help } if help.contains("plain LoRA") => {
                Error::setup(problem, "rpipe reads plain LoRA only; merge this adapter with PEFT")
            }
            other => other.into(),
        })
    }

    /// Fetches the base model's weights if they are on the hub, and opens them.
    pub fn open_weights(
        &self,
        model: Model,
        adapter: Option<Adapter>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Tuned> {
        self.base.fetch_weights(|at| observer(Event::download(at)))?;
        Ok(Tuned::open(model, Checkpoint::open(self.base.path())?, adapter)?)
    }
}

/// A folder, or a hub name. As in a recipe, `models/typo` is a path if there is a `models` folder.
fn locate(name: &Path, help: &str) -> Result<ModelPath> {
    if let Some(folder) = name.canonicalize().ok().filter(|folder| folder.is_dir()) {
        return Ok(ModelPath::Folder(folder));
    }
    match name.to_str() {
        Some(text) if hub::is_name(text) && !name.parent().is_some_and(Path::is_dir) => {
            Ok(ModelPath::Hub(text.into()))
        }
        _ if name.exists() => Err(Error::setup(format!("{name:?} is a file, not a folder"), help)),
        _ => Err(Error::setup(format!("there is no folder {name:?}"), help)),
    }
}

fn has_weights(folder: &Path) -> bool {
    [ADAPTER_CONFIG, MODEL_CONFIG].iter().any(|name| folder.join(name).is_file())
}

fn is_run(folder: &Path) -> bool {
    folder.join(RECIPE).is_file() && RUN_MARKS.iter().any(|name| folder.join(name).is_file())
}

/// `folder` itself, or if it is a run's, its result or else its newest sound checkpoint. A
/// checkpoint comes with its step.
fn with_weights(
    folder: PathBuf,
    help: &str,
    observer: &mut dyn FnMut(Event),
) -> Result<(PathBuf, Option<u64>)> {
    let shown = folder.display();
    if folder.join(RECORD).is_file() {
        let step = open_checkpoint(&folder)?.step();
        return Ok((folder, Some(step)));
    }
    if !is_run(&folder) {
        let problem =
            format!("{shown} is not a run, and has no {ADAPTER_CONFIG} or {MODEL_CONFIG}");
        return if has_weights(&folder) {
            Ok((folder, None))
        } else {
            Err(Error::setup(problem, help))
        };
    }
    // A LoRA run may share its folder with the user's own `model`, so the recipe must say which.
    let method = load_recipe(&folder.join(RECIPE), Some(&ModelPath::Folder(folder.clone())), &[])?
        .train
        .method;
    let result = folder.join(RESULTS[usize::from(method != rpipe_recipes::Method::Lora)]);
    if has_weights(&result) {
        return Ok((result, None));
    }
    let Some(newest) = Checkpoints::of(&folder).newest_sound(observer)? else {
        return Err(Error::setup(
            format!("the run in {shown} has no result and no checkpoint"),
            "wait for its first checkpoint, or train it with rpipe finetune",
        ));
    };
    let step = newest.step();
    observer(Event::Warning {
        problem: &format!(
            "the run in {shown} is unfinished, so its checkpoint of step {step} is used"
        ),
        help: "wait for it to end, or finish it with rpipe finetune --resume",
    });
    Ok((newest.folder().into(), Some(step)))
}

/// The run whose result or checkpoint `folder` is.
fn run_of(folder: &Path, step: Option<u64>) -> Option<&Path> {
    let run = match step {
        Some(step) => {
            folder.ancestors().nth(2).filter(|run| Checkpoints::of(run).place(step) == folder)
        }
        None => folder.parent().filter(|_| RESULTS.iter().any(|name| folder.ends_with(name))),
    };
    run.filter(|run| is_run(run))
}

/// With `model` in place of the one that the run began with, which then need not be there.
fn load_recipe(file: &Path, model: Option<&ModelPath>, overrides: &[String]) -> Result<Recipe> {
    let moved = model.into_iter().flat_map(|model| {
        let path = format!("model.path={}", json!(model.to_string()));
        [path, "model.revision=main".into(), "model.weights=checkpoint".into()]
    });
    Recipe::load(file, &Vec::from_iter(overrides.iter().cloned().chain(moved))).map_err(|error| {
        let lacks_base = model.is_none() && error.problem.contains("model.path");
        Error::setup(error.problem, if lacks_base { NAME_THE_BASE.into() } else { error.help })
    })
}

/// The model that an adapter's config names. As in PEFT, a path is from the working folder.
fn base_of(adapter: &Path) -> Result<rpipe_recipes::Model> {
    let path = adapter.join(ADAPTER_CONFIG);
    let config = fs::read_to_string(&path).map_err(|cause| cause.to_string()).and_then(|text| {
        serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}'))
            .map_err(|e| e.to_string())
    });
    let shown = path.display();
    let config = config.map_err(|cause| {
        Error::setup(format!("cannot read {shown}: {cause}"), "mend the file, or copy it again")
    })?;
    let name = config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
    let name =
        name.ok_or_else(|| Error::setup(format!("{shown} names no base model"), NAME_THE_BASE))?;
    let base = locate(Path::new(name), NAME_THE_BASE).map_err(|error| {
        Error::setup(format!("the base model in {shown} is missing: {error}"), NAME_THE_BASE)
    })?;
    Ok(defaults(base, config["revision"].as_str()))
}

fn defaults(path: ModelPath, revision: Option<&str>) -> rpipe_recipes::Model {
    rpipe_recipes::Model {
        path,
        revision: revision.unwrap_or("main").into(),
        chat_template: ChatTemplate::Model,
        template_args: Default::default(),
        template_date: None,
        eos_token: None,
        quantize: rpipe_recipes::Quantize::None,
        weights: Weights::Checkpoint,
    }
}

/// A checkpoint that the user has named, so that no other can stand in for a damaged one.
pub(crate) fn open_checkpoint(folder: &Path) -> Result<Resume> {
    Resume::open(folder).map_err(|unusable| match unusable {
        Unusable::Refused(refusal) => refusal.into(),
        Unusable::Damaged(damage) => Error::setup(
            format!("{} is damaged: {damage}", folder.display()),
            "use another checkpoint",
        ),
    })
}
