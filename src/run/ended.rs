//! What a run does with its result once that is saved. The result is whole without any of it.

use std::path::Path;

use super::folder::RunFolder;
use super::{as_saved, samples};
use crate::error::Error;
use crate::event::{Event, StopHandle, Tell};
use crate::job::Job;
use crate::recipe::Recipe;
use crate::report::card::{self, Gap};
use crate::report::html::html;
use crate::results::{Evaluation, Trace};
use crate::rewards::Rewards;
use crate::saved::history::{Evaluated, History};
use crate::saved::provenance::Provenance;

/// A run whose trainer is gone.
pub(super) struct EndedRun<'a> {
    pub job: &'a Job,
    pub folder: &'a mut RunFolder,
    pub history: History,
    pub provenance: Provenance,
    pub trace: Option<Trace>,
    /// How the result differs from the model that the run has evaluated.
    pub gap: Option<Gap>,
    pub tell: Tell<'a>,
}

impl EndedRun<'_> {
    /// Puts the `result`'s own figures and answers in its card and in the report.
    pub fn look_at_result(
        mut self,
        result: &Path,
        wanted: &Recipe,
        rewards: &mut Rewards,
        stop: &StopHandle,
    ) {
        let Self { job, tell, .. } = self;
        if job.held_out().len() == 0 {
            return;
        }
        if self.gap.is_some() {
            match as_saved::evaluate(job, wanted, result, rewards, stop, tell) {
                Ok(evaluation) => evaluation.into_iter().for_each(|it| self.record(result, &it)),
                Err(error) => self.warn(
                    "has no held-out loss of its own",
                    &error,
                    "evaluate it with rpipe eval",
                ),
            }
        }
        match samples::answers(job, wanted, result, self.history.seconds, stop, tell) {
            Ok(samples) => self.history.samples = samples,
            Err(error) => {
                self.warn("the report shows none of its answers", &error, "try rpipe generate")
            }
        }
        self.folder.write_report(&html(job, &self.history, self.trace.as_ref()), tell);
    }

    fn record(&mut self, result: &Path, evaluation: &Evaluation) {
        let Self { job, folder, history, provenance, tell, .. } = self;
        tell(Event::ResultEvaluated { evaluation });
        history.as_saved =
            Some(Evaluated::new(provenance.best_step.unwrap_or(history.steps()), evaluation));
        provenance.as_saved = history.as_saved;
        let card = as_saved::card(job, folder.path(), history, provenance, self.gap);
        provenance.card = Some(card::checksum(&card.contents));
        folder.rewrite(result, &provenance.file(), *tell);
        folder.rewrite(result, &card, *tell);
        folder.write_report(&html(job, history, self.trace.as_ref()), *tell);
    }

    fn warn(&self, lack: &str, error: &Error, help: &str) {
        let problem = &format!("the result is saved, but {lack}: {error}");
        (self.tell)(Event::Warning { problem, help: error.help().unwrap_or(help) });
    }
}
