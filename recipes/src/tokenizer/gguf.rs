//! A tokenizer as llama.cpp has it. That has no patterns of its own, but knows the usual ones by name.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::json;
use tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::split::SplitPattern;

use super::Tokenizer;
use super::class::{self, MISTRAL_WORDS, QWEN2_WORDS, QWEN3_5_WORDS};
use crate::{Error, Result};

const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Gemma 4's control tokens that a server must see in an answer, to find its reasoning and its calls.
const VISIBLE: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];
const SPACE_MARK: char = '▁';

/// What llama.cpp does with a token, by the number that GGUF has for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// It is made by merges.
    Normal = 1,
    /// It stands for what has no token.
    Unknown = 2,
    /// It is matched whole, and not shown.
    Control = 3,
    /// It is matched whole, and shown.
    UserDefined = 4,
    /// It is only a row of the tables.
    Unused = 5,
    /// It is one byte.
    Byte = 6,
}

/// How text is cut into tokens.
#[derive(Clone, Debug, PartialEq)]
pub enum Splitting {
    /// BPE on bytes, within words of the pattern that llama.cpp has this name for.
    Bytes(&'static str),
    /// BPE on characters, as in SentencePiece.
    Characters {
        /// For each token. Of two merges, that to the higher score comes first.
        scores: Vec<f32>,
        /// Whether a space goes before the text, and after each control token.
        adds_space: bool,
        /// Whether control tokens swallow the white space after them, as Phi-3's do.
        strips: bool,
    },
}

/// A tokenizer's part of a GGUF file.
#[derive(Clone, Debug)]
pub struct GgufVocabulary {
    /// One for each row of the model's tables.
    pub tokens: Vec<(String, TokenKind)>,
    /// In order, each as its two halves with a space between.
    pub merges: Vec<String>,
    /// How it applies them.
    pub splitting: Splitting,
    /// `bos_token` and the like, with their ids.
    pub named: HashMap<String, u32>,
    /// The token to put before each prompt, if any.
    pub start: Option<u32>,
}

#[derive(Deserialize)]
struct BpeModel {
    merges: Vec<(String, String)>,
    byte_fallback: bool,
    ignore_merges: bool,
}

impl Tokenizer {
    /// For a model of so many `rows`. A chat's `prompt` shows what starts one, if there is a template.
    pub fn for_gguf(&self, rows: usize, prompt: Option<&str>) -> Result<GgufVocabulary> {
        let model: BpeModel = serde_json::from_value(json!(self.inner.get_model()))
            .map_err(|_| unknown("is not BPE"))?;
        let added = self.inner.get_added_tokens_decoder();
        let token = |id: u32| {
            let Some(text) = self.inner.id_to_token(id) else {
                return (format!("[PAD{id}]"), TokenKind::Unused);
            };
            let kind = match added.get(&id) {
                _ if model.byte_fallback && is_byte(&text) => TokenKind::Byte,
                _ if model.byte_fallback && self.named.get("unk_token") == Some(&text) => {
                    TokenKind::Unknown
                }
                Some(token) if token.special && !VISIBLE.contains(&text.as_str()) => {
                    TokenKind::Control
                }
                Some(_) if !(model.byte_fallback && text.contains(SPACE_MARK)) => {
                    TokenKind::UserDefined
                }
                _ => TokenKind::Normal,
            };
            (text, kind)
        };
        let splitting = if model.byte_fallback {
            let strips = added.values().any(|token| token.special && token.rstrip);
            Splitting::Characters {
                scores: self.scores(&model, rows),
                adds_space: self.adds_space(prompt.is_some())?,
                strips,
            }
        } else {
            Splitting::Bytes(
                self.pattern_name(&model)
                    .ok_or_else(|| unknown("cuts words by a pattern of its own"))?,
            )
        };
        let starts_with = |id: &u32| match prompt {
            Some(prompt) => {
                self.inner.id_to_token(*id).is_some_and(|text| prompt.starts_with(&text))
            }
            None => true,
        };
        let id =
            |(name, text): (&String, &String)| Some((name.clone(), self.inner.token_to_id(text)?));
        Ok(GgufVocabulary {
            tokens: (0..rows as u32).map(token).collect(),
            merges: model.merges.iter().map(|(left, right)| format!("{left} {right}")).collect(),
            splitting,
            named: self
                .named
                .iter()
                .filter_map(id)
                .filter(|(_, id)| (*id as usize) < rows)
                .collect(),
            start: self.prefix.first().copied().filter(starts_with),
        })
    }

    /// Each token's is the rank of the first merge that makes it, negated.
    fn scores(&self, model: &BpeModel, rows: usize) -> Vec<f32> {
        let mut scores = vec![-(model.merges.len() as f32); rows];
        for (rank, (left, right)) in model.merges.iter().enumerate().rev() {
            let id = self.inner.token_to_id(&format!("{left}{right}"));
            if let Some(score) = id.and_then(|id| scores.get_mut(id as usize)) {
                *score = -(rank as f32);
            }
        }
        scores
    }

    /// llama.cpp adds it in both places or in neither. A chat's text comes after a control token.
    fn adds_space(&self, is_for_chats: bool) -> Result<bool> {
        let control = self.eos.and_then(|id| self.control.get(&id)).filter(|_| is_for_chats);
        let ids = self.ids(&format!("{}a", control.map_or("", String::as_str)), true)?;
        Ok(ids
            .iter()
            .filter_map(|id| self.inner.id_to_token(*id))
            .any(|text| text.starts_with(SPACE_MARK)))
    }

    fn pattern_name(&self, model: &BpeModel) -> Option<&'static str> {
        use PreTokenizerWrapper::{ByteLevel, Digits, Split};
        let (last, before) = class::steps(&self.inner).split_last()?;
        let ByteLevel(bytes) = last else { return None };
        match before {
            _ if bytes.add_prefix_space => None,
            [] if bytes.use_regex => Some("gpt-2"),
            [Digits(digits)] if bytes.use_regex && digits.individual_digits => Some("smollm"),
            [Split(split)] if !bytes.use_regex => match &split.pattern {
                SplitPattern::Regex(pattern) => match pattern.as_str() {
                    LLAMA3_WORDS if model.ignore_merges => Some("llama-bpe"),
                    LLAMA3_WORDS => Some("dbrx"),
                    QWEN2_WORDS => Some("qwen2"),
                    QWEN3_5_WORDS => Some("qwen35"),
                    MISTRAL_WORDS => Some("tekken"),
                    O200K_WORDS => Some("gpt-4o"),
                    _ => None,
                },
                SplitPattern::String(_) => None,
            },
            _ => None,
        }
    }
}

/// As in `<0x0A>`.
fn is_byte(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok())
}

fn unknown(fault: &str) -> Error {
    Error::new(
        format!("the tokenizer {fault}, so llama.cpp would give other tokens than training did"),
        "use rpipe merge, and serve that folder with transformers or vLLM",
    )
}
