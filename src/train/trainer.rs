//! The training loop's two calls, and what goes in and comes out of them.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rpipe_engine::{
    AdamW, Base, Checkpoint, DType, Resume, Start, TrainerSettings, Weights, is_untrained,
};
use rpipe_recipes::hub::ModelFolder;
use rpipe_recipes::{Prompter, SavedFile, set_dtype};

use crate::error::Result;
use crate::event::Event;
use crate::example::Example;
use crate::job::Job;
use crate::recipe::Recipe;
use crate::resolve::bench_hooks;
use crate::resolve::environment;
use crate::resolve::inherit;
use crate::resolve::workers;
use crate::results::{RewardFigures, StepReport, Trace};
use crate::saved::draft::{self, Draft};
use crate::saved::find;
use crate::saved::fingerprint;
use crate::saved::names::RECIPE;
use crate::saved::provenance::Provenance;

/// A job's weights, workers and optimizer. Dropping it stops its threads and frees its memory and
/// its scratch file.
pub struct Trainer {
    pub(crate) engine: rpipe_engine::Trainer,
    /// How many rows an evaluation takes at a time.
    pub(crate) batch_size: usize,
    base: Base,
    /// What is saved beside the weights.
    companions: Vec<SavedFile>,
    /// What a checkpoint holds besides.
    pub(crate) checkpoint_files: Vec<SavedFile>,
    /// Only if the job generates text.
    pub(super) prompter: Option<Prompter>,
    pub(crate) provenance: Provenance,
}

impl Trainer {
    /// Fetches and loads the weights, and allocates all the memory and scratch space that the run
    /// will use.
    pub fn new(job: &Job, mut observer: impl FnMut(Event)) -> Result<Self> {
        let weights = fetch_weights(&job.recipe().0, &job.folder, &mut observer)?;
        Self::for_training(job, &weights, None, &mut observer)
    }

    /// [`Job::prepare`] and [`Trainer::new`], with the trained weights and the optimizer's state that
    /// [`Trainer::checkpoint`] or a [`Run`](crate::Run) left in `folder`. Go on with step
    /// [`Trainer::steps_done`] + 1.
    ///
    /// The job keeps what the recipe left open as it was settled then, such as a hub model's commit and
    /// the size of a micro-batch. A checkpoint of other weights, other data or other training settings
    /// is refused.
    pub fn resume(
        recipe: &Recipe,
        folder: impl AsRef<Path>,
        mut observer: impl FnMut(Event),
    ) -> Result<(Job, Self)> {
        let resume = find::open_checkpoint(folder.as_ref())?;
        let mut recipe = recipe.0.clone();
        let earlier = recipe.take_over(&resume.folder().join(RECIPE))?;
        let job = Job::prepare_after(&recipe, Some(&earlier), &mut observer)?;
        let weights = fetch_weights(&job.recipe().0, &job.folder, &mut observer)?;
        let trainer = Self::for_training(&job, &weights, Some(&resume), &mut observer)?;
        Ok((job, trainer))
    }

    /// Refuses a `resume` of another job.
    pub(crate) fn for_training(
        job: &Job,
        weights: &Weights,
        resume: Option<&Resume>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        match resume {
            Some(resume) => {
                job.inputs(weights).check(resume.fingerprint(), resume.folder(), observer)?
            }
            None => inherit::check_base(&job.recipe().0, weights, observer)?,
        }
        let fingerprint = job.inputs(weights).fingerprint(observer)?;
        let trainer = Self::load(job, weights, resume, observer)?;
        warn_of_untrained_end(job, weights, observer);
        Ok(Self { provenance: Provenance::new(&job.recipe().0, fingerprint), ..trainer })
    }

    /// With no provenance, so only for evaluating.
    pub(crate) fn load(
        job: &Job,
        weights: &Weights,
        resume: Option<&Resume>,
        observer: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let train = &job.recipe().0.train;
        let settings = settings(train)?;
        let mut companions = job.dataset.tokenizer_files().to_vec();
        if !job.recipe().trains_adapter() {
            let grown = job.estimate.plan.model.architecture().grown_vocabulary();
            companions.extend(job.folder.config_files(grown)?);
        }
        if let Weights::Checkpoint(files) = weights
            && job.estimate.plan.cache().is_some()
        {
            // The quantised copy is known by it.
            fingerprint::digest(files, observer)?;
        }
        let plan = Arc::clone(&job.estimate.plan);
        let prompter = plan.shape.rollouts.map(|_| job.prompter()).transpose()?;
        let devices = workers::open(&job.devices)?;
        let start = Start { weights, adapter: job.start.as_ref(), resume };
        let engine = rpipe_engine::Trainer::new(plan, devices, start, settings)?;
        let mut trainer = Self {
            engine,
            batch_size: train.batch_size,
            base: job.base.clone(),
            companions,
            checkpoint_files: vec![SavedFile {
                name: RECIPE.into(),
                contents: job.recipe().to_toml().into_bytes(),
            }],
            prompter,
            provenance: Provenance::default(),
        };
        trainer.poll_events(observer);
        Ok(trainer)
    }

    /// Gives `observer` what has happened since the last call, such as a change to a slower way of
    /// reading the disk, or a worker that has become slow. It does not wait.
    pub fn poll_events(&mut self, mut observer: impl FnMut(Event)) {
        self.engine.notices().iter().for_each(|notice| observer(Event::warning(notice)));
    }

