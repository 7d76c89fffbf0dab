//! A recipe run to its end: `folder` guards the user's files by its `manifest`, `checkpoints` keeps
//! those, `metrics` logs each step once, and `training` takes the steps. `resume` takes up an earlier
//! run, `finished` judges one, and `ended` has `as_saved` evaluate its result and `samples` show it. After a lost GPU, `restart` hands
//! the run to a new process.

pub mod as_saved;
pub mod ended;
pub mod finished;
pub mod folder;
pub mod metrics;
pub mod outcome;
pub mod restart;
pub mod resume;
pub mod samples;
pub mod training;

use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;

use rpipe_engine::{Resume, Watchdog, Weights};
use rpipe_recipes::{Devices, Objective};

use self::folder::RunFolder;
use self::outcome::{EarlierRun, Outcome};
use self::resume::FoundRun;
use self::training::{Learner, LoopEnd, TrainingLoop};
use crate::error::{Error, ErrorKind, Restart, Result};
use crate::event::{Event, StopHandle, Tell};
use crate::job::Job;
use crate::objectives::choice;
use crate::objectives::objective::TrainingObjective;
use crate::objectives::reference::{ReferenceScores, RowBatch};
use crate::recipe::Recipe;
use crate::rewards::{Completion, RewardError, Rewards};
use crate::saved::names::RECIPE;
use crate::train::trainer::{self, Trainer};

/// A recipe's whole run in its `output.dir`, as `rpipe finetune` does it.
///
/// ```no_run
/// # fn main() -> Result<(), rpipe::Error> {
/// let recipe = rpipe::Recipe::load("recipe.toml", &[])?;
/// let run = rpipe::Run::new(&recipe, rpipe::EarlierRun::Resume);
/// let outcome = run.train(|event| eprintln!("{event:?}"))?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Run {
    recipe: Recipe,
    earlier: EarlierRun,
    stop: StopHandle,
    /// What the process before this one left, if that lost a GPU.
    restart: Option<Restart>,
    rewards: Rewards,
}

impl Run {
    /// Nothing is read or written yet.
    pub fn new(recipe: &Recipe, earlier: EarlierRun) -> Self {
        Self {
            recipe: recipe.clone(),
            earlier,
            stop: StopHandle::default(),
            restart: None,
            rewards: Rewards::default(),
        }
    }

    /// The run that lost a GPU in another process. It resumes on those of its GPUs that still work.
    pub fn restarted(restart: Restart) -> Result<Self> {
        let run = Self::new(&restart.recipe()?, EarlierRun::Resume);
        Ok(Self { restart: Some(restart), ..run })
    }

    /// Adds a term to GRPO's reward, beside the recipe's. `function` is given a step's answers, prompt by
    /// prompt, and returns a finite score for each. If it fails, the run saves a checkpoint and ends.
    #[must_use]
    pub fn with_reward(
        mut self,
        weight: f64,
        function: impl FnMut(&[Completion]) -> std::result::Result<Vec<f64>, RewardError>
        + Send
        + 'static,
    ) -> Self {
        self.rewards.add_function(weight, Box::new(function));
        self
    }

    /// A way to stop it.
    pub fn stop_handle(&self) -> StopHandle {
        self.stop.clone()
    }

    /// Prepares the job and trains.
    ///
    /// If a GPU is lost, the run saves what it can and fails, with an [`Error::restart`](crate::Error::restart).
    ///
    /// `observer` is called from one thread at a time, which is not always the caller's.
    pub fn train(mut self, observer: impl FnMut(Event) + Send) -> Result<Outcome> {
        self.recipe.needs_rows()?;
        if let Some(path) = self.recipe.0.unwritable_path() {
            let problem = format!("{path:?} is not UTF-8, so the run's {RECIPE} could not name it");
            return Err(Error::setup(problem, "rename it, or name it through a symbolic link"));
        }
        self.check_rewards()?;
        let observer = Mutex::new(observer);
        let tell: Tell = &|event| observer.lock().unwrap_or_else(PoisonError::into_inner)(event);
        let mut folder = RunFolder::claim(&self.recipe, self.earlier)?;
        let Some(restart) = &self.restart else { return self.train_in(&mut folder, tell) };
        self.recipe.0.hardware.devices = Devices::List(restart.survivors(tell)?);
        self.train_in(&mut folder, tell).map_err(|error| match error.kind() {
            ErrorKind::Setup => error.after("the run could not go on after losing a GPU"),
            ErrorKind::Failure => error,
        })
    }

    fn check_rewards(&self) -> Result<()> {
        let recipe = &self.recipe.0;
        match (recipe.train.objective == Objective::Grpo, self.rewards.is_empty()) {
            (true, true) if recipe.rewards.is_empty() => Err(Error::setup(
                "GRPO has no reward to train for",
                "add [[rewards]] with a kind (\"number\", \"exact_match\" or \"regex\") or a command",
            )),
            (false, false) => Err(Error::setup(
                "the run has a reward function, and no use for it",
                "set train.objective = \"grpo\"",
            )),
            _ => Ok(()),
        }
    }

