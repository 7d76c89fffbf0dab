//! A run's checkpoints, and its end. The weights come first, and no other file's failure costs them.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use rpipe_recipes::SaveEvery;

use super::{LoopEnd, TrainingLoop};
use crate::error::{Error, Result};
use crate::event::{Event, StopHandle};
use crate::job::estimate::human_time;
use crate::report::card::Gap;
use crate::resolve::environment;
use crate::run::as_saved;
use crate::run::finished;
use crate::run::folder::Fate;
use crate::run::outcome::{MEND_THE_DISK, Outcome, RESUME};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

impl TrainingLoop<'_, '_> {
    pub(super) fn keeps_checkpoints(&self) -> bool {
        self.job.recipe().0.output.save_every != SaveEvery::Never
    }

    pub(super) fn save_is_due(&self, done: u64) -> bool {
        match self.job.recipe().0.output.save_every {
            SaveEvery::Steps(steps) => done.is_multiple_of(steps),
            SaveEvery::Seconds(seconds) => self.tried_at.elapsed().as_secs() >= seconds,
            SaveEvery::Never => false,
        }
    }

    /// A full disk is no reason to throw away the steps that are in memory.
    pub(super) fn try_to_save(&mut self) {
        let Err(error) = self.save() else { return self.prune() };
        let kept = match self.saved {
            0 => "the run has no checkpoint yet".into(),
            step => format!("the checkpoint of step {step} stands"),
        };
        let help = &format!("{MEND_THE_DISK}; the next save is tried as usual");
        (self.tell)(Event::Warning { problem: &format!("{error}; {kept}"), help });
    }

