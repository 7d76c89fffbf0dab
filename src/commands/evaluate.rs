//! Evaluating a run's result, or the model that a recipe starts from.

use std::fmt;
use std::ops::ControlFlow::{self, Continue};
use std::path::{Path, PathBuf};
use std::time::Instant;

use rpipe_engine::Weights;
use rpipe_recipes::{ChatTemplate, Eval, Method, Objective, Recipe, RewardSource};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::event::Event;
use crate::job::Job;
use crate::objectives::choice;
use crate::objectives::objective::Compared;
use crate::objectives::scored::ScoredAnswers;
use crate::objectives::standalone::held_out_reference;
use crate::results::answers::Answer;
use crate::results::{Evaluation, RewardFigures};
use crate::rewards::Rewards;
use crate::saved::find::{self, Saved};
use crate::saved::fingerprint;
use crate::saved::reference::ModelReference;
use crate::train::trainer::{self, Trainer};

/// How [`evaluate`] works. Start from the default, and set what should differ.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EvaluateOptions {
    /// Changes to the recipe, of the form `section.key=value`, such as another `data.eval`.
    pub overrides: Vec<String>,
    /// The folder or the hub name of the base model, in place of the one that a run's adapter names.
    pub base: Option<PathBuf>,
    /// The most tokens of an answer in [`evaluate_answers`]. By default `grpo.max_tokens`, which is 512.
    pub max_tokens: Option<usize>,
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
    let (job, source) = prepare(path.as_ref(), options, None, &mut observer)?;
    let recipe = &job.recipe().0;
    let mut rewards = match recipe.train.objective {
        Objective::Grpo => source.rewards(recipe, false)?,
        _ => Rewards::default(),
    };
    Ok(source.evaluate(&job, &mut rewards, &mut observer)?.0)
}

/// What a model's own answers to the held-out prompts come to.
///
/// Its `Display` is a few lines for people, whose wording may change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AnswerEvaluation {
    /// That of [`evaluate`].
    pub evaluation: Evaluation,
    /// The likeliest answer to each prompt.
    pub answers: Vec<Answer>,
    /// The name and the mean of each of the recipe's rewards.
    pub rewards: Vec<(String, f64)>,
    /// The figures of their weighted sum.
    pub figures: RewardFigures,
    /// How fast the answers were written.
    pub tokens_per_second: f64,
}

/// As [`evaluate`], and also answers each held-out prompt, and scores that by the recipe's `[[rewards]]` or
/// else by exact match. A reward's command is started only if `path` is a recipe file.
pub fn evaluate_answers(
    path: impl AsRef<Path>,
    options: &EvaluateOptions,
    mut observer: impl FnMut(Event),
) -> Result<AnswerEvaluation> {
    if options.max_tokens == Some(0) {
        return Err(Error::setup("max_tokens cannot be 0", "give --max-tokens a number from 1 up"));
    }
    let answer_tokens = |recipe: &Recipe| options.max_tokens.unwrap_or(recipe.grpo.max_tokens);
    let (job, source) = prepare(path.as_ref(), options, Some(&answer_tokens), &mut observer)?;
    let recipe = &job.recipe().0;
    let rewards = &mut source.rewards(recipe, true)?;
    let (evaluation, mut trainer) = match recipe.train.objective {
        Objective::Grpo => (None, source.load(&job, &mut observer)?),
        _ => source
            .evaluate(&job, rewards, &mut observer)
            .map(|(it, trainer)| (Some(it), trainer))?,
    };
    let began = Instant::now();
    let go_on = &mut never_stopping(&mut observer);
    let scored =
        ScoredAnswers::of_held_out(&job, &mut trainer, rewards, answer_tokens(recipe), go_on)?;
    let scored = scored.expect("nothing breaks it off");
    let tokens: usize = scored.answers.iter().map(|it| it.answer_ids.len()).sum();
    Ok(AnswerEvaluation {
        tokens_per_second: tokens as f64 / began.elapsed().as_secs_f64(),
        evaluation: evaluation.unwrap_or_else(|| scored.evaluation(began)),
        figures: scored.figures(),
        answers: scored.answers,
        rewards: scored.scores.means,
    })
}

impl AnswerEvaluation {
    /// What `rpipe eval --generate --json` prints.
    pub fn to_json(&self) -> String {
        json!(self).to_string()
    }
}

/// With the fields of [`AnswerEvaluation::to_json`].
impl Serialize for AnswerEvaluation {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut fields = self.evaluation.fields();
        fields.extend(self.figures.fields("eval_"));
        let rewards = self.rewards.iter().map(|(name, mean)| (name.clone(), json!(mean)));
        fields.insert("eval_rewards".into(), Value::Object(rewards.collect()));
        fields.insert("eval_tokens_per_second".into(), self.tokens_per_second.into());
        fields.insert("answers".into(), json!(self.answers));
        fields.serialize(serializer)
    }
}

impl fmt::Display for AnswerEvaluation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cut = self.answers.iter().filter(|answer| !answer.complete).count();
        writeln!(f, "{}", self.evaluation)?;
        write!(
            f,
            "{} answers at {:.0} tokens/s, {cut} of them cut off",
            self.answers.len(),
            self.tokens_per_second
        )?;
        self.rewards.iter().try_for_each(|(name, mean)| write!(f, "\nmean {name} {mean:.4}"))
    }
}

fn never_stopping(observer: &mut dyn FnMut(Event)) -> impl FnMut(Event) -> ControlFlow<()> {
    |progress| {
        observer(progress);
        Continue(())
    }
}

