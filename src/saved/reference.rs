//! What a `RUN_OR_MODEL` argument stands for: a run's folder, one of its checkpoints, an adapter's
//! folder, a model's folder, or a name on the hub.

use std::fs;
use std::path::{Path, PathBuf};

use rpipe_engine::{Adapter, Architecture, Checkpoint, Packing, RECORD};
use rpipe_recipes::hub::{self, Hub, ModelFolder};
use rpipe_recipes::{ChatTemplate, ModelPath, Recipe, Weights};
use serde_json::Value;

use super::find::{self, NAME_THE_BASE, Saved};
use super::fingerprint;
use super::names::{ADAPTER_CONFIG, MODEL_CONFIG};
use super::provenance::Provenance;
use crate::error::{Error, Result};
use crate::event::Event;

const ARGUMENT: &str = "give a run's folder, one of its checkpoints, an adapter's or a model's folder, \
                        or a hub name as owner/name";

/// A model to use. Its small files are at hand, and no weight has been read.
pub(crate) struct ModelReference {
    /// There is none for a model on the hub.
    pub saved: Option<Saved>,
    /// The run's, if it came from one. Its `model.path` is that of `base`.
    pub recipe: Option<Recipe>,
    /// What the recipe, or else the folder, says of its training.
    pub provenance: Provenance,
    /// The recipe's `[model]` or the defaults, with the template that is in `tokenizer`.
    pub settings: rpipe_recipes::ModelSection,
    /// The adapter's base model, or else the model itself.
    pub base: ModelFolder,
    pub adapter: Option<PathBuf>,
    /// The folder with the tokenizer and the template.
    pub tokenizer: PathBuf,
    /// Whether the user has named the base, which may then be any.
    has_chosen_base: bool,
}

impl ModelReference {
    /// `base` takes the place of the model that an adapter names. `overrides` change the recipe.
    pub fn find(
        name: &Path,
        base: Option<&Path>,
        overrides: &[String],
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let mut own = locate(name, ARGUMENT)?;
        let mut saved = None;
        if let ModelPath::Folder(folder) = &mut own {
            check_usable(folder)?;
            folder.clone_from(&saved.insert(Saved::find(folder, observer)?).folder);
        }
        let adapter = saved.as_ref().filter(|it| it.is_adapter()).map(|it| it.folder.clone());
        let has_chosen_base = base.is_some();
        let chosen = match (&adapter, base) {
            (Some(_), base) => base.map(|base| locate(base, NAME_THE_BASE)).transpose()?,
            (None, None) => Some(own),
            (None, Some(_)) => {
                let problem = format!("{} is a whole model, and has no base", name.display());
                return Err(Error::setup(problem, "leave out --base"));
            }
        };
        let recipe = saved.as_ref().and_then(Saved::recipe_file);
        let recipe =
            recipe.map(|file| find::load_recipe(&file, chosen.as_ref(), overrides)).transpose()?;
        let mut provenance = saved.as_ref().map(|it| it.provenance.clone()).unwrap_or_default();
        if let Some(recipe) = &recipe {
            provenance = Provenance::new(recipe, provenance.fingerprint);
        }
        let mut settings = match (&recipe, chosen) {
            (Some(recipe), _) => recipe.model.clone(),
            (None, Some(path)) => defaults(path, None),
            (None, None) => base_of(adapter.as_deref().unwrap_or(name))?,
        };
        if let Some(chat) = &provenance.chat {
            settings.template_args.clone_from(&chat.template_args);
        }
        if matches!(&settings.path, ModelPath::Folder(at) if !at.join(MODEL_CONFIG).is_file()) {
            let problem = format!("the base model {} has no {MODEL_CONFIG}", settings.path);
            return Err(Error::setup(problem, NAME_THE_BASE));
        }
        // The result holds the template that it was trained with, whatever became of the file.
        let own_tokenizer =
            adapter.clone().filter(|folder| folder.join("tokenizer.json").is_file());
        if let Some(folder) = &own_tokenizer {
            settings.chat_template = ChatTemplate::Adapter(folder.clone());
        } else if adapter.is_none() {
            settings.chat_template = ChatTemplate::Model;
        }
        let base = Hub::from_env().open(&settings, |at| observer(Event::download(at)))?;
        let tokenizer = own_tokenizer.unwrap_or_else(|| base.path().into());
        Ok(Self { saved, recipe, provenance, settings, base, adapter, tokenizer, has_chosen_base })
    }