    fn train_in(&mut self, folder: &mut RunFolder, tell: Tell) -> Result<Outcome> {
        let observer = &mut |event: Event| tell(event);
        let (recipe, found) = match self.earlier {
            EarlierRun::Resume => resume::find(&self.recipe.0, folder, observer)?,
            _ => (self.recipe.0.clone(), FoundRun::Unfinished(Box::default())),
        };
        let resumption = match found {
            FoundRun::Unfinished(resumption) => resumption,
            FoundRun::Finished(result) => {
                return finished::look_again(&Recipe(recipe), folder, result, observer);
            }
        };
        let job = &Job::prepare_after(&recipe, resumption.earlier.as_ref(), observer)?;
        resumption.check_length(job, observer)?;
        let reward_functions = self.rewards.function_weights();
        resumption.check_rewards(&reward_functions)?;
        folder.check(job.recipe(), self.earlier)?;
        let workers = restart::lasting_names(&job.devices)?;
        tell(Event::Planned { job });
        folder.check_room(job)?;
        let resume = resumption.checkpoint.as_ref();
        let weights = trainer::fetch_weights(&job.recipe().0, &job.folder, observer)?;
        if job.estimate.carried_bytes() > 0 {
            folder.check_room(job)?;
        }
        if recipe.train.objective == Objective::Grpo {
            self.rewards.start(&recipe.rewards)?;
        }
        let objective = choice::of(job, &mut self.rewards);
        let (mut trainer, reference) = load(job, objective.as_ref(), &weights, resume, observer)?;
        drop(weights);
        trainer.provenance.reward_functions = reward_functions;

        // Only now is the job sure to start, and anything written.
        let done = trainer.steps_done();
        let metrics = folder.start(job, self.earlier, done, tell)?;
        if metrics.history.steps() < done {
            let lacking = metrics.history.steps() + 1;
            tell(Event::Warning {
                problem: &format!(
                    "metrics.jsonl lacks steps {lacking} to {done}, and so will the report"
                ),
                help: "the result does not suffer; when you move a run, move all of its folder",
            });
        }
        resumption.warn_if_stalled(job, &metrics.history, observer);
        tell(Event::Started { job, done, checkpoint: resume.map(Resume::folder) });
        let watchdog = trainer.engine.watchdog();
        let mut training = TrainingLoop::new(
            job,
            Learner { trainer, objective, reference },
            folder,
            metrics,
            tell,
        );
        let end = watched(&watchdog, tell, &self.stop, || {
            training.run(&self.stop).map_err(|cause| match training.salvage() {
                Some(loss) => Restart::new(&self.recipe, job, workers, &loss)
                    .offer(cause, self.restart.as_ref()),
                None => cause,
            })
        })?;
        let (training, outcome) = match end {
            LoopEnd::Done(outcome) => (training, outcome),
            LoopEnd::ReturnTo(step) => {
                drop(watchdog);
                training.return_to(step, &self.stop, |checkpoint| {
                    let weights = trainer::fetch_weights(&job.recipe().0, &job.folder, observer)?;
                    Trainer::for_training(job, &weights, Some(checkpoint), &mut |_| {})
                })?
            }
        };
        let ended = training.end();
        if let Outcome::Finished { result } = &outcome {
            ended.look_at_result(result, &self.recipe, &mut self.rewards, &self.stop);
        }
        Ok(outcome)
    }
}

/// The trainer, and every score of the starting model that the rest of the run compares with.
fn load(
    job: &Job,
    objective: &dyn TrainingObjective,
    weights: &Weights,
    resume: Option<&Resume>,
    observer: &mut dyn FnMut(Event),
) -> Result<(Trainer, ReferenceScores)> {
    let mut reference = resume.map(|it| ReferenceScores::read(it.folder())).unwrap_or_default();
    let sequences = |batch| objective.compared(batch);
    let lacking = reference.lacking(RowBatch::all(job, resume.map_or(0, Resume::step)), sequences);
    if let Some(resume) = resume.filter(|_| !lacking.is_empty()) {
        // The run has been extended, or has other held-out rows.
        job.inputs(weights).check(resume.fingerprint(), resume.folder(), observer)?;
        reference.fill(
            &mut Trainer::load(job, weights, None, observer)?,
            &lacking,
            sequences,
            observer,
        )?;
    }
    let mut trainer = Trainer::for_training(job, weights, resume, observer)?;
    if resume.is_none() {
        reference.fill(&mut trainer, &lacking, sequences, observer)?;
    }
    trainer.checkpoint_files.extend(reference.file());
    Ok((trainer, reference))
}

/// Does `work` while another thread polls the watchdog.
fn watched<T>(watchdog: &Watchdog, tell: Tell, stop: &StopHandle, work: impl FnOnce() -> T) -> T {
    /// Ends the run if the thread panics. The scope then passes that panic on.
    struct Guard<'a>(&'a StopHandle);
    impl Drop for Guard<'_> {
        fn drop(&mut self) {
            if thread::panicking() {
                self.0.stop();
            }
        }
    }
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        let watch = move || {
            let _guard = Guard(stop);
            while ended.recv_timeout(watchdog.interval()) == Err(mpsc::RecvTimeoutError::Timeout) {
                watchdog.poll().iter().for_each(|notice| tell(Event::warning(notice)));
            }
        };
        if let Err(cause) =
            thread::Builder::new().name("rpipe-watch".into()).spawn_scoped(scope, watch)
        {
            let problem =
                &format!("the watchdog cannot start, so no stall will be reported: {cause}");
            tell(Event::Warning { problem, help: "raise the limit on threads" });
        }
        work()
    })
}
