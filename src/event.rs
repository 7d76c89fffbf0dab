//! What the library has to tell. It prints nothing itself.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Serialize, Serializer};
use serde_json::json;

use crate::job::Job;
use crate::results::{Evaluation, StepReport, Trace};
use rpipe_engine::Notice;
use rpipe_recipes::hub::Progress;

/// Something to show the user. It is serialised as `rpipe finetune --json` prints it.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event<'a> {
    /// A file is on its way from the hub.
    #[non_exhaustive]
    Download {
        /// Its name in the model.
        file: &'a str,
        /// Bytes so far.
        done: u64,
        /// Bytes in all, if the server says.
        total: Option<u64>,
    },
    /// A model's files are being read for their digest. That is done once, until they change.
    #[non_exhaustive]
    Digesting {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// The data is being tokenised.
    #[non_exhaustive]
    Tokenising {
        /// Rows so far.
        rows: usize,
    },
    /// Something may not be what the user meant, but the job goes on.
    #[non_exhaustive]
    Warning {
        /// What happened.
        problem: &'a str,
        /// What to do if that was not meant.
        help: &'a str,
    },
    /// A [`crate::Run`] has its plan, and will now load the weights. It plans again if a GPU fails.
    #[non_exhaustive]
    Planned {
        /// What will run.
        #[serde(flatten, serialize_with = "job_fields")]
        job: &'a Job,
    },
    /// Its steps begin. From now on it heeds its [`crate::StopHandle`] after each.
    #[non_exhaustive]
    Started {
        /// What runs.
        #[serde(flatten, serialize_with = "job_fields")]
        job: &'a Job,
        /// How many steps are done already.
        done: u64,
        /// The checkpoint that holds them.
        checkpoint: Option<&'a Path>,
    },
    /// A step has ended, and is in the run's metrics.
    #[non_exhaustive]
    Stepped {
        /// From 1.
        step: u64,
        /// What it came to.
        #[serde(flatten)]
        report: &'a StepReport,
        /// Wall time since the step before.
        seconds: f64,
    },
    /// The held-out rows are being evaluated.
    #[non_exhaustive]
    Evaluating {
        /// Rows so far.
        done: usize,
        /// Rows in all.
        total: usize,
    },
    /// DPO or KTO is scoring its rows on the model that the run starts from.
    #[non_exhaustive]
    ScoringReference {
        /// Batches so far.
        done: usize,
        /// Batches in all.
        total: usize,
    },
    /// A run is answering a few held-out prompts for its report.
    #[non_exhaustive]
    Sampling {},
    /// An evaluation has ended, and is in the run's metrics.
    #[non_exhaustive]
    Evaluated {
        /// How many steps the weights had taken.
        step: u64,
        /// What it came to.
        #[serde(flatten)]
        evaluation: &'a Evaluation,
    },
    /// A checkpoint is on the disk.
    #[non_exhaustive]
    Saved {
        /// How many steps it holds.
        step: u64,
        /// Its folder.
        checkpoint: &'a Path,
        /// How long that took.
        seconds: f64,
    },
    /// The last step has ended, and the result is about to be saved.
    #[non_exhaustive]
    Ended {
        /// Where the time of the first steps went.
        #[serde(rename = "summary", serialize_with = "as_text")]
        trace: &'a Trace,
    },
    /// Under `train.early_stopping`, the result will be an earlier step than the last.
    #[non_exhaustive]
    BestChosen {
        /// That with the lowest held-out loss.
        step: u64,
        /// The last that was taken.
        last_step: u64,
    },
    /// The saved result has been evaluated, as it is not quite the model that the run evaluated: it
    /// was rounded, or it is used on a base that training had quantised.
    #[non_exhaustive]
    ResultEvaluated {
        /// What it came to.
        #[serde(flatten)]
        evaluation: &'a Evaluation,
    },
    /// [`crate::merge`] or [`crate::export`] is writing. From now on it heeds its [`crate::StopHandle`].
    #[non_exhaustive]
    Merging {
        /// Bytes so far.
        done: u64,
        /// Bytes in all, at most.
        total: u64,
    },
}

fn job_fields<S: Serializer>(job: &Job, serializer: S) -> Result<S::Ok, S::Error> {
    let recipe = job.recipe().to_toml().parse::<toml::Table>().unwrap_or_default();
    json!({ "steps": job.steps(), "summary": job.to_string(), "recipe": recipe })
        .serialize(serializer)
}

fn as_text<S: Serializer>(trace: &Trace, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(trace)
}

impl<'a> Event<'a> {
    pub(crate) fn warning(Notice { problem, help }: &'a Notice) -> Self {
        Self::Warning { problem, help }
    }

    pub(crate) fn loading(at: rpipe_recipes::Loading<'a>) -> Self {
        match at {
            rpipe_recipes::Loading::Rows(rows) => Self::Tokenising { rows },
            rpipe_recipes::Loading::Hub(progress) => Self::download(progress),
        }
    }

    pub(crate) fn download(progress: Progress<'a>) -> Self {
        match progress {
            Progress::Download { file, done, total } => Self::Download { file, done, total },
            Progress::Waiting { problem, help } => Self::Warning { problem, help },
        }
    }
}

/// Asks a [`Run`](crate::Run) or a [`merge`](crate::merge) to stop, from any thread.
#[derive(Clone, Debug, Default)]
pub struct StopHandle(Arc<AtomicBool>);

impl StopHandle {
    /// Lets a run finish its step, save a checkpoint and return.
    pub fn stop(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Tells of an evaluation's progress, and breaks it off once a stop is asked for.
    pub(crate) fn tell_and_check(&self, tell: Tell, progress: Event) -> ControlFlow<()> {
        tell(progress);
        if self.is_asked() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// The observer, which the watchdog's thread calls too.
pub(crate) type Tell<'a> = &'a (dyn Fn(Event) + Sync);
