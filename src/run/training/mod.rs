//! The steps of a run on one set of workers, and what is done between them. `saving` has the
//! checkpoints and the end.

mod saving;

use std::time::Instant;

use rpipe_engine::{BEYOND_F16, Resume};

use super::ended::EndedRun;
use super::folder::RunFolder;
use super::metrics::Metrics;
use super::outcome::Outcome;
use super::restart::WorkerLoss;
use crate::error::Result;
use crate::event::{Event, StopHandle, Tell};
use crate::job::Job;
use crate::objectives::objective::{BegunStep, Compared, TrainingObjective};
use crate::objectives::reference::ReferenceScores;
use crate::report::html::html;
use crate::results::{StepReport, Trace};
use crate::saved::find::open_checkpoint;
use crate::train::trainer::Trainer;

/// A run that has had no signal from its rewards says so after this many steps, and again at its end.
const SILENT_STEPS: u64 = 5;

/// How the steps have ended.
pub(super) enum LoopEnd {
    Done(Outcome),
    /// The result is to be this earlier step, whose checkpoint a new trainer must load.
    ReturnTo(u64),
}

/// What takes a run's steps.
pub(super) struct Learner<'a> {
    pub trainer: Trainer,
    pub objective: Box<dyn TrainingObjective + 'a>,
    pub reference: ReferenceScores,
}

pub(super) struct TrainingLoop<'a, 'o> {
    job: &'a Job,
    trainer: Trainer,
    objective: Box<dyn TrainingObjective + 'o>,
    reference: ReferenceScores,
    folder: &'a mut RunFolder,
    metrics: Metrics,
    tell: Tell<'a>,
    /// The last committed step, until it is logged.
    unlogged: Option<(u64, BegunStep)>,
    logged_at: Instant,
    /// The step of the newest checkpoint, or 0.
    saved: u64,
    /// When the work began that no checkpoint holds.
    unsaved_since: Instant,
    /// When a save was last tried.
    tried_at: Instant,
    /// That of the trainer which took the last step.
    trace: Option<Trace>,
}

impl<'a, 'o> TrainingLoop<'a, 'o> {
    pub fn new(
        job: &'a Job,
        Learner { trainer, objective, reference }: Learner<'o>,
        folder: &'a mut RunFolder,
        metrics: Metrics,
        tell: Tell<'a>,
    ) -> Self {
        let now = Instant::now();
        Self {
            job,
            saved: trainer.engine.steps(),
            trainer,
            objective,
            reference,
            folder,
            metrics,
            tell,
            unlogged: None,
            logged_at: now,
            unsaved_since: now,
            tried_at: now,
            trace: None,
        }
    }

