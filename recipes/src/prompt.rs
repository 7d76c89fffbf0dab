//! Text for a trained model and text from it: a prompt to tokens, tokens to text, and the files
//! that tell other programs to do the same.

use std::path::Path;

use serde_json::{Map, Value};

use crate::chat::{Chat, Message, PromptFormat, STACK_BYTES, Sources};
use crate::data::{QuestionReader, columns_in, read_rows};
use crate::saved::{EOS_ID, GENERATION_CONFIG};
use crate::tokenizer::{MODEL_CONFIG, RESTORE, Tokenizer};
use crate::{Columns, Error, ModelSection, Result, SavedFile, model_config, saved, tokenizer};

/// A model's tokenizer, template and generation config.
pub struct Prompter {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) format: PromptFormat,
    generation: Map<String, Value>,
    ends: Vec<u32>,
}

impl Prompter {
    /// `folder` has the tokenizer, and `model_folder` the model's `config.json`.
    pub fn open(model: &ModelSection, folder: &Path, model_folder: &Path) -> Result<Self> {
        if !folder.join(tokenizer::MAIN).is_file() {
            return Err(Error::new(
                format!("{} has no {}", folder.display(), tokenizer::MAIN),
                "copy the model's tokenizer files there; transformers' save_pretrained writes them",
            ));
        }
        let tokenizer =
            Tokenizer::load_for(folder, model_folder)?.with_tokens(&model.add_tokens)?;
        let sources = Sources::find(model, folder)?;
        let format = on_deep_stack(|| PromptFormat::new(sources.as_ref(), model, &tokenizer))?;
        let generation = generation_config(folder, model_folder, tokenizer.eos)?;
        let mut ends = end_tokens(&generation)?;
        ends.extend(model.eos_token.as_ref().map(|it| tokenizer.id_of_eos(it)).transpose()?);
        Ok(Self { format, tokenizer, generation, ends })
    }

    /// The tokens of one user's turn, and of the prompt for the answer. With no template, the
    /// system prompt and the text are joined as they are in training.
    pub fn encode(&self, system: Option<&str>, prompt: &str) -> Result<Vec<u32>> {
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", prompt)]);
        let chat = Chat {
            messages: turns.map(|(role, text)| Message::new(role, text)).collect(),
            tools: None,
        };
        on_deep_stack(|| self.format.encode(&chat, &self.tokenizer)).map_err(|error| {
            let help = "try it with no system prompt (--system \"\"), or with no template (--raw)";
            Error::new(error.problem.replace("the row", "the prompt"), help)
        })
    }

    /// The same for a row in any shape of training data. `system` is for one with none of its own.
    pub fn encode_row(
        &self,
        system: Option<&str>,
        row: &Map<String, Value>,
        columns: &Columns,
    ) -> Result<Vec<u32>> {
        on_deep_stack(|| Ok(self.reader(system).read(row, columns)?.ids))
    }

    /// The same for each row of a file, as far as `check` accepts their tokens. Of `columns`, those count that
    /// a row has.
    pub fn encode_file(
        &self,
        system: Option<&str>,
        file: &Path,
        columns: &Columns,
        check: impl Fn(&[u32]) -> Result<()> + Sync,
    ) -> Result<Vec<Vec<u32>>> {
        let read = |row: &Map<String, Value>| {
            let ids = self.reader(system).read(row, &columns_in(row, columns))?.ids;
            check(&ids).map(|()| ids)
        };
        on_deep_stack(|| read_rows(file, columns, read))
    }

    fn reader<'a>(&'a self, system: Option<&'a str>) -> QuestionReader<'a> {
        QuestionReader { tokenizer: &self.tokenizer, format: &self.format, system }
    }

    /// Whether it can render a chat of several turns.
    pub fn has_template(&self) -> bool {
        self.format.has_template()
    }

    /// The tokens that end an answer.
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    /// Some tokens as text, control tokens too.
    pub fn spell(&self, ids: &[u32]) -> String {
        self.tokenizer.spell(ids).unwrap_or_default()
    }

    /// A number in the generation config, such as `top_p`.
    pub fn setting(&self, key: &str) -> Option<f64> {
        self.generation.get(key)?.as_f64()
    }

    /// Whether the generation config says not to sample.
    pub(crate) fn is_greedy(&self) -> bool {
        self.generation.get("do_sample").is_some_and(|flag| *flag == false)
    }

