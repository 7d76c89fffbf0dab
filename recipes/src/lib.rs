//! Internal to rpipe: the recipe format, and data files to token batches.
//!
//! # Tour
//!
//! 1. [`Recipe::load`] reads a TOML file and its `--set` overrides into checked types.
//! 2. [`hub`] turns the recipe's model into a local folder: first the small files, then the weights.
//! 3. [`Loader::load`] reads the rows, renders chats with the model's template, tokenises them and
//!    marks the loss tokens. Large data goes to a mapped file in the [`TokenCache`].
//! 4. [`Dataset::batch`] and [`TrainSection::learning_rate_at`] give each step its examples and its rate.
//!
//! For `rpipe simulate`, [`CostFile`] reads the times of a model's layers. For `rpipe plan`,
//! [`MachineProfile`] describes a machine that is not at hand, and [`Outline`] gives a run's row
//! lengths even with no tokenizer.
//!
//! # Invariants
//!
//! - No setting is ignored: a key is either honoured or refused.
//! - Text and token ids are the ones transformers gives for the same model and row.
//! - A row that is dropped, cut or partly lost in the template is counted and reported.
//! - Steps count from 1. A step's examples and rate depend on the recipe, the data and its number
//!   alone, never on threads, earlier calls or a dependency's version.
//! - Every [`Error`] is the user's to fix. Nothing here prints, and bad input never panics.

mod byte_size;
mod chat;
mod cost_file;
mod data;
mod digests;
mod error;
pub mod hub;
mod hub_names;
mod json;
mod learning_rate;
mod machine;
mod media;
mod model_config;
mod printable;
mod prompt;
mod recipe;
mod saved;
mod serving;
mod text;
mod tokenizer;
mod toml_file;

pub use byte_size::ByteSize;
pub use cost_file::{CostFile, StageLists};
pub use data::{
    Counts, Dataset, Detail, Example, Limits, Loader, Loading, Outline, Preview, Question,
    RuleScorer, TokenCache,
};
pub use digests::DigestCache;
pub use error::{Error, Result, Warning};
pub use machine::{Datasheet, GpuProfile, MachineProfile};
pub use printable::printable;
pub use prompt::{Detokenizer, Prompter, merged_files};
pub use recipe::*;
pub use saved::{SavedFile, added_token_ids, has_template, named_eos, set_dtype, token_spellings};
pub use serving::Serving;
pub use tokenizer::gguf::{GgufVocabulary, Splitting, TokenKind};
