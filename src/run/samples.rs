//! The report's few answers to held-out prompts, from the model that a run began with and from its result.

use std::path::Path;
use std::time::{Duration, Instant};

use rpipe_engine::{Adapter, Architecture, Checkpoint, Sampler, Sampling, Stopping};
use rpipe_recipes::{Devices, Precision, Prompter, Weights};

use crate::error::Result;
use crate::event::{Event, StopHandle, Tell};
use crate::generation::loaded::{DecodingModel, ModelFiles, TextSize};
use crate::generation::options::{self, GenerateOptions};
use crate::job::Job;
use crate::recipe::Recipe;
use crate::results::answers::{Answer, OpenAnswer};
use crate::saved::history::SampleAnswers;

const MOST_TOKENS: usize = 128;
/// The tokens of a document that are continued.
const OPENING_TOKENS: usize = 48;
/// Each of the two models may take this share of the training's time, or else these seconds. A model
/// that is streamed would otherwise take longer to answer than it took to train.
const TIME_SHARE: f64 = 0.02;
const LEAST_SECONDS: f64 = 20.0;

/// There are none where the model has no tokenizer, or no real weights.
pub(super) fn answers(
    job: &Job,
    wanted: &Recipe,
    result: &Path,
    training_seconds: f64,
    stop: &StopHandle,
    tell: Tell,
) -> Result<Vec<SampleAnswers>> {
    let recipe = &job.recipe().0;
    let base = job.folder.path();
    let prompts = prompts(job);
    let has_text =
        recipe.model.weights == Weights::Checkpoint && base.join("tokenizer.json").is_file();
    if !has_text || prompts.is_empty() || stop.is_asked() {
        return Ok(Vec::new());
    }
    tell(Event::Sampling {});
    let prompter = &job.prompter()?;
    let options = GenerateOptions {
        device: if let Devices::List(names) = &recipe.hardware.devices {
            Some(names[0].to_string())
        } else {
            None
        },
        precision: Some(
            if recipe.train.precision == Precision::F32 { "f32" } else { "bf16" }.into(),
        ),
        vram: wanted.0.hardware.vram.map(|cap| cap.to_string()),
        ram: wanted.0.hardware.ram.map(|cap| cap.to_string()),
        ..GenerateOptions::default()
    };
    let time = Duration::from_secs_f64(LEAST_SECONDS.max(TIME_SHARE * training_seconds));
    let answer = |folder: &Path, adapter: Option<&Path>| {
        let architecture = Architecture::read(folder)?;
        let adapter = adapter.map(|it| Adapter::open(it, &architecture)).transpose()?;
        let last_token = job.estimate.plan.model.architecture().vocabulary as u32 - 1;
        let files = ModelFiles {
            folder: folder.into(),
            adapter,
            packing: None,
            more_tokens: vec![last_token],
        };
        let mut model = DecodingModel::new(files, options::hardware(&options, &mut |_| {})?)?;
        greedy(&mut model, folder, prompter, &prompts, |began| {
            began.elapsed() < time && !stop.is_asked()
        })
    };
    let before = answer(base, recipe.lora.from.as_deref())?;
    let after = if job.recipe().trains_adapter() {
        answer(base, Some(result))
    } else {
        answer(result, None)
    }?;
    let sample = |(before, after): (Answer, Answer)| SampleAnswers {
        prompt: prompter.spell(&before.prompt_ids),
        before,
        after,
    };
    Ok(before.into_iter().zip(after).map(sample).collect())
}

/// What comes before the last answer of some held-out examples, spread over them all.
fn prompts(job: &Job) -> Vec<Vec<u32>> {
    let all = job.dataset.held_out().len();
    let count = job.recipe().0.output.samples.min(all);
    let prompt = |sample: usize| {
        let mut example =
            job.dataset.held_out_example(sample * all / count).sequences().swap_remove(0);
        let length = example.input_ids.len();
        example.input_ids.truncate(match example.last_answer() {
            answer if answer.is_empty() => length,
            answer if answer.start <= 1 => OPENING_TOKENS.min(length / 2),
            answer => answer.start,
        });
        example.input_ids
    };
    let context = job.estimate.plan.model.architecture().context;
    (0..count).map(prompt).filter(|ids| (1..context).contains(&ids.len())).collect()
}

fn greedy(
    model: &mut DecodingModel,
    folder: &Path,
    prompter: &Prompter,
    prompts: &[Vec<u32>],
    may_go_on: impl Fn(Instant) -> bool,
) -> Result<Vec<Answer>> {
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let size =
        TextSize { texts: prompts.len(), length: model.context().min(longest + MOST_TOKENS) };
    let running = model.make_room(size, 0, |_| Ok(Checkpoint::open(folder)?), &mut |_| {})?;
    let stopping = Stopping { ends: prompter.ends().into(), most_tokens: MOST_TOKENS };
    for (index, ids) in prompts.iter().enumerate() {
        running.decoder.push(
            index,
            ids.clone(),
            Sampler::new(Sampling::GREEDY, stopping.clone(), index, ids),
        )?;
    }
    let mut open = Vec::from_iter(prompts.iter().map(|ids| OpenAnswer::new(prompter, ids.clone())));
    // The first step loads the weights.
    let mut began = None;
    while !running.decoder.is_idle() && began.is_none_or(&may_go_on) {
        for token in running.step()? {
            open[token.key].add(prompter, token)?;
        }
        began.get_or_insert_with(Instant::now);
    }
    Ok(open.into_iter().map(|it| it.answer).collect())
}
