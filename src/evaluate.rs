//! Evaluating a run's result, or the model that a recipe starts from.

use std::convert::Infallible;
use std::ops::ControlFlow::Continue;
use std::path::{Path, PathBuf};

use rpipe_recipes::{ChatTemplate, Eval, Lora, Method, Recipe, Targets, Warmup};

use crate::error::{Error, Result};
use crate::trained::Trained;
use crate::{Evaluation, Event, Job, Trainer, fingerprint, trainer};

/// How [`evaluate`] works. Start from the default, and set what should differ.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EvaluateOptions {
    /// Changes to the recipe, of the form `section.key=value`, such as another `data.eval`.
    pub overrides: Vec<String>,
    /// The folder or the hub name of the base model, in place of the one that a run's adapter names.
    pub base: Option<PathBuf>,
}

/// Evaluates a model on its recipe's held-out rows, and writes nothing.
///
/// `path` is a run's folder, its result or one of its checkpoints. Or it is a recipe file, which
/// stands for the model that the recipe would start from.
pub fn evaluate(
    path: impl AsRef<Path>,
    options: &EvaluateOptions,
    mut observer: impl FnMut(Event),
) -> Result<Evaluation> {
    let (mut recipe, trained_on) = recipe_of(path.as_ref(), options, &mut observer)?;
    if recipe.data.eval.is_none() {
        return Err(Error::setup(
            format!("the recipe of {} has no held-out rows", path.as_ref().display()),
            "name some with --set data.eval=FILE",
        ));
    }
    let from = recipe.lora.from.take();
    // A new adapter adds zero, and a small one spares the memory that training would need.
    let smallest = from.is_none().then(|| (1, Targets::Modules(vec!["o_proj".into()])));
    let (rank, targets) = smallest.unzip();
    recipe.lora =
        Lora { rank, alpha: None, dropout: 0.0, targets, train_modules: Vec::new(), from };
    (recipe.train.method, recipe.train.warmup) = (Method::Lora, Warmup::Steps(0));

    let job = &Job::prepare_after(recipe, None, &mut observer)?;
    let is_share = matches!(job.recipe().0.data.eval, Some(Eval::Share(_)));
    if is_share && trained_on.is_some_and(|data| data != fingerprint::data(&job.dataset)) {
        observer(Event::Warning {
            problem: "the data or its split is not the run's, so trained rows may be among those held out",
            help: "put back the run's files and settings, or name other rows with --set data.eval=FILE",
        });
    }
    let mut trainer =
        Trainer::load(job, &trainer::fetch_weights(job, &mut observer)?, None, &mut observer)?;
    let Continue(evaluation) =
        Evaluation::of::<Infallible>(job.held_out(), &mut trainer, |progress| {
            observer(progress);
            Continue(())
        })?;
    trainer.poll_events(observer);
    Ok(evaluation)
}

/// A recipe that starts from the weights to evaluate, and the fingerprint of what they learnt from.
fn recipe_of(
    path: &Path,
    options: &EvaluateOptions,
    observer: &mut dyn FnMut(Event),
) -> Result<(Recipe, Option<String>)> {
    if path.is_file() || !path.exists() && path.extension().is_some_and(|it| it == "toml") {
        if options.base.is_some() {
            let help = "leave out --base, and pass --set model.path=MODEL";
            return Err(Error::setup(format!("{} is a recipe, not a run", path.display()), help));
        }
        return Ok((Recipe::load(path, &options.overrides)?, None));
    }
    let sets = |start: &str| options.overrides.iter().any(|it| it.trim_start().starts_with(start));
    if let Some(key) = ["lora.", "model.path", "model.revision"].into_iter().find(|key| sets(key)) {
        return Err(Error::setup(
            format!("--set {key}… cannot change the weights of {}", path.display()),
            "leave it out; for another base pass --base, and for other weights give a recipe file",
        ));
    }
    let trained = Trained::find(path, options.base.as_deref(), &options.overrides, observer)?;
    let (trained_on, Trained { recipe, adapter, tokenizer, .. }) =
        (trained.data_fingerprint(), trained);
    let Some(mut recipe) = recipe else {
        let key = if adapter.is_some() { "lora.from" } else { "model.path" };
        return Err(Error::setup(
            format!(
                "{} is not of a run, so it has no recipe to say what to evaluate on",
                path.display()
            ),
            format!("give a recipe file in its place, with --set {key}={}", path.display()),
        ));
    };
    // The result holds the template that it was trained with, whatever became of the file.
    let saved = tokenizer.join("chat_template.jinja");
    if let ChatTemplate::File(file) = &mut recipe.model.chat_template
        && saved.is_file()
        && !sets("model.chat_template")
    {
        *file = saved;
    }
    recipe.lora.from = adapter;
    Ok((recipe, trained_on))
}
