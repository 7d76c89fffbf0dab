//! The class that transformers loads a tokenizer as.
//!
//! Most classes keep only the vocabulary and the merges of `tokenizer.json`, and split text by rules
//! of their own. The result will be used through transformers, so those rules hold.

use serde_json::{Map, Value};
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    AddedVocabulary, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Result,
    SplitDelimiterBehavior, Tokenizer,
};

pub(super) const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const MISTRAL_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const END_OF_TEXT: &str = "<|endoftext|>";

type Json = Map<String, Value>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenizerClass {
    /// Runs the file as it is written.
    Backend,
    Gpt2,
    GptNeoX,
    Qwen2,
    /// As that, but a combining mark belongs to its word.
    Qwen3_5,
    Llama,
    CodeLlama,
    Gemma,
}

/// The name of the class that a file declares, which is the same with or without "Fast".
fn declared(file: &Json) -> Option<&str> {
    Some(file.get("tokenizer_class")?.as_str()?.trim_end_matches("Fast"))
}

/// The name of `AutoTokenizer`'s choice, in which a model's family may overrule its tokenizer's config.
fn name<'a>(config: &'a Json, model_config: &'a Json) -> Option<&'a str> {
    let family = model_config.get("model_type").and_then(Value::as_str).unwrap_or_default();
    match (family, declared(config).or(declared(model_config))) {
        (
            "ministral3" | "mistral" | "mistral3" | "mixtral" | "granite" | "granitemoe" | "olmo2"
            | "olmo3" | "phi3",
            Some(_),
        ) => Some("PreTrainedTokenizer"),
        ("qwen2", _)
        | ("qwen3" | "qwen3_moe" | "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe", None) => {
            Some("Qwen2Tokenizer")
        }
        ("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" | "qwen4_exp", _)
        | ("qwen3_5_text" | "qwen4" | "qwen4_text" | "qwen4_moe" | "qwen4_moe_text", None) => {
            Some("Qwen3_5Tokenizer")
        }
        ("gemma3" | "gemma3_text", None) => Some("GemmaTokenizer"),
        (_, declared) => declared,
    }
}

/// Makes `config` name the class that it has beside `model_config`, as an adapter's folder has none.
pub(crate) fn pin_class(config: &mut Json, model_config: &Json) {
    let chosen = name(config, model_config).filter(|&name| Some(name) != declared(config));
    if let Some(name) = chosen.map(|name| format!("{name}Fast")) {
        config.insert("tokenizer_class".into(), name.into());
    }
}

impl TokenizerClass {
    /// `AutoTokenizer`'s choice.
    pub fn of(tokenizer: &Tokenizer, config: &Json, model_config: &Json) -> Self {
        let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
        match name(config, model_config) {
            _ if !is_bpe => Self::Backend,
            Some("Qwen2Tokenizer") => Self::Qwen2,
            Some("Qwen3_5Tokenizer") => Self::Qwen3_5,
            Some("GPT2Tokenizer") => Self::Gpt2,
            Some("GPTNeoXTokenizer") => Self::GptNeoX,
            Some("LlamaTokenizer") if !is_byte_level(tokenizer) => Self::Llama,
            Some("CodeLlamaTokenizer") => Self::CodeLlama,
            Some("GemmaTokenizer") => Self::Gemma,
            _ => Self::Backend,
        }
    }

    /// Its special tokens, where the files name none.
    pub fn defaults(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Backend => &[],
            Self::Gpt2 => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
            ],
            Self::GptNeoX => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", "<|padding|>"),
            ],
            Self::Qwen2 | Self::Qwen3_5 => &[
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", END_OF_TEXT),
            ],
            Self::Llama | Self::CodeLlama => {
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
            }
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
        }
    }

    /// Gives `tokenizer` this class's rules. Unless it is the backend, that leaves no added token.
    pub fn apply(
        self,
        tokenizer: &mut Tokenizer,
        config: &Json,
        model_config: &Json,
    ) -> Result<()> {
        let flag = |key| config.get(key).and_then(Value::as_bool);
        let adds_space = flag("add_prefix_space");
        let bytes = |use_regex| ByteLevel::new(adds_space == Some(true), true, use_regex).into();
        let (normalizer, splitter): (Option<NormalizerWrapper>, PreTokenizerWrapper) = match self {
            Self::Backend if flag("fix_mistral_regex") == Some(true) => {
                return fix_mistral_regex(tokenizer, model_config);
            }
            Self::Backend => return Ok(()),
            // SmolLM2's file splits off digits first, which changes the white space before them.
            Self::Gpt2 => (None, bytes(true)),
            Self::GptNeoX => (Some(NFC.into()), bytes(true)),
            Self::Qwen2 | Self::Qwen3_5 => {
                let pattern = if self == Self::Qwen2 { QWEN2_WORDS } else { QWEN3_5_WORDS };
                (Some(NFC.into()), Sequence::new(vec![words(pattern)?, bytes(false)]).into())
            }
            // Llama 2's file puts a space after every control token.
            Self::Llama | Self::CodeLlama => {
                let scheme = match (adds_space, flag("legacy")) {
                    (Some(false), _) => PrependScheme::Never,
                    (_, Some(true)) if self == Self::Llama => PrependScheme::Always,
                    _ => PrependScheme::First,
                };
                (None, Metaspace::new('▁', scheme, false).into())
            }
            Self::Gemma => {
                let spaces = Split::new(" ", SplitDelimiterBehavior::MergedWithPrevious, false)?;
                (Some(Replace::new(" ", "▁")?.into()), spaces.into())
            }
        };
        let falls_back = matches!(self, Self::Llama | Self::CodeLlama | Self::Gemma);
        if let ModelWrapper::BPE(bpe) = tokenizer.get_model()
            && (bpe.dropout.is_some() || bpe.ignore_merges || bpe.byte_fallback != falls_back)
        {
            let mut bpe = bpe.clone();
            bpe.dropout = None;
            bpe.ignore_merges = false;
            bpe.byte_fallback = falls_back;
            tokenizer.with_model(bpe);
        }
        tokenizer.with_added_vocabulary(AddedVocabulary::new());
        tokenizer.with_normalizer(normalizer)?.with_pre_tokenizer(Some(splitter));
        Ok(())
    }
}

fn words(pattern: &str) -> Result<PreTokenizerWrapper> {
    Ok(Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false)?
        .into())
}

pub(super) fn steps(tokenizer: &Tokenizer) -> &[PreTokenizerWrapper] {
    match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
        Some(one) => std::slice::from_ref(one),
        None => &[],
    }
}

fn is_byte_level(tokenizer: &Tokenizer) -> bool {
    steps(tokenizer).iter().any(|step| matches!(step, PreTokenizerWrapper::ByteLevel(_)))
}

/// Mistral's large tokenizers were converted with a wrong pattern before transformers 5.
fn fix_mistral_regex(tokenizer: &mut Tokenizer, model_config: &Json) -> Result<()> {
    let text = |key| model_config.get(key).and_then(Value::as_str).unwrap_or_default();
    let major =
        text("transformers_version").split('.').next().and_then(|it| it.parse::<u32>().ok());
    let mut steps = steps(tokenizer).to_vec();
    if ["mistral", "mistral3"].contains(&text("model_type"))
        && major.is_none_or(|major| major < 5)
        && tokenizer.get_vocab_size(true) > 100_000
        && steps.len() > 1
    {
        steps[0] = words(MISTRAL_WORDS)?;
        tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    }
    Ok(())
}