/// Where the weights to evaluate come from.
struct EvaluatedSource<'a> {
    path: &'a Path,
    options: &'a EvaluateOptions,
    /// There is none for a recipe file.
    trained: Option<ModelReference>,
}

impl EvaluatedSource<'_> {
    /// A saved recipe may be anyone's, so its commands are never started.
    fn rewards(&self, recipe: &Recipe, is_asked: bool) -> Result<Rewards> {
        let has_command =
            recipe.rewards.iter().any(|it| matches!(it.source, RewardSource::Command(_)));
        let saved = self.trained.as_ref().and_then(|it| it.saved.as_ref());
        if has_command && self.trained.is_some() {
            let key = if recipe.train.method == Method::Lora { "lora.from" } else { "model.path" };
            let shown = saved.map_or(self.path, |it| &it.folder).display();
            return Err(Error::setup(
                "a reward is a command, and those of a run that is named by its folder are never started",
                format!(
                    "name a recipe that you trust: rpipe eval RECIPE --generate --set {key}={shown}"
                ),
            ));
        }
        if !is_asked && saved.is_some_and(|it| !it.provenance.reward_functions.is_empty()) {
            return Err(Error::setup(
                "the run was rewarded by functions of the program that started it",
                "read eval_reward in its metrics.jsonl, or pass --generate to score without those",
            ));
        }
        if has_command && !is_asked {
            return Err(Error::setup("a reward is a command", "pass --generate to start it"));
        }
        if recipe.rewards.is_empty() && !is_asked {
            return Err(Error::setup(
                "the recipe has no [[rewards]]",
                "add some, or pass --generate to score by exact match",
            ));
        }
        Rewards::for_evaluation(&recipe.rewards)
    }

    /// The recipe as it was before training.
    fn start(&self, job: &Job) -> Result<Recipe> {
        let Some(trained) = &self.trained else { return Ok(job.recipe().0.clone()) };
        let file = trained.saved.as_ref().and_then(Saved::recipe_file);
        let mut recipe = match (file, &trained.recipe) {
            (_, Some(recipe)) if trained.adapter.is_some() => recipe.clone(),
            (file, _) => {
                find::load_recipe(&file.unwrap_or_default(), None, &self.options.overrides)?
            }
        };
        recipe.lora.inherit = Some(false);
        Ok(recipe)
    }

    fn load(&self, job: &Job, observer: &mut dyn FnMut(Event)) -> Result<Trainer> {
        let trained = self
            .trained
            .as_ref()
            .filter(|it| it.settings.weights == rpipe_recipes::Weights::Checkpoint);
        let weights = match trained {
            Some(trained) => Weights::Checkpoint(trained.base_weights(observer)?),
            None => trainer::fetch_weights(&job.recipe().0, &job.folder, observer)?,
        };
        Trainer::load(job, &weights, None, observer)
    }

    fn evaluate(
        &self,
        job: &Job,
        rewards: &mut Rewards,
        observer: &mut dyn FnMut(Event),
    ) -> Result<(Evaluation, Trainer)> {
        let mut objective = choice::of(job, rewards);
        let reference = &held_out_reference(job, objective.as_ref(), || self.start(job), observer)?;
        let mut trainer = self.load(job, observer)?;
        let evaluation = objective.evaluate(
            Compared { trainer: &mut trainer, reference },
            &mut never_stopping(observer),
        )?;
        trainer.poll_events(observer);
        Ok((evaluation.expect("nothing breaks it off"), trainer))
    }
}

/// With `answer_tokens`, the job can also answer its held-out prompts.
fn prepare<'a>(
    path: &'a Path,
    options: &'a EvaluateOptions,
    answer_tokens: Option<&dyn Fn(&Recipe) -> usize>,
    observer: &mut dyn FnMut(Event),
) -> Result<(Job, EvaluatedSource<'a>)> {
    let (recipe, trained) = recipe_of(path, options, observer)?;
    if recipe.data.eval.is_none() {
        return Err(Error::setup(
            format!("the recipe of {} has no held-out rows", path.display()),
            "name some with --set data.eval=FILE",
        ));
    }
    let job = match answer_tokens {
        Some(tokens) => Job::for_answering(&recipe, tokens(&recipe), observer)?,
        None => Job::for_evaluation(&recipe, None, observer)?,
    };
    let is_share = matches!(job.recipe().0.data.eval, Some(Eval::Share(_)));
    let trained_on = trained.as_ref().and_then(|it| it.saved.as_ref()?.data_fingerprint());
    if is_share && trained_on.is_some_and(|data| data != fingerprint::data(&job.dataset)) {
        observer(Event::Warning {
            problem: "the data or its split is not the run's, so trained rows may be among those held out",
            help: "put back the run's files and settings, or name other rows with --set data.eval=FILE",
        });
    }
    Ok((job, EvaluatedSource { path, options, trained }))
}

/// A recipe that starts from the weights to evaluate, and those weights if a run saved them.
fn recipe_of(
    path: &Path,
    options: &EvaluateOptions,
    observer: &mut dyn FnMut(Event),
) -> Result<(Recipe, Option<ModelReference>)> {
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
    let trained =
        ModelReference::find(path, options.base.as_deref(), &options.overrides, observer)?;
    let ModelReference { adapter, tokenizer, .. } = &trained;
    let Some(mut recipe) = trained.recipe.clone() else {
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
    recipe.lora.from.clone_from(adapter);
    recipe.lora.inherit = None;
    Ok((recipe, Some(trained)))
}