    /// The adapter, if there is one.
    pub fn open_adapter(&self) -> Result<Option<Adapter>> {
        if self.settings.weights == Weights::Random {
            let problem = "the adapter was trained on random weights, so it belongs to no model";
            return Err(Error::setup(problem, "train without model.weights = \"random\""));
        }
        let Some(folder) = &self.adapter else { return Ok(None) };
        Ok(Some(Adapter::open(folder, &Architecture::read(self.base.path())?)?))
    }

    /// What training quantised the base to, if it did.
    pub fn packing(&self) -> Option<Packing> {
        let word = self.provenance.quantize.as_ref()?;
        [Packing::Nf4, Packing::Fp8].into_iter().find(|it| it.to_string() == *word)
    }

    /// The same, for `--quantized-base`.
    pub fn base_packing(&self) -> Result<Packing> {
        let problem = "--quantized-base is for an adapter that was trained with model.quantize";
        self.packing().ok_or_else(|| Error::setup(problem, "leave it out"))
    }

    /// Fetches the base model's weights if they are on the hub, and opens them. Unless the user has
    /// named the base, they must be those that the adapter was trained on.
    pub fn base_weights(&self, observer: &mut dyn FnMut(Event)) -> Result<Checkpoint> {
        self.base.fetch_weights(|at| observer(Event::download(at)))?;
        let files = Checkpoint::open(self.base.path())?;
        if self.has_chosen_base || !self.is_other_base(&files, observer)? {
            return Ok(files);
        }
        Err(Error::setup(
            format!(
                "the weights of {} are not those that the adapter was trained on",
                self.settings.path
            ),
            "name the right model with --base; to use these weights all the same, name them with --base",
        ))
    }

    /// Whether there is an adapter that is known to have been trained on other weights than `files`.
    pub fn is_other_base(
        &self,
        files: &Checkpoint,
        observer: &mut dyn FnMut(Event),
    ) -> Result<bool> {
        if self.adapter.is_none() {
            return Ok(false);
        }
        fingerprint::has_other_weights(&self.provenance.fingerprint, files, observer)
    }
}

fn check_usable(folder: &Path) -> Result<()> {
    if folder.join(RECORD).is_file() {
        return find::open_checkpoint(folder).map(drop);
    }
    if find::is_run(folder) || find::has_weights(folder) {
        return Ok(());
    }
    let shown = folder.display();
    let problem = format!("{shown} is not a run, and has no {ADAPTER_CONFIG} or {MODEL_CONFIG}");
    Err(Error::setup(problem, ARGUMENT))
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

/// The model that an adapter's config names. As in PEFT, a path is from the working folder.
fn base_of(adapter: &Path) -> Result<rpipe_recipes::ModelSection> {
    let path = adapter.join(ADAPTER_CONFIG);
    let shown = path.display();
    let unreadable = |cause: &dyn std::error::Error| {
        Error::setup(format!("cannot read {shown}: {cause}"), "mend the file, or copy it again")
    };
    let text = fs::read_to_string(&path)
        .map_err(|cause| unreadable(&cause).caused_by(cause.raw_os_error()))?;
    let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| unreadable(&cause))?;
    let name = config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
    let name =
        name.ok_or_else(|| Error::setup(format!("{shown} names no base model"), NAME_THE_BASE))?;
    let at_home =
        name.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    let base =
        locate(at_home.as_deref().unwrap_or(Path::new(name)), NAME_THE_BASE).map_err(|error| {
            Error::setup(format!("the base model in {shown} is missing: {error}"), NAME_THE_BASE)
                .with_source_of(error)
        })?;
    Ok(defaults(base, config["revision"].as_str()))
}

fn defaults(path: ModelPath, revision: Option<&str>) -> rpipe_recipes::ModelSection {
    rpipe_recipes::ModelSection {
        written_path: path.to_string(),
        path,
        revision: revision.unwrap_or("main").into(),
        chat_template: ChatTemplate::Model,
        template_args: Default::default(),
        written_args: Vec::new(),
        template_date: None,
        eos_token: None,
        add_tokens: Vec::new(),
        quantize: rpipe_recipes::Quantize::None,
        weights: Weights::Checkpoint,
    }
}