    pub(super) fn follow_folder(&mut self) -> Result<()> {
        if self.folder.follow(self.job, &mut self.metrics, self.tell)? == Fate::Remade {
            self.saved = 0;
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        let step = self.trainer.engine.steps();
        let began = Instant::now();
        let written = self.write_checkpoint(step);
        self.tried_at = Instant::now();
        if written? {
            self.saved = step;
            self.unsaved_since = self.tried_at;
            let checkpoint = &self.folder.checkpoints.place(step);
            (self.tell)(Event::Saved { step, checkpoint, seconds: began.elapsed().as_secs_f64() });
        }
        Ok(())
    }

    /// Says whether there was anything new to write.
    fn write_checkpoint(&mut self, step: u64) -> Result<bool> {
        self.follow_folder()?;
        if step == self.saved {
            return Ok(false);
        }
        // The steps that a checkpoint holds are never logged again.
        self.metrics.sync(self.tell);
        let checkpoints = &self.folder.checkpoints;
        if checkpoints.steps().contains(&step) {
            // An earlier try failed after its rename. If it cannot go, the save below says so.
            let _ = checkpoints.delete(step);
        }
        self.trainer.checkpoint(checkpoints.place(step)).map(|()| true)
    }

    fn prune(&self) {
        let keep = self.job.recipe().0.output.keep_checkpoints;
        self.folder.checkpoints.prune(keep, &self.metrics.history, self.tell);
    }

    pub(super) fn leave(&mut self, done: u64, stop: &StopHandle) -> Result<Outcome> {
        self.insist(stop, Self::save)?;
        self.prune();
        self.write_records();
        Ok(Outcome::Stopped { step: done })
    }

    /// The last checkpoint comes before the result, so that every finished run can be extended.
    pub(super) fn finish(&mut self, stop: &StopHandle) -> Result<LoopEnd> {
        (self.tell)(Event::Ended { trace: self.trace.insert(self.trainer.trace()?) });
        if let Some(step) = self.earlier_best() {
            self.try_to_save();
            self.write_records();
            (self.tell)(Event::BestChosen { step, last_step: self.trainer.steps_done() });
            self.warn_if_worse(step);
            return Ok(LoopEnd::ReturnTo(step));
        }
        let result = self.save_result(stop);
        self.write_records();
        self.trainer.poll_events(self.tell);
        let result = result?;
        self.warn_if_worse(self.trainer.steps_done());
        Ok(LoopEnd::Done(Outcome::Finished { result }))
    }

    fn warn_if_worse(&self, step: u64) {
        finished::warn_if_worse(&self.metrics.history, step, &self.folder.checkpoints, self.tell);
    }

    /// Under early stopping, the best step that has a checkpoint, unless the last is better.
    fn earlier_best(&self) -> Option<u64> {
        self.job.recipe().0.train.early_stopping?;
        let last = self.trainer.steps_done();
        let kept = self.folder.checkpoints.steps();
        let best =
            self.metrics.history.best_trained(|step| step == last || kept.contains(&step))?;
        (best.step < last).then_some(best.step)
    }

    fn save_result(&mut self, stop: &StopHandle) -> Result<PathBuf> {
        if let Some(fault) = finished::fault(self.job.recipe(), &self.metrics.history) {
            // The fault may be one batch's, so the weights are kept. No older checkpoint goes.
            self.insist(stop, Self::save)?;
            let checkpoint = self.folder.checkpoints.place(self.saved);
            let shown = checkpoint.display();
            return Err(
                fault.error(&format!("no result is saved, and its last weights are in {shown}"))
            );
        }
        if self.keeps_checkpoints() {
            match self.save() {
                // The result is smaller, and matters more.
                Err(error) if error.is_write_failure() => {
                    let problem = &format!("{error}; it is tried again after the result");
                    (self.tell)(Event::Warning { problem, help: MEND_THE_DISK });
                }
                saved => saved?,
            }
        }
        let result = self.write_result(stop)?;
        if self.keeps_checkpoints() {
            self.try_to_save();
        }
        Ok(result)
    }

    pub(super) fn write_result(&mut self, stop: &StopHandle) -> Result<PathBuf> {
        self.metrics.sync(self.tell);
        let card = as_saved::card(
            self.job,
            self.folder.path(),
            &self.metrics.history,
            &self.trainer.provenance,
            self.gap(),
        );
        self.insist(stop, |training| {
            training.follow_folder()?;
            training.folder.save_result(&mut training.trainer, &card, training.tell)
        })
    }

    /// How the result differs from the model that the run has evaluated.
    pub(super) fn gap(&self) -> Option<Gap> {
        as_saved::gap(self.job, self.trainer.engine.saved_type())
    }

    fn write_records(&mut self) {
        self.write_report();
        self.metrics.sync(self.tell);
        if let Ok(trace) = self.trainer.trace() {
            self.folder.write_trace(&trace, self.tell);
        }
    }

    /// Tries a save for as long as it would take to train the unsaved steps again, and at least for
    /// `RPIPE_PATIENCE`. A run that is asked to stop waits only for the latter.
    fn insist<T>(
        &mut self,
        stop: &StopHandle,
        mut save: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let began = Instant::now();
        let least = environment::patience()?;
        let most = least.max(self.unsaved_since.elapsed());
        let mut pause = FIRST_PAUSE;
        loop {
            let outcome = save(self);
            let limit = if stop.is_asked() { least } else { most };
            let error = match outcome {
                Err(error) if error.is_write_failure() => error,
                other => return other,
            };
            if pause == FIRST_PAUSE {
                let problem =
                    &format!("{error}; trying again for {}", human_time(limit.as_secs_f64()));
                (self.tell)(Event::Warning { problem, help: MEND_THE_DISK });
            } else if began.elapsed() >= limit {
                return Err(self.with_way_back(error));
            }
            std::thread::sleep(pause.min(limit.saturating_sub(began.elapsed())));
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn with_way_back(&self, error: Error) -> Error {
        let error = error.and_then_try(MEND_THE_DISK);
        if self.saved == 0 { error } else { error.and_then_try(RESUME) }
    }
}
