//! A model folder's tokenizer, set up as transformers sets it up.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::{Map, Value};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{
    AddedToken, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
};

use crate::error::excerpt;
use crate::saved::MODEL_CONFIG;
use crate::{Error, Model, Result, text};

/// The files that make up a tokenizer. A model has some of them.
pub(crate) const FILES: [&str; 7] = [
    MAIN,
    CONFIG,
    SPECIAL_TOKENS,
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];
/// The files that `Tokenizer::load` reads.
pub(crate) const INPUTS: [&str; 4] = [MAIN, CONFIG, SPECIAL_TOKENS, MODEL_CONFIG];
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const MAIN: &str = "tokenizer.json";
pub(crate) const CONFIG: &str = "tokenizer_config.json";
pub(crate) const RESTORE: &str = "copy or download the model's files again";

/// A longer text is tokenised in blocks, as the tokenizer takes about 100 bytes for each byte.
const BLOCK_BYTES: usize = 64 << 10;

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
    controls: AhoCorasick,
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
        let model_config = read_object(model_folder, MODEL_CONFIG)?;
        follow_class(&mut inner, &config, &model_config).map_err(broken)?;

        let probe = inner.encode("a", true).map_err(broken)?;
        let added = probe.get_special_tokens_mask().iter().take_while(|&&added| added == 1).count();
        let prefix = probe.get_ids()[..added].to_vec();
        // It has told us what it adds. Left in, it would also trim white space off the offsets.
        inner.with_post_processor(None::<PostProcessorWrapper>);

        let mut named = BTreeMap::new();
        for (key, value) in read_object(folder, SPECIAL_TOKENS)?.iter().chain(&config) {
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
        let (control, controls) = control_tokens(&inner).map_err(broken)?;
        Ok(Self { inner, named, control, controls, prefix, eos })
    }

    /// The folder's tokenizer, with any `model.eos_token` as its EOS.
    pub fn for_model(model: &Model, folder: &Path) -> Result<Self> {
        let mut tokenizer = Self::load(folder)?;
        let Some(spelling) = &model.eos_token else { return Ok(tokenizer) };
        let eos = tokenizer.id_of_eos(spelling)?;
        if !tokenizer.control.contains_key(&eos) {
            // As transformers will, when it loads the saved files.
            let broken = |cause| Error::unreadable(&folder.join(MAIN), cause, RESTORE);
            tokenizer
                .inner
                .add_special_tokens([AddedToken::from(spelling, true)])
                .map_err(broken)?;
            (tokenizer.control, tokenizer.controls) =
                control_tokens(&tokenizer.inner).map_err(broken)?;
        }
        tokenizer.named.insert("eos_token".into(), spelling.clone());
        Ok(Self { eos: Some(eos), ..tokenizer })
    }

    /// The id of the token that `model.eos_token` spells.
    pub fn id_of_eos(&self, spelling: &str) -> Result<u32> {
        self.inner.token_to_id(spelling).ok_or_else(|| {
            let distance = |other: &str| strsim::osa_distance(spelling, other);
            let mut near = Vec::from_iter(self.control.values().map(|t| (distance(t), t)));
            near.sort();
            let near = Vec::from_iter(near.iter().take(5).map(|(_, token)| token));
            Error::new(
                format!("model.eos_token = {:?} is not a token of this model", excerpt(spelling)),
                format!("no token can be added, so set it to one of the model's, such as {near:?}"),
            )
        })
    }

    /// Tokenises the text alone, adding nothing at either end.
    pub fn encode(&self, text: &str) -> Result<Encoded> {
        self.encode_passage(text, true)
    }

    /// Tokenises a part of a text that was cut at a [`word_break`] as it would be in the whole.
    pub fn encode_passage(&self, text: &str, is_first: bool) -> Result<Encoded> {
        let encode = |text: &str| {
            self.inner.encode(text, false).map_err(|cause| {
                Error::new(
                    format!("the tokenizer failed: {cause}"),
                    "remove the row, or correct it",
                )
            })
        };
        let (mut whole, mut start) = (Encoded { ids: Vec::new(), spans: Vec::new() }, 0);
        while start < text.len() {
            // The search checks all the UTF-8 that it is given, so it is given a block at a time.
            let later = text.as_bytes().get(start + BLOCK_BYTES..).unwrap_or_default();
            let mut blocks = later.chunks(BLOCK_BYTES).enumerate();
            let cut = blocks.find_map(|(n, bytes)| Some(n * BLOCK_BYTES + word_break(bytes)?));
            let block = &text[start..cut.map_or(text.len(), |cut| start + BLOCK_BYTES + cut)];
            // Some tokenizers mark the start of a text. A word in front takes that mark, and goes.
            let goes_on = (start > 0 || !is_first) && block.starts_with(' ');
            let led = goes_on.then(|| encode(&format!("a{block}"))).transpose()?;
            let (encoding, lead) = match led {
                Some(led) if led.get_offsets().iter().all(|&(at, end)| at > 0 || end <= 1) => {
                    (led, 1)
                }
                _ => (encode(block)?, 0),
            };
            let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
            for (&id, &(at, end)) in tokens.filter(|(_, (at, _))| *at >= lead) {
                whole.ids.push(id);
                whole.spans.push(start + at - lead..start + end - lead);
            }
            start += block.len();
        }
        Ok(whole)
    }

    /// The text of some tokens, control tokens included, if it knows them all.
    pub fn spell(&self, ids: &[u32]) -> Option<String> {
        let tokens: Vec<_> =
            ids.iter().map(|&id| self.inner.id_to_token(id)).collect::<Option<_>>()?;
        match self.inner.get_decoder() {
            Some(_) => self.inner.decode(ids, false).ok(),
            None => Some(tokens.concat()),
        }
    }

    /// The control token that starts first in `text`, and where.
    pub fn find_control(&self, text: &str) -> Option<Range<usize>> {
        self.controls.find(text).map(|found| found.range())
    }
}

/// The control tokens by id, and a search for them.
fn control_tokens(
    tokenizer: &tokenizers::Tokenizer,
) -> tokenizers::Result<(HashMap<u32, String>, AhoCorasick)> {
    let added = tokenizer.get_added_tokens_decoder().into_iter();
    let control = added.filter(|(_, token)| token.special && !token.content.is_empty());
    let control = HashMap::from_iter(control.map(|(id, token)| (id, token.content)));
    let search =
        AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(control.values());
    Ok((control, search?))
}

/// The first space between two letters, where every tokenizer in use starts a token.
pub(crate) fn word_break(bytes: &[u8]) -> Option<usize> {
    let mut offset = 0;
    bytes.utf8_chunks().find_map(|chunk| {
        let (text, start) = (chunk.valid(), offset);
        offset += text.len() + chunk.invalid().len();
        let parts_words = |&at: &usize| {
            text[..at].ends_with(char::is_alphabetic)
                && text[at + 1..].starts_with(char::is_alphabetic)
        };
        text.match_indices(' ').map(|(at, _)| at).find(parts_words).map(|at| start + at)
    })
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
