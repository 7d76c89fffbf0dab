//! A saved model that answers prompts: many at once, or one after another.

use std::fmt;
use std::path::Path;

use rpipe_engine::{Sampler, Sampling, Stopping};
use rpipe_recipes::{ChatTemplate, Columns, Prompter};
use serde::Serialize;

use super::loaded::{DecodingModel, ModelFiles, RunningModel, TextSize};
use super::options::{self, GenerateOptions};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::results::answers::{Answer, OpenAnswer};
use crate::saved::reference::ModelReference;

/// The texts that are queued at a time. A few times what a step takes keeps it full.
const QUEUED: usize = 256;
/// The room that a first turn leaves for the conversation, so that the model is seldom loaded again.
const CONVERSATION_TOKENS: usize = 4096;

/// A model that answers prompts. Its weights are loaded with the first.
///
/// ```no_run
/// # fn main() -> Result<(), rpipe::Error> {
/// let options = rpipe::GenerateOptions::default();
/// let mut generator = rpipe::Generator::new("runs/example", &options, |_| {})?;
/// let prompts = generator.read_prompts("questions.jsonl")?;
/// for answer in generator.answer_all(&prompts, |_| {})? {
///     println!("{}", answer?.text);
/// }
/// # Ok(())
/// # }
/// ```
pub struct Generator {
    pub(super) model: DecodingModel,
    pub(super) prompter: Prompter,
    reference: ModelReference,
    sampling: Sampling,
    system: Option<String>,
    columns: Columns,
    max_tokens: usize,
    /// How many prompts it has been given. Each has draws of its own.
    asked: usize,
}

/// The tokens that a model is to answer, with its template's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt(Vec<u32>);

impl Prompt {
    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.0
    }
}

impl Generator {
    /// `model` is a run's folder, one of its checkpoints, an adapter's or a model's folder, or a hub name.
    pub fn new(
        model: impl AsRef<Path>,
        options: &GenerateOptions,
        mut observer: impl FnMut(Event),
    ) -> Result<Self> {
        if options.max_tokens == 0 {
            return Err(Error::setup(
                "max_tokens cannot be 0",
                "give --max-tokens a number from 1 up",
            ));
        }
        let hardware = options::hardware(options, &mut observer)?;
        let mut reference =
            ModelReference::find(model.as_ref(), options.base.as_deref(), &[], &mut observer)?;
        if options.raw {
            reference.settings.chat_template = ChatTemplate::None;
        }
        let prompter =
            Prompter::open(&reference.settings, &reference.tokenizer, reference.base.path())?;
        let sampling = options::sampling(options, &prompter)?;
        let chat = reference.provenance.chat.as_ref().filter(|_| !options.raw);
        let system = options.system.as_ref().or(chat.and_then(|it| it.system.as_ref()));
        let files = ModelFiles {
            folder: reference.base.path().into(),
            adapter: reference.open_adapter()?,
            packing: options.quantized_base.then(|| reference.base_packing()).transpose()?,
            more_tokens: Vec::new(),
        };
        Ok(Self {
            model: DecodingModel::new(files, hardware)?,
            system: system.filter(|text| !text.is_empty()).cloned(),
            columns: reference
                .recipe
                .as_ref()
                .map(|it| it.data.columns.clone())
                .unwrap_or_default(),
            max_tokens: options.max_tokens,
            asked: 0,
            prompter,
            sampling,
            reference,
        })
    }

    /// Whether the model has a chat template, which several turns and tools need.
    pub fn has_template(&self) -> bool {
        self.prompter.has_template()
    }

