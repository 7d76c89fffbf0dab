//! A model's answer to one prompt, a piece at a time.

use std::fmt;
use std::path::Path;

use super::generator::Generator;
use super::options::GenerateOptions;
use crate::error::Result;
use crate::event::Event;
use crate::results::answers::OpenAnswer;

/// Loads `model`, and starts its answer to `prompt`. `model` is a run's folder, one of its
/// checkpoints, an adapter's or a model's folder, or a hub name.
///
/// ```no_run
/// # fn main() -> Result<(), rpipe::Error> {
/// let options = rpipe::GenerateOptions::default();
/// for piece in rpipe::generate("runs/example", "My parcel is late.", &options, |_| {})? {
///     print!("{}", piece?);
/// }
/// # Ok(())
/// # }
/// ```
pub fn generate(
    model: impl AsRef<Path>,
    prompt: &str,
    options: &GenerateOptions,
    mut observer: impl FnMut(Event),
) -> Result<Generation> {
    let mut generator = Generator::new(model, options, &mut observer)?;
    let open = generator.start(&generator.prompt(prompt)?, 0, &mut observer)?;
    Ok(Generation { generator, open })
}

/// An answer that is being written: an iterator over its pieces of text, which ends after an error.
///
/// No piece splits a character. The text is the model's own, so it may hold control characters.
pub struct Generation {
    generator: Generator,
    open: OpenAnswer,
}

impl Generation {
    /// The prompt's tokens, with the template's.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.open.answer.prompt_ids
    }

    /// The answer's tokens so far. An end token is among them, though not in the text.
    pub fn answer_ids(&self) -> &[u32] {
        &self.open.answer.answer_ids
    }

    /// Whether the model has ended its answer, rather than run out of tokens or not yet finished.
    pub fn is_complete(&self) -> bool {
        self.open.answer.complete
    }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.generator
            .next_piece(&mut self.open)
            .inspect_err(|_| self.open.is_over = true)
            .transpose()
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generation").field("answer_ids", &self.answer_ids()).finish_non_exhaustive()
    }
}
