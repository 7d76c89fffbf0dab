//! Answers from a trainer's live weights.

use std::convert::Infallible;
use std::ops::ControlFlow::{self, Break, Continue};

use rpipe_engine::{Decoder, Sampler, Sampling, Stopping};

use super::trainer::Trainer;
use crate::error::{Error, Result};
use crate::results::answers::{Answer, OpenAnswer};

/// How [`Trainer::generate`] draws. Start from the default, and set what should differ.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SampleOptions {
    /// The most tokens in an answer: 512 by default. No text outgrows what the job was planned for.
    pub max_tokens: usize,
    /// 0, the default, takes the likeliest token.
    pub temperature: f64,
    /// With a prompt's place in the list, it decides the draws.
    pub seed: u64,
}

impl Default for SampleOptions {
    fn default() -> Self {
        Self { max_tokens: 512, temperature: 0.0, seed: 0 }
    }
}

impl Trainer {
    /// Answers some prompts' tokens, with every committed update. Equal prompts that follow each other are
    /// read once. The job must have `train.objective = "grpo"`, which leaves room for the KV cache.
    pub fn generate(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        options: SampleOptions,
    ) -> Result<Vec<Answer>> {
        let Continue(answers) =
            self.generate_while::<Infallible>(prompts, options, |_| Continue(()))?;
        Ok(answers)
    }

    /// `go_on` is told how many have ended, before each token. It may break them all off.
    pub(crate) fn generate_while<B>(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        SampleOptions { max_tokens, temperature, seed }: SampleOptions,
        mut go_on: impl FnMut(usize) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B, Vec<Answer>>> {
        let Some(prompter) = &self.prompter else {
            let help = "set train.objective = \"grpo\", which leaves room for the KV cache";
            return Err(Error::setup("the job was not planned to generate text", help));
        };
        if max_tokens == 0 || !(0.0..f64::INFINITY).contains(&temperature) {
            let problem = format!("max_tokens is {max_tokens}, and the temperature {temperature}");
            return Err(Error::setup(
                problem,
                "give at least one token, and a temperature from 0 up",
            ));
        }
        let sampling = Sampling { temperature, seed, ..Sampling::GREEDY };
        let stopping = Stopping { ends: prompter.ends().into(), most_tokens: max_tokens };
        let longest = prompts.iter().map(|prompt| prompt.as_ref().len()).max().unwrap_or(0);
        let mut decoder = Decoder::new(&self.engine, longest.saturating_add(max_tokens))?;
        let mut open = Vec::new();
        for (index, prompt) in prompts.iter().map(AsRef::as_ref).enumerate() {
            decoder.push(
                index,
                prompt.into(),
                Sampler::new(sampling, stopping.clone(), index, prompt),
            )?;
            open.push(OpenAnswer::new(prompter, prompt.into()));
        }
        let mut ended = 0;
        while !decoder.is_idle() {
            if let Break(why) = go_on(ended) {
                return Ok(Break(why));
            }
            for token in decoder.step(&mut self.engine)? {
                open[token.key].add(prompter, token)?;
                ended += usize::from(token.is_last);
            }
        }
        Ok(Continue(open.into_iter().map(|it| it.answer).collect()))
    }
}