    /// For the tokens that follow `prompt`. Plain text goes on from it, with any space between.
    pub fn detokenizer(&self, prompt: &[u32]) -> Detokenizer {
        let ids = if self.has_template() { Vec::new() } else { prompt.to_vec() };
        Detokenizer { given: ids.len(), ids }
    }
}

/// Runs a template on a thread with [`STACK_BYTES`].
pub(crate) fn on_deep_stack<T: Send>(run: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run);
        let thread = thread.map_err(|cause| Error::no_thread(&cause).caused_by(&cause))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Turns tokens into text as they come. A token may hold only some of a character's bytes, and
/// whether it starts with a space may depend on the token before.
pub struct Detokenizer {
    /// The tokens of the last piece of text, and then those that have given none yet.
    ids: Vec<u32>,
    given: usize,
}

impl Detokenizer {
    /// The text that `id` completes, which may be none.
    pub fn push(&mut self, prompter: &Prompter, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.waiting(prompter)?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.given);
        self.given = self.ids.len();
        Ok(text)
    }

    /// The text that has been held back, with U+FFFD for bytes that make no character.
    pub fn waiting(&self, prompter: &Prompter) -> Result<String> {
        let decode = |ids| {
            (prompter.tokenizer.inner.decode(ids, false))
                .map_err(|cause| Error::new(format!("the tokenizer failed: {cause}"), RESTORE))
        };
        let before = decode(&self.ids[..self.given])?;
        let all = decode(&self.ids)?;
        // One stray byte token spoils all of its run, even characters that were whole.
        all.strip_prefix(&before)
            .map_or_else(|| decode(&self.ids[self.given..]), |new| Ok(new.into()))
    }
}

/// The generation config that goes with a tokenizer, or else the model's. Its end tokens include the
/// tokenizer's `eos`; if it names none, they are those of `config.json`.
fn generation_config(
    folder: &Path,
    model_folder: &Path,
    eos: Option<u32>,
) -> Result<Map<String, Value>> {
    let home = if folder.join(GENERATION_CONFIG).exists() { folder } else { model_folder };
    let mut config = tokenizer::read_object(home, GENERATION_CONFIG)?;
    let own = end_tokens(&config)?;
    let mut ends = own.clone();
    if ends.is_empty() {
        ends = end_tokens(&tokenizer::read_object(model_folder, MODEL_CONFIG)?)?;
    }
    ends.extend(eos.filter(|eos| !ends.contains(eos)));
    if ends != own {
        config.insert(EOS_ID.into(), ends.into());
    }
    Ok(config)
}

fn end_tokens(config: &Map<String, Value>) -> Result<Vec<u32>> {
    let Some(value) = model_config::get(config, EOS_ID) else {
        return Ok(Vec::new());
    };
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let ids: Option<_> = items.iter().map(|id| id.as_u64()?.try_into().ok()).collect();
    ids.ok_or_else(|| {
        Error::new(
            format!("the model's {EOS_ID} is {}", crate::error::excerpt(value)),
            format!(
                "make it a token's id or a list of ids, in {GENERATION_CONFIG} and in {MODEL_CONFIG}"
            ),
        )
    })
}

/// All of a merged model's files but its weights. The folders are as for [`Prompter::open`].
/// `changes` are made to its `config.json`.
pub fn merged_files(
    model: &ModelSection,
    folder: &Path,
    model_folder: &Path,
    changes: Map<String, Value>,
) -> Result<Vec<SavedFile>> {
    let templates = Sources::find(model, folder)?;
    let mut files = saved::tokenizer_files(folder, templates.as_ref(), None)?;
    files.extend(saved::processor_files(model_folder, templates.as_ref())?);
    let has_tokenizer = folder.join(tokenizer::MAIN).is_file();
    let eos = if has_tokenizer { Tokenizer::load_for(folder, model_folder)?.eos } else { None };
    let mut config = tokenizer::read_object(model_folder, MODEL_CONFIG)?;
    model_config::remove_quantization(&mut config);
    for (key, value) in changes {
        model_config::set(&mut config, &key, value);
    }
    for (name, object) in
        [(MODEL_CONFIG, config), (GENERATION_CONFIG, generation_config(folder, model_folder, eos)?)]
    {
        if !object.is_empty() {
            files.push(SavedFile::json(name, object));
        }
    }
    Ok(files)
}
