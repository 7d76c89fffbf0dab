//! Fine-tune large language models on one machine with consumer GPUs.
//!
//! A [`Job`] is a recipe made ready: the model found, the data tokenised, the workers chosen and
//! the work fitted to them. A [`Trainer`] runs it, two calls a step. A [`Run`] is that loop ready
//! made, as `rpipe finetune` has it: with a folder, metrics and checkpoints. A [`Plan`] says
//! beforehand what a job will take.
//!
//! ```no_run
//! # fn main() -> Result<(), rpipe::Error> {
//! let recipe = rpipe::Recipe::load("recipe.toml", &["train.steps=100"])?;
//! let job = rpipe::Job::prepare(&recipe, |event| eprintln!("{event:?}"))?;
//! let mut trainer = rpipe::Trainer::new(&job, |_| {})?;
//! for step in 1..=job.steps() {
//!     let handle = trainer.forward_backward(&job.batch(step), job.learning_rate(step))?;
//!     trainer.step()?;
//!     println!("loss {}", handle.loss()?);
//! }
//! trainer.save("adapter")?;
//! # Ok(())
//! # }
//! ```
//!
//! The two calls queue work, and run ahead of it. To keep the workers busy, read a step's handle
//! only after the next step has been started.

mod commands;
mod error;
mod event;
mod example;
mod generation;
mod job;
#[cfg(feature = "burn")]
pub mod layers;
mod objectives;
mod recipe;
mod report;
mod resolve;
mod results;
mod rewards;
mod run;
mod saved;
mod train;

/// The version of burn that [`layers`] takes.
#[cfg(feature = "burn")]
pub use burn;
pub use commands::data::Data;
pub use commands::doctor::{Diagnosis, DoctorOptions, doctor};
pub use commands::evaluate::{AnswerEvaluation, EvaluateOptions, evaluate, evaluate_answers};
pub use commands::export::{ExportOptions, export};
pub use commands::merge::{MergeOptions, merge};
pub use commands::plan::Plan;
pub use commands::simulate::{SimulateOptions, Simulation, simulate};
pub use error::{Error, ErrorKind, Restart};
pub use event::{Event, StopHandle};
pub use example::Example;
pub use generation::generator::{Answers, Generator, Prompt};
pub use generation::options::GenerateOptions;
pub use generation::stream::{Generation, generate};
pub use job::Job;
pub use recipe::{Recipe, RecipeBuilder};
pub use results::answers::Answer;
pub use results::{Evaluation, RewardFigures, StepReport, Trace};
pub use rewards::{Completion, RewardError};
pub use run::Run;
pub use run::outcome::{EarlierRun, Outcome};
pub use train::generation::SampleOptions;
pub use train::loss::{Loss, LossPart};
pub use train::trainer::{StepHandle, Trainer};

/// The manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