    /// Frees the trainer's memory.
    pub fn end(mut self) -> EndedRun<'a> {
        EndedRun {
            gap: self.gap(),
            trace: self.trace.take(),
            provenance: self.trainer.provenance.clone(),
            history: self.metrics.history,
            job: self.job,
            folder: self.folder,
            tell: self.tell,
        }
    }

    /// Frees the trainer, and saves as the result what `load` makes of the checkpoint of `step`.
    pub fn return_to(
        self,
        step: u64,
        stop: &StopHandle,
        load: impl FnOnce(&Resume) -> Result<Trainer>,
    ) -> Result<(Self, Outcome)> {
        let reward_functions = self.trainer.provenance.reward_functions.clone();
        drop(self.trainer);
        let mut trainer = load(&open_checkpoint(&self.folder.checkpoints.place(step))?)?;
        trainer.provenance.best_step = Some(step);
        trainer.provenance.reward_functions = reward_functions;
        let mut best = Self { trainer, saved: step, ..self };
        let result = best.write_result(stop)?;
        Ok((best, Outcome::Finished { result }))
    }

    /// If a reward fails, the steps so far are saved first.
    pub fn run(&mut self, stop: &StopHandle) -> Result<LoopEnd> {
        match self.take_steps(stop) {
            Err(error) if error.is_reward_failure() && self.trainer.steps_done() > 0 => {
                self.log()?;
                let done = self.trainer.steps_done();
                self.leave(done, stop)?;
                let way_back = format!("pass --resume to go on from the checkpoint of step {done}");
                Err(error.and_then_try(&way_back))
            }
            outcome => outcome,
        }
    }

    /// A step's passes are queued before the step before is read, so the workers never run dry, even
    /// while a checkpoint is written. Until it is committed, it can be left at no cost.
    fn take_steps(&mut self, stop: &StopHandle) -> Result<LoopEnd> {
        loop {
            let done = self.trainer.engine.steps();
            if self.evaluation_is_due(done) && !self.evaluate(done, stop)? {
                return self.leave(done, stop).map(LoopEnd::Done);
            }
            let patience = self.job.recipe().0.train.early_stopping;
            if done == self.job.steps() || self.metrics.history.has_stalled(patience) {
                self.log()?;
                return self.finish(stop);
            }
            if self.objective.waits_for_updates() {
                self.log()?;
            }
            let model = Compared { trainer: &mut self.trainer, reference: &self.reference };
            let next = self.objective.begin(model, done + 1, stop)?;
            self.log()?;
            let Some(next) = next.filter(|_| !stop.is_asked()) else {
                return self.leave(done, stop).map(LoopEnd::Done);
            };
            if done != self.saved && self.save_is_due(done) {
                self.try_to_save();
                self.write_report();
            }
            self.trainer.step()?;
            self.unlogged = Some((done + 1, next));
        }
    }

    /// After a failure: if GPUs were lost, saves what the host holds. That takes no GPU.
    pub fn salvage(&mut self) -> Option<WorkerLoss> {
        let report = self.trainer.engine.salvage();
        if report.lost.is_empty() {
            return None;
        }
        let done = self.trainer.engine.steps();
        self.unlogged.take_if(|(step, _)| *step > done);
        // Otherwise the run goes back to its last checkpoint.
        if report.is_whole && self.log().is_ok() {
            self.try_to_save();
        }
        let answering =
            (0..self.job.devices.len()).filter(|at| !report.lost.contains(at)).collect();
        Some(WorkerLoss { answering, saved_step: self.saved })
    }

    fn log(&mut self) -> Result<()> {
        let Some((step, handle)) = &self.unlogged else { return Ok(()) };
        let step = *step;
        let report = &handle.report()?;
        let seconds =
            std::mem::replace(&mut self.logged_at, Instant::now()).elapsed().as_secs_f64();
        self.metrics.add_step(step, report, seconds, self.job.matrix_rate(), self.tell);
        self.unlogged = None;
        if report.skipped {
            warn_of_skip(step, report, self.tell);
        }
        (self.tell)(Event::Stepped { step, report, seconds });
        if [SILENT_STEPS, self.job.steps()].contains(&step) && self.metrics.history.has_no_signal()
        {
            (self.tell)(Event::Warning {
                problem: "the answers to each prompt have all had the same reward, so the run has learnt nothing",
                help: "look at some with rpipe generate; give a reward that a few of them earn, or raise \
                       grpo.max_tokens, grpo.generations or grpo.temperature",
            });
        }
        self.trainer.poll_events(self.tell);
        Ok(())
    }

    fn evaluation_is_due(&self, done: u64) -> bool {
        let Some(every) = self.job.estimate.eval_every() else { return false };
        let is_logged = self.metrics.history.evaluations.last().is_some_and(|it| it.step == done);
        (done.is_multiple_of(every) || done == self.job.steps()) && !is_logged
    }

    /// Says whether it got to the end before it was asked to stop.
    fn evaluate(&mut self, step: u64, stop: &StopHandle) -> Result<bool> {
        self.log()?;
        let go_on = &mut |progress: Event| stop.tell_and_check(self.tell, progress);
        let model = Compared { trainer: &mut self.trainer, reference: &self.reference };
        let Some(evaluation) = &self.objective.evaluate(model, go_on)? else { return Ok(false) };
        self.metrics.add_evaluation(step, evaluation, self.tell);
        (self.tell)(Event::Evaluated { step, evaluation });
        let history = &self.metrics.history;
        let stops_early = self.job.recipe().0.train.early_stopping.is_some();
        let best = if stops_early { history.best_trained(|_| true) } else { history.best() };
        let is_best = best.is_some_and(|best| best.step == step);
        // The last step is saved in any case.
        if is_best && self.keeps_checkpoints() && step < self.job.steps() {
            self.try_to_save();
        }
        self.write_report();
        self.logged_at = Instant::now();
        Ok(true)
    }

    fn write_report(&mut self) {
        // A folder that cannot be made again fails the write too, which is told.
        let _ = self.follow_folder();
        let page = html(self.job, &self.metrics.history, self.trainer.trace().ok().as_ref());
        self.folder.write_report(&page, self.tell);
    }
}

fn warn_of_skip(step: u64, report: &StepReport, tell: Tell) {
    let (problem, help) = match report.loss_scale {
        Some(scale) if report.loss.is_finite() => (
            format!("step {step} overflowed f16 at a loss scale of {scale}, so it was skipped"),
            "later steps take a lower scale; if this happens often, use bf16",
        ),
        Some(_) => {
            (format!("the loss of step {step} is not finite, so it was skipped"), BEYOND_F16)
        }
        None => (
            format!("the gradient of step {step} is not finite, so it was skipped"),
            "if this happens often, lower train.learning_rate",
        ),
    };
    tell(Event::Warning { problem: &problem, help });
}
