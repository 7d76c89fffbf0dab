//! A model folder's tokenizer, set up as transformers sets it up, and its files for saving.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use crate::chat::Sources;
use crate::{Error, Result, text};

/// The files that make up a tokenizer. A model has some of them.
pub(crate) const FILES: [&str; 7] = [
    MAIN,
    CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];
pub(crate) const MAIN: &str = "tokenizer.json";
pub(crate) const CONFIG: &str = "tokenizer_config.json";
pub(crate) const RESTORE: &str = "copy or download the model's files again";

/// A file to write beside the trained weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedFile {
    /// A plain name, with no folder.
    pub name: String,
    /// Its bytes.
    pub contents: Vec<u8>,
}

/// A text's tokens, each with the bytes of the text that it stands for.
pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    pub spans: Vec<Range<usize>>,
}

pub(crate) struct Tokenizer {
    pub inner: tokenizers::Tokenizer,
    /// `bos_token`, `eos_token` and the like, which templates read as variables.
    pub named: BTreeMap<String, String>,
    /// The spellings of the control tokens, by id.
    pub control: HashMap<u32, String>,
    /// What the tokenizer puts before plain text: BOS, or nothing.
    pub prefix: Vec<u32>,
    pub eos: Option<u32>,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        Self::load_for(folder, folder)
    }

    /// The tokenizer in `folder`, for the model whose `config.json` is in `model_folder`.
    pub fn load_for(folder: &Path, model_folder: &Path) -> Result<Self> {
        let path = folder.join(MAIN);
        let help = "rows of text need the model's tokenizer.json, which transformers' \
                    save_pretrained writes; rows of input_ids need none";
        let broken = |cause| Error::unreadable(&path, cause, RESTORE);
        let mut inner: tokenizers::Tokenizer = text::read(&path, help)?.parse().map_err(broken)?;
        inner.with_padding(None).with_truncation(None).map_err(broken)?;

        let config = read_object(folder, CONFIG)?;
        let model_config = read_object(model_folder, "config.json")?;
        follow_class(&mut inner, &config, &model_config).map_err(broken)?;

        let probe = inner.encode("a", true).map_err(broken)?;
        let added = probe.get_special_tokens_mask().iter().take_while(|&&added| added == 1).count();
        let prefix = probe.get_ids()[..added].to_vec();
        // It has told us what it adds. Left in, it would also trim white space off the offsets.
        inner.with_post_processor(None::<PostProcessorWrapper>);

        let mut named = BTreeMap::new();
        for (key, value) in read_object(folder, "special_tokens_map.json")?.iter().chain(&config) {
            let spelling = value.as_str().or_else(|| value.get("content")?.as_str());
            if let Some(spelling) = spelling.filter(|_| key.ends_with("_token")) {
                named.insert(key.clone(), spelling.to_string());
            }
        }
        for name in ["bos_token", "eos_token"] {
            let id = model_config.get(&format!("{name}_id")).map(|id| id.get(0).unwrap_or(id));
            let spelling = id.and_then(|id| inner.id_to_token(id.as_u64()?.try_into().ok()?));
            // An explicit null means that there is none, whatever the model's config says.
            if let Some(spelling) = spelling.filter(|_| !config.contains_key(name)) {
                named.entry(name.to_string()).or_insert(spelling);
            }
        }
        let eos = named.get("eos_token").and_then(|spelling| inner.token_to_id(spelling));
        let added = inner.get_added_tokens_decoder().into_iter();
        let control = added.filter(|(_, t)| t.special).map(|(id, t)| (id, t.content)).collect();
        Ok(Self { inner, named, control, prefix, eos })
    }

    /// Tokenises the text alone, adding nothing at either end.
    pub fn encode(&self, text: &str) -> Result<Encoded> {
        let encoding = self.inner.encode(text, false).map_err(|cause| {
            Error::new(format!("the tokenizer failed: {cause}"), "remove the row, or correct it")
        })?;
        let spans = encoding.get_offsets().iter().map(|&(start, end)| start..end).collect();
        Ok(Encoded { ids: encoding.get_ids().to_vec(), spans })
    }

    /// The control token that starts first in `text`, and where.
    pub fn find_control(&self, text: &str) -> Option<Range<usize>> {
        let added = self.inner.get_added_vocabulary();
        let pieces = added.extract_and_normalize(None::<&NormalizerWrapper>, text);
        let pieces = pieces
            .get_splits(tokenizers::OffsetReferential::Original, tokenizers::OffsetType::Byte);
        pieces.into_iter().find_map(|(_, (start, end), tokens)| {
            let spelling = self.control.get(&tokens.as_ref()?.first()?.id)?;
            // The piece may include white space that the token swallows.
            let start = start + text.get(start..end)?.find(spelling.as_str())?;
            Some(start..start + spelling.len())
        })
    }
}

/// For two of its tokenizer classes, transformers keeps the vocabulary of `tokenizer.json` and splits
/// text by rules of its own. The adapter will be used through transformers, so those rules hold.
fn follow_class(
    tokenizer: &mut tokenizers::Tokenizer,
    config: &Map<String, Value>,
    model_config: &Map<String, Value>,
) -> tokenizers::Result<()> {
    // The other families run the file as written, or a class that does the same.
    if model_config.get("model_type").is_none_or(|family| family != "llama") {
        return Ok(());
    }
    let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    let flag = |key| config.get(key).and_then(Value::as_bool);
    let sentencepiece =
        matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
    let splitter: PreTokenizerWrapper = match class.trim_end_matches("Fast") {
        // SmolLM2's file splits off digits first, which changes the white space before them.
        "GPT2Tokenizer" => {
            ByteLevel::new(flag("add_prefix_space") == Some(true), true, true).into()
        }
        // Llama 2's file puts a space after every control token.
        "LlamaTokenizer" if sentencepiece => {
            let scheme = match (flag("add_prefix_space"), flag("legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            Metaspace::new('▁', scheme, false).into()
        }
        _ => return Ok(()),
    };
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?.with_pre_tokenizer(Some(splitter));
    Ok(())
}

/// A JSON object from the model's folder; empty if there is no such file.
pub(crate) fn read_object(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    let path = folder.join(name);
    if !path.exists() {
        return Ok(Map::new());
    }
    serde_json::from_str(&text::read(&path, RESTORE)?)
        .map_err(|cause| Error::unreadable(&path, cause, RESTORE))
}

/// The folder's tokenizer files, with `templates` in place of the model's own.
pub(crate) fn files_to_save(folder: &Path, templates: Option<&Sources>) -> Result<Vec<SavedFile>> {
    let mut files = Vec::new();
    let mut save = |name: &str, contents| files.push(SavedFile { name: name.into(), contents });
    for name in FILES.into_iter().filter(|&name| name != CONFIG && folder.join(name).exists()) {
        let path = folder.join(name);
        save(name, std::fs::read(&path).map_err(|cause| Error::unreadable(&path, cause, RESTORE))?);
    }
    let mut config = read_object(folder, CONFIG)?;
    config.shift_remove("chat_template");
    match templates {
        Some(Sources { default, tool_use: Some(tool_use), .. }) => {
            let list = serde_json::json!([
                { "name": "default", "template": default },
                { "name": "tool_use", "template": tool_use },
            ]);
            config.insert("chat_template".into(), list);
        }
        Some(Sources { default, .. }) => save("chat_template.jinja", default.clone().into_bytes()),
        None => {}
    }
    if !config.is_empty() {
        save(CONFIG, format!("{:#}\n", Value::Object(config)).into_bytes());
    }
    Ok(files)
}
