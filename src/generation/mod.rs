//! Answering prompts with a saved model. `options` settles the device and the sampling, `loaded` puts the
//! model's files on an executor, `generator` takes prompts to it, and `stream` gives one answer in pieces.

pub mod generator;
pub mod loaded;
pub mod options;
pub mod stream;
