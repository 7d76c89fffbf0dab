//! `config.json`, resolved once into what the units need. A family is a few lines here.

use std::path::Path;

use safetensors::Dtype;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::rope::Rope;
use crate::error::read_json;
use crate::{Error, Result};

const SUPPORTED: &str = "use a Llama, Mistral, Qwen2 or Qwen3 model (model_type llama, mistral, \
                         qwen2 or qwen3)";

const FILE: &str = "config.json";

/// The architecture of a dense decoder.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// Its `model_type`.
    pub family: String,
    /// How many tokens it knows.
    pub vocabulary: usize,
    /// The longest row that it was made for.
    pub context: usize,
    pub(crate) hidden: usize,
    pub(crate) inner: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    /// For each layer, how far back its attention sees, if not to the start.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) epsilon: f32,
    pub(crate) rope: Rope,
    pub(crate) tied_head: bool,
    pub(crate) qk_norm: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    /// The type that it says its weights have.
    pub(crate) stored_type: Dtype,
}

/// A JSON object whose errors name the file and the key.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub json: &'a Value,
    path: &'a Path,
}

impl<'a> Fields<'a> {
    pub fn refuse(self, problem: impl std::fmt::Display, help: &str) -> Error {
        Error::setup(format!("{}: {problem}", self.path.display()), help)
    }

    pub fn invalid(self, problem: impl std::fmt::Display) -> Error {
        self.refuse(problem, "mend the file, or download it again")
    }

    pub fn inside(self, key: &str) -> Self {
        Self { json: &self.json[key], ..self }
    }

    /// `None` if the key is absent or null.
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.json[key].clone())
            .map_err(|cause| self.invalid(format!("{key}: {cause}")))
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(value) if value <= 0.0 => Err(self.invalid(format!("{key} must be above 0"))),
            value => Ok(value),
        }
    }

    /// Bounded, so that no product of sizes overflows.
    fn size(self, key: &str) -> Result<Option<usize>> {
        match self.get::<usize>(key)? {
            Some(size) if !(1..=1 << 24).contains(&size) => {
                Err(self.invalid(format!("{key} cannot be {size}")))
            }
            size => Ok(size),
        }
    }

    /// As in transformers, `default` stands for an absent key, but not for a null one.
    fn size_or(self, key: &str, default: Option<usize>) -> Result<Option<usize>> {
        if self.json.get(key).is_some() { self.size(key) } else { Ok(default) }
    }

    pub fn required<T>(self, key: &str, read: fn(Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.invalid(format!("{key} is missing")))
    }

    fn flag(self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }
}

impl ModelConfig {
    /// Its first layer, and a head with a small vocabulary.
    pub(crate) fn one_layer(&self) -> Self {
        let (windows, vocabulary) = (self.windows[..1].to_vec(), self.vocabulary.min(4096));
        Self { windows, vocabulary, ..self.clone() }
    }

    /// About half as wide, unless it is so narrow that its products would then run slower.
    pub(crate) fn halved(&self) -> Option<Self> {
        let half = |width: usize| (width / 2).next_multiple_of(64);
        let kv_heads = self.kv_heads.div_ceil(2);
        let heads = (self.heads / 2).next_multiple_of(kv_heads).max(kv_heads);
        let (hidden, inner) = (half(self.hidden), half(self.inner));
        (self.hidden > 1024).then(|| Self { hidden, inner, heads, kv_heads, ..self.clone() })
    }