    /// Starts the forward and backward passes over a whole step's examples.
    ///
    /// The loss is the mean over their loss tokens. Buffers are sized for the job's longest example, and
    /// a longer one may be refused. The call waits only while three earlier steps are unfinished.
    pub fn forward_backward(
        &mut self,
        examples: &[Example],
        learning_rate: f64,
    ) -> Result<StepHandle> {
        let examples: Vec<_> = examples.iter().map(Example::for_engine).collect();
        Ok(StepHandle(self.engine.forward_backward(&examples, learning_rate)?))
    }

    /// Commits the update of the step that [`Trainer::forward_backward`] began, and returns at once.
    pub fn step(&mut self) -> Result<()> {
        Ok(self.engine.step()?)
    }

    /// How many steps are committed, a checkpoint's included.
    pub fn steps_done(&self) -> u64 {
        self.engine.steps()
    }

    /// Waits for every committed update, and saves a PEFT adapter or a Hugging Face model, with the
    /// tokenizer's files.
    ///
    /// The folder appears whole or not at all. One that exists and is not empty is refused.
    pub fn save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        draft::check_unused(folder.as_ref())?;
        self.draft(folder.as_ref(), &[])?.commit()
    }

    /// All of [`Trainer::save`] but the last rename, with `more` files.
    pub(crate) fn draft(&mut self, folder: &Path, more: &[SavedFile]) -> Result<Draft> {
        let files = self.files(self.engine.saved_type(), more);
        Draft::beside(folder, &files, |aside| self.engine.save(aside, &self.base))
    }

    /// As [`Trainer::save`], with all else that [`Trainer::resume`] needs.
    pub fn checkpoint(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let files = self.files(DType::F32, &self.checkpoint_files);
        let fingerprint = self.provenance.fingerprint.clone();
        let fill = |aside: &_| self.engine.checkpoint(aside, &self.base, fingerprint);
        Draft::write(folder, &files, fill)?.commit()
    }

    /// All that goes beside weights of `dtype`.
    fn files(&self, dtype: DType, more: &[SavedFile]) -> Vec<SavedFile> {
        let mut files = [&self.companions, more, &[self.provenance.file()]].concat();
        set_dtype(&mut files, torch_name(dtype));
        files
    }

    /// Waits for those of the run's first few steps that are committed, and says how they went.
    pub fn trace(&mut self) -> Result<Trace> {
        Ok(Trace(self.engine.trace()?))
    }
}

/// What `config.json` calls a type.
pub(crate) fn torch_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bf16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    }
}

/// `folder` is that of the recipe's model.
pub(crate) fn fetch_weights(
    recipe: &rpipe_recipes::Recipe,
    folder: &ModelFolder,
    observer: &mut dyn FnMut(Event),
) -> Result<Weights> {
    let rpipe_recipes::Recipe { model, train, .. } = recipe;
    if model.weights == rpipe_recipes::Weights::Random {
        return Ok(Weights::Random(train.seed));
    }
    folder.fetch_weights(|at| observer(Event::download(at)))?;
    Ok(Weights::Checkpoint(Checkpoint::open(folder.path())?))
}

/// With a frozen head, nothing can tell a token that was never trained from the others like it.
fn warn_of_untrained_end(job: &Job, weights: &Weights, observer: &mut dyn FnMut(Event)) {
    let (model, Weights::Checkpoint(files)) = (&job.estimate.plan.model, weights) else {
        return;
    };
    let mut ends =
        job.dataset.end_of_turn().into_iter().filter(|(id, _)| !model.trains_head_row(*id));
    if let Some((_, end)) = ends.find(|(id, _)| is_untrained(model.architecture(), files, *id)) {
        observer(Event::Warning {
            problem: &format!(
                "the model seems never to have been trained on {end}, which ends each turn, so an \
                 adapter alone will not learn to stop"
            ),
            help: "set lora.train_modules = [\"embed_tokens\", \"lm_head\"], or start from the \
                   model's instruct version",
        });
    }
}

pub(crate) fn settings(train: &rpipe_recipes::TrainSection) -> Result<TrainerSettings> {
    let rpipe_recipes::TrainSection { betas, epsilon, weight_decay, max_grad_norm, seed, .. } =
        *train;
    let adam = AdamW { betas, epsilon, weight_decay };
    let prefetch = bench_hooks::prefetch()?;
    Ok(TrainerSettings { adam, max_grad_norm, seed, prefetch, patience: environment::patience()? })
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Trainer").field("model", &self.base.name_or_path).finish_non_exhaustive()
    }
}

/// A step that may still be running.
pub struct StepHandle(pub(crate) rpipe_engine::StepHandle);

impl fmt::Debug for StepHandle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("StepHandle").finish_non_exhaustive()
    }
}

impl StepHandle {
    /// Waits for the step's loss, which is known before its backward pass ends.
    pub fn loss(&self) -> Result<f64> {
        Ok(self.0.loss()?)
    }

    /// Waits for the whole step, which [`Trainer::step`] must have committed.
    pub fn report(&self) -> Result<StepReport> {
        let rpipe_engine::StepReport {
            loss,
            grad_norm,
            learning_rate,
            tokens,
            target_tokens,
            loss_scale,
            flops,
        } = self.0.report()?;
        let skipped = !grad_norm.is_finite();
        Ok(StepReport {
            loss,
            grad_norm,
            learning_rate,
            tokens,
            target_tokens,
            skipped,
            loss_scale,
            flops,
            rewards: RewardFigures::default(),
        })
    }
}