    /// One turn of a user's.
    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        let ids = self.prompter.encode(self.system.as_deref(), text)?;
        if ids.is_empty() {
            return Err(Error::setup("the prompt has no tokens", "give some text with --prompt"));
        }
        self.checked(ids)
    }

    /// A row in any shape of training data, such as `{"messages": […], "tools": […]}`. A last turn of the
    /// assistant's is left out.
    pub fn prompt_of_row(&self, row: &impl Serialize) -> Result<Prompt> {
        let Ok(serde_json::Value::Object(row)) = serde_json::to_value(row) else {
            return Err(Error::setup(
                "the row is not a map of fields",
                "give it a prompt, or messages",
            ));
        };
        self.checked(self.prompter.encode_row(self.system.as_deref(), &row, &Columns::default())?)
    }

    /// Each such row of a data file. A run's `data.columns` apply where a row has those fields.
    pub fn read_prompts(&self, file: impl AsRef<Path>) -> Result<Vec<Prompt>> {
        let context = self.model.context();
        let check = |ids: &[u32]| check_length(ids, context);
        let all = self.prompter.encode_file(
            self.system.as_deref(),
            file.as_ref(),
            &self.columns,
            check,
        )?;
        Ok(all.into_iter().map(Prompt).collect())
    }

    fn checked(&self, ids: Vec<u32>) -> Result<Prompt> {
        check_length(&ids, self.model.context())?;
        Ok(Prompt(ids))
    }

    /// Answers them all, as many at a time as memory allows. No answer depends on that number.
    pub fn answer_all<'a>(
        &'a mut self,
        prompts: &'a [Prompt],
        mut observer: impl FnMut(Event),
    ) -> Result<Answers<'a>> {
        let first_index = self.asked;
        if !prompts.is_empty() {
            self.make_room(prompts, 0, &mut observer)?;
        }
        Ok(Answers { generator: self, prompts, first_index, given: 0, open: Default::default() })
    }

    /// Answers one, and gives `on_text` each piece as it comes, until that returns `false`. The start of the
    /// prompt is not read again if the last prompt had it too.
    pub fn answer(
        &mut self,
        prompt: &Prompt,
        mut observer: impl FnMut(Event),
        mut on_text: impl FnMut(&str) -> bool,
    ) -> Result<Answer> {
        let mut open = self.start(prompt, CONVERSATION_TOKENS, &mut observer)?;
        while let Some(piece) = self.next_piece(&mut open)? {
            if !on_text(&piece) {
                break;
            }
        }
        Ok(open.answer)
    }

    pub(super) fn start(
        &mut self,
        prompt: &Prompt,
        room: usize,
        observer: &mut dyn FnMut(Event),
    ) -> Result<OpenAnswer> {
        let index = self.asked;
        self.make_room(std::slice::from_ref(prompt), room, observer)?;
        self.push(0, index, prompt)
    }

    /// The next text of the only answer, unless that is over.
    pub(super) fn next_piece(&mut self, open: &mut OpenAnswer) -> Result<Option<String>> {
        while !open.is_over {
            let Some(token) = self.model.running()?.step()?.pop() else { continue };
            let piece = open.add(&self.prompter, token)?;
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// For texts of `room` tokens, if that fits.
    fn make_room(
        &mut self,
        prompts: &[Prompt],
        room: usize,
        observer: &mut dyn FnMut(Event),
    ) -> Result<()> {
        let longest = prompts.iter().map(|it| it.0.len()).max().unwrap_or(0);
        let context = self.model.context();
        let left = context - longest;
        if left < self.max_tokens {
            let problem =
                &format!("{}, so the answer will have at most {left}", sizes(longest, context));
            observer(Event::Warning { problem, help: "shorten the prompt, or lower --max-tokens" });
        }
        self.asked += prompts.len();
        let size = TextSize {
            texts: prompts.len().min(QUEUED),
            length: longest + left.min(self.max_tokens),
        };
        let open = |observer: &mut dyn FnMut(Event)| self.reference.base_weights(observer);
        self.model.make_room(size, room, open, observer).map(drop)
    }

    fn push(&mut self, key: usize, index: usize, Prompt(ids): &Prompt) -> Result<OpenAnswer> {
        let most_tokens = self.max_tokens.min(self.model.context() - ids.len());
        let stopping = Stopping { ends: self.prompter.ends().into(), most_tokens };
        let sampler = Sampler::new(self.sampling, stopping, index, ids);
        let RunningModel { decoder, .. } = self.model.running()?;
        decoder.push(key, ids.clone(), sampler)?;
        Ok(OpenAnswer::new(&self.prompter, ids.clone()))
    }
}

fn sizes(prompt: usize, context: usize) -> String {
    format!("the prompt has {prompt} tokens, and the model's context is {context}")
}

fn check_length(ids: &[u32], context: usize) -> rpipe_recipes::Result<()> {
    if ids.len() < context {
        return Ok(());
    }
    Err(rpipe_recipes::Error::new(sizes(ids.len(), context), "shorten the prompt"))
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generator")
            .field("model", &self.reference.settings.path)
            .finish_non_exhaustive()
    }
}

/// The answers to some prompts, in their order: an iterator that ends after an error.
pub struct Answers<'a> {
    generator: &'a mut Generator,
    prompts: &'a [Prompt],
    first_index: usize,
    given: usize,
    /// Those that follow the ones given, as far as they are queued.
    open: std::collections::VecDeque<OpenAnswer>,
}

impl Answers<'_> {
    fn advance(&mut self) -> Result<Option<Answer>> {
        let Self { generator, prompts, open, .. } = self;
        loop {
            for key in self.given + open.len()..prompts.len().min(self.given + QUEUED) {
                open.push_back(generator.push(key, self.first_index + key, &prompts[key])?);
            }
            if open.front().is_none_or(|first| first.is_over) {
                self.given += usize::from(!open.is_empty());
                return Ok(open.pop_front().map(|it| it.answer));
            }
            for token in generator.model.running()?.step()? {
                open[token.key - self.given].add(&generator.prompter, token)?;
            }
        }
    }
}

impl Iterator for Answers<'_> {
    type Item = Result<Answer>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.advance();
        if next.is_err() {
            self.prompts = &[];
            self.open.clear();
        }
        next.transpose()
    }
}

impl fmt::Debug for Answers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Answers").field("given", &self.given).finish_non_exhaustive()
    }
}