    /// Reads the `config.json` in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        Self::parse(&Self::as_written(folder)?, &folder.join(FILE))
    }

    /// The same file, unchecked.
    pub fn as_written(folder: &Path) -> Result<Value> {
        let help = "set model.path to a Hugging Face model's folder, or to its name on the hub";
        read_json(&folder.join(FILE), help)
    }

    /// `path` is for messages.
    pub fn parse(json: &Value, path: &Path) -> Result<Self> {
        let fields = Fields { json, path };
        let family: String = fields.required("model_type", Fields::get)?;
        let (default_kv_heads, default_context) = match family.as_str() {
            "llama" => (None, 2048),
            "mistral" => (Some(8), 131_072),
            "qwen2" | "qwen3" => (Some(32), 32_768),
            _ => {
                return Err(
                    fields.refuse(format!("{family:?} models are not supported"), SUPPORTED)
                );
            }
        };
        refuse_other_maths(fields)?;

        let hidden = fields.required("hidden_size", Fields::size)?;
        let heads = fields.required("num_attention_heads", Fields::size)?;
        let kv_heads = fields.size_or("num_key_value_heads", default_kv_heads)?.unwrap_or(heads);
        let default_head_dim = if family == "qwen3" { 128 } else { hidden / heads };
        let head_dim = fields.size("head_dim")?.unwrap_or(default_head_dim);
        if !heads.is_multiple_of(kv_heads) {
            return Err(fields.invalid(format!("{heads} heads cannot share {kv_heads} key heads")));
        }
        if head_dim == 0 || head_dim % 2 == 1 || heads * head_dim > 1 << 24 {
            return Err(fields.invalid(format!("{heads} heads cannot be of size {head_dim}")));
        }
        let context = fields.size("max_position_embeddings")?.unwrap_or(default_context);
        let attention_bias =
            matches!(&*family, "llama" | "qwen3") && fields.flag("attention_bias")?;
        Ok(Self {
            vocabulary: fields.required("vocab_size", Fields::size)?,
            context,
            hidden,
            inner: fields.required("intermediate_size", Fields::size)?,
            heads,
            kv_heads,
            head_dim,
            windows: windows(fields, &family)?,
            epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            rope: Rope::parse(fields, head_dim, context)?,
            stored_type: match json["dtype"].as_str().or(json["torch_dtype"].as_str()) {
                Some("bfloat16") => Dtype::BF16,
                Some("float16") => Dtype::F16,
                _ => Dtype::F32,
            },
            tied_head: fields.flag("tie_word_embeddings")?,
            qk_norm: family == "qwen3",
            qkv_bias: attention_bias || family == "qwen2",
            output_bias: attention_bias,
            mlp_bias: family == "llama" && fields.flag("mlp_bias")?,
            family,
        })
    }
}

fn refuse_other_maths(fields: Fields) -> Result<()> {
    let quantization = &fields.json["quantization_config"];
    if !quantization.is_null() {
        let method = quantization["quant_method"].as_str().unwrap_or("quantization_config");
        let help = "use the model's f32, f16 or bf16 checkpoint";
        return Err(fields.refuse(format!("quantised weights ({method}) are not supported"), help));
    }
    if let Some(other) = fields.get::<String>("hidden_act")?.filter(|n| n != "silu" && n != "swish")
    {
        return Err(fields.refuse(format!("hidden_act {other:?} is not supported"), SUPPORTED));
    }
    if fields.get::<f64>("attention_dropout")?.is_some_and(|share| share != 0.0) {
        let help = "set it to 0 in a local copy of the model";
        return Err(fields.refuse("attention_dropout is not supported", help));
    }
    Ok(())
}

fn windows(fields: Fields, family: &str) -> Result<Vec<Option<usize>>> {
    let layers = fields.required("num_hidden_layers", Fields::size)?;
    let first_sliding = match family {
        "mistral" => 0,
        "qwen2" | "qwen3" if fields.flag("use_sliding_window")? => {
            fields.get("max_window_layers")?.unwrap_or(28)
        }
        _ => return Ok(vec![None; layers]),
    };
    let window = fields.size_or("sliding_window", Some(4096))?;
    let Some(types) = fields.get::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_sliding)).collect());
    };
    if types.len() != layers {
        return Err(fields.invalid(format!("{} layer_types for {layers} layers", types.len())));
    }
    let of_type = |name: &String| match name.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(window),
        _ => Err(fields.refuse(format!("layer type {name:?} is not supported"), SUPPORTED)),
    };
    types.iter().map(of_type).collect()
}
