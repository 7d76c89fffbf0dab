//! A model folder's tokenizer, set up as transformers sets it up.

mod added;
mod class;
mod encoded;
mod files;
pub(crate) mod gguf;
mod words;

use std::collections::{BTreeMap, HashMap};
use std::ops::{ControlFlow, Range};
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::{AddedToken, PostProcessorWrapper};

pub(crate) use self::added::TokenizerConfig;
use self::class::TokenizerClass;
pub(crate) use self::class::pin_class;
use self::words::WordCache;
use crate::error::excerpt;
use crate::{Error, ModelSection, Result, text};
pub(crate) use encoded::Encoded;
use files::ADDED_TOKENS;
pub(crate) use files::MODEL_CONFIG;
pub(crate) use files::{CONFIG, FILES, INPUTS, MAIN, RESTORE, SPECIAL_TOKENS, read_object};

/// A longer text is tokenised in blocks, as the tokenizer takes about 100 bytes for each byte.
const BLOCK_BYTES: usize = 64 << 10;
/// A block grows up to this, in search of a place where it can be cut.
const MOST_BLOCK_BYTES: usize = 1 << 20;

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
    /// Whether transformers reads a control token's spelling in a message as plain text.
    pub sanitizes: bool,
    words: Option<WordCache>,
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

        let config = TokenizerConfig::read(folder)?;
        let model_config = read_object(model_folder, MODEL_CONFIG)?;
        let class = TokenizerClass::of(&inner, &config.json, &model_config);
        let mut named = config.named(class);
        // A class's default EOS that the vocabulary lacks is one that the model cannot say.
        named.retain(|(name, token)| {
            name != "eos_token"
                || config.json.contains_key(name)
                || inner.token_to_id(&token.content).is_some()
        });
        let named =
            BTreeMap::from_iter(named.into_iter().map(|(name, token)| (name, token.content)));
        let added = config.tokens(&inner, class);
        class.apply(&mut inner, &config.json, &model_config).map_err(broken)?;
        inner.add_tokens(added).map_err(broken)?;
        let flag = |key| config.json.get(key).is_some_and(|value| value == true);
        inner.set_encode_special_tokens(flag("split_special_tokens"));

        let probe = inner.encode("a", true).map_err(broken)?;
        let added = probe.get_special_tokens_mask().iter().take_while(|&&added| added == 1).count();
        let prefix = probe.get_ids()[..added].to_vec();
        // It has told us what it adds. Left in, it would also trim white space off the offsets.
        inner.with_post_processor(None::<PostProcessorWrapper>);

        // A text must end with something, so the model's config stands in, unless the answer is null.
        let of_model = || {
            let id = crate::model_config::get(&model_config, "eos_token_id")
                .filter(|_| !config.json.contains_key("eos_token"))?;
            let id = id.get(0).unwrap_or(id).as_u64()?.try_into().ok()?;
            inner.id_to_token(id).map(|_| id)
        };
        let eos = named.get("eos_token").map_or_else(of_model, |it| inner.token_to_id(it));
        let (control, controls) = control_tokens(&inner).map_err(broken)?;
        let sanitizes = flag("sanitize_control_tokens");
        Ok(Self {
            words: WordCache::new(&inner),
            inner,
            named,
            control,
            controls,
            prefix,
            eos,
            sanitizes,
        })
    }

    /// The same with those of these tokens that it lacks, as transformers' `add_tokens` would number them.
    pub fn with_tokens(mut self, spellings: &[String]) -> Result<Self> {
        let new = spellings.iter().filter(|it| self.inner.token_to_id(it).is_none());
        let new = Vec::from_iter(new.map(|it| AddedToken::from(it, false).normalized(false)));
        if !new.is_empty() {
            self.inner.add_tokens(new).map_err(|cause| {
                Error::new(
                    format!("the tokenizer cannot take model.add_tokens: {cause}"),
                    "list fewer",
                )
            })?;
            self.words = WordCache::new(&self.inner);
        }
        Ok(self)
    }

    /// The folder's tokenizer, with `model.add_tokens`, and any `model.eos_token` as its EOS.
    pub fn for_model(model: &ModelSection, folder: &Path) -> Result<Self> {
        let mut tokenizer = Self::load(folder)?.with_tokens(&model.add_tokens)?;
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
            tokenizer.words = WordCache::new(&tokenizer.inner);
        }
        tokenizer.named.insert("eos_token".into(), spelling.clone());
        Ok(Self { eos: Some(eos), ..tokenizer })
    }

    /// The tokens of a text with no template, after any BOS that the tokenizer uses.
    pub fn starting_ids(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.ids(text, true)?;
        Ok(if ids.starts_with(&self.prefix) { ids } else { [&self.prefix[..], &ids].concat() })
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
                format!(
                    "list it in model.add_tokens, or set it to one of the model's, such as {near:?}"
                ),
            )
        })
    }

    /// Tokenises the text alone, adding nothing at either end. It may stop once it is past `most` tokens.
    pub fn encode(&self, text: &str, most: usize) -> Result<Encoded> {
        let mut whole = Encoded::default();
        let reached = self.each_block(text, true, |block| {
            whole.ids.extend(block.ids);
            whole.spans.extend(block.spans);
            if whole.ids.len() > most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(Encoded { is_cut: reached < text.len(), ..whole })
    }

    /// The ids of a text, or of a later part of one that was cut at a [`word_break`].
    pub fn ids(&self, text: &str, is_first: bool) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.each_block(text, is_first, |block| {
            ids.extend(block.ids);
            ControlFlow::Continue(())
        })?;
        Ok(ids)
    }

    /// Gives the bytes that it has got through.
    fn each_block(
        &self,
        text: &str,
        is_first: bool,
        mut take: impl FnMut(Encoded) -> ControlFlow<()>,
    ) -> Result<usize> {
        let mut start = 0;
        while start < text.len() {
            let block = &text[start..start + block_length(&text.as_bytes()[start..])?];
            // Some tokenizers mark the start of a text. A word in front takes that mark, and goes.
            let lead = match block.starts_with(' ') {
                true if start > 0 || !is_first => "a",
                false if start > 0 => "a\n",
                _ => "",
            };
            let led = (!lead.is_empty())
                .then(|| self.encode_block(&format!("{lead}{block}")))
                .transpose()?;
            let straddles = |span: &Range<usize>| span.start < lead.len() && span.end > lead.len();
            let (encoded, lead) = match led {
                Some(led) if !led.spans.iter().any(straddles) => (led, lead.len()),
                _ => (self.encode_block(block)?, 0),
            };
            let mut placed = Encoded::default();
            for (id, span) in
                encoded.ids.into_iter().zip(encoded.spans).filter(|it| it.1.start >= lead)
            {
                placed.push(id, start + span.start - lead..start + span.end - lead);
            }
            start += block.len();
            if take(placed).is_break() {
                break;
            }
        }
        Ok(start)
    }

    fn encode_block(&self, text: &str) -> Result<Encoded> {
        let encoded = match &self.words {
            Some(words) => words.encode(&self.inner, text),
            None => self.inner.encode(text, false).map(|encoding| Encoded {
                ids: encoding.get_ids().into(),
                spans: encoding.get_offsets().iter().map(|&(start, end)| start..end).collect(),
                is_cut: false,
            }),
        };
        encoded.map_err(|cause| {
            Error::new(format!("the tokenizer failed: {cause}"), "remove the row, or correct it")
        })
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

/// How much of the start of a text is tokenised at once.
fn block_length(text: &[u8]) -> Result<usize> {
    let later = text.get(BLOCK_BYTES..text.len().min(MOST_BLOCK_BYTES)).unwrap_or_default();
    // The search checks all the UTF-8 that it is given, so it is given a block at a time.
    let mut blocks = later.chunks(BLOCK_BYTES).enumerate();
    if let Some(cut) = blocks.find_map(|(n, bytes)| Some(n * BLOCK_BYTES + word_break(bytes)?)) {
        return Ok(BLOCK_BYTES + cut);
    }
    if text.len() <= MOST_BLOCK_BYTES {
        return Ok(text.len());
    }
    let is_visible = |byte: u8| !byte.is_ascii_whitespace();
    let line = later.windows(2).position(|pair| pair[0] == b'\n' && is_visible(pair[1]));
    let space = || later.windows(2).position(|pair| is_visible(pair[0]) && pair[1] == b' ');
    line.or_else(space).map(|at| BLOCK_BYTES + at + 1).ok_or_else(|| {
        Error::limit(
            format!("the text goes on for about {} MiB in one word", MOST_BLOCK_BYTES >> 20),
            "remove the row, or break up that stretch with spaces or line breaks",
        )
    })
}

/// The first space between two letters, where every tokenizer in use starts a token.
pub(crate) fn word_break(bytes: &[u8]) -> Option<usize> {
    let mut offset = 0;
    bytes.utf8_chunks().find_map(|chunk| {
        let text = chunk.valid();
        let start = offset;
        offset += text.len() + chunk.invalid().len();
        let parts_words = |&at: &usize| {
            text[..at].ends_with(char::is_alphabetic)
                && text[at + 1..].starts_with(char::is_alphabetic)
        };
        text.match_indices(' ').map(|(at, _)| at).find(parts_words).map(|at| start + at)
    })
}
