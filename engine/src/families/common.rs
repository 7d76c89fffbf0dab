//! The keys that all families share, and the Llama-like parts that a family starts from.

use rpipe_devices::{ExpertActivation, GateActivation, TopK};
use safetensors::Dtype;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::config::Config;
use super::names::LLAMA;
use super::rope::{self, RopeKeys};
use crate::arch::{
    Architecture, Attention, AttentionValues, Embedding, FeedForward, Head, KvSharing, Layer,
    Mixer, Mixture, Mlp, Norms, QkNorm,
};
use crate::error::Result;

/// More than any model has, and few enough that a wrong config cannot exhaust the memory.
const MOST_EXPERTS: usize = 1 << 17;

/// What a family's config class in transformers takes for absent keys.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    /// With none, there is one for each head.
    pub kv_heads: Option<usize>,
    /// With none, the heads share out the hidden size.
    pub head_dim: Option<usize>,
    pub context: usize,
    pub norm_epsilon: f64,
    pub rope_theta: f64,
    pub activation: GateActivation,
    pub is_tied: bool,
    pub pad_token: Option<i64>,
}

impl Defaults {
    pub const LLAMA: Self = Self {
        kv_heads: None,
        head_dim: None,
        context: 2048,
        norm_epsilon: 1e-6,
        rope_theta: 1e4,
        activation: GateActivation::Silu,
        is_tied: false,
        pad_token: None,
    };
}

pub(super) struct Common<'a> {
    config: Config<'a>,
    defaults: Defaults,
    pub layers: usize,
    hidden: usize,
    context: usize,
}

impl<'a> Common<'a> {
    pub fn read(config: Config<'a>, defaults: Defaults) -> Result<Self> {
        refuse_other_maths(config, defaults.activation)?;
        Ok(Self {
            config,
            defaults,
            hidden: config.required("hidden_size", Config::size)?,
            layers: config.required("num_hidden_layers", Config::size)?,
            context: config.size("max_position_embeddings")?.unwrap_or(defaults.context),
        })
    }

    /// Over the whole row, with RoPE, and with no norm or bias.
    pub fn attention(&self) -> Result<Attention> {
        self.attention_with(self.rope_keys()?)
    }

    /// Where a model with one RoPE has its keys.
    pub fn rope_keys(&self) -> Result<RopeKeys<'a>> {
        Ok(RopeKeys {
            parameters: rope::parameters(self.config)?,
            theta: self.config.positive("rope_theta")?.unwrap_or(self.defaults.rope_theta),
            context: self.context,
            original_context: None,
            partial_share: None,
        })
    }

    /// As [`Common::attention`], with the RoPE of these keys.
    pub fn attention_with(&self, rope: RopeKeys) -> Result<Attention> {
        let Self { config, defaults, .. } = *self;
        let heads = config.required("num_attention_heads", Config::size)?;
        let kv_heads = config.size_or("num_key_value_heads", defaults.kv_heads)?.unwrap_or(heads);
        let head_dim =
            config.size("head_dim")?.or(defaults.head_dim).unwrap_or(self.hidden / heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(config.invalid(format!("{heads} heads cannot share {kv_heads} key heads")));
        }
        if head_dim == 0 || head_dim % 2 == 1 || heads * head_dim > 1 << 24 {
            return Err(config.invalid(format!("{heads} heads cannot be of size {head_dim}")));
        }
        Ok(Attention {
            heads,
            kv_heads,
            head_dim,
            window: None,
            rope: Some(rope.read(config, head_dim)?),
            scale: rpipe_devices::AttentionOperands::usual_scale(head_dim),
            qk_norm: QkNorm::None,
            has_qkv_bias: false,
            has_output_bias: false,
            has_sinks: false,
            has_gate: false,
            values: AttentionValues::Projected,
            sharing: None,
            indexer: None,
        })
    }

    /// `attention`, with a bias on every projection if `attention_bias` says so.
    pub fn with_bias_key(&self, attention: Attention) -> Result<Attention> {
        let has_biases = self.config.flag("attention_bias")?;
        Ok(Attention { has_qkv_bias: has_biases, has_output_bias: has_biases, ..attention })
    }

    /// With no bias.
    pub fn mlp(&self) -> Result<Mlp> {
        self.mlp_of("intermediate_size")
    }

    /// The same, of the width that `key` gives.
    pub fn mlp_of(&self, key: &str) -> Result<Mlp> {
        Ok(Mlp {
            inner: self.config.required(key, Config::size)?,
            activation: self.defaults.activation,
            has_biases: false,
        })
    }

    /// MLPs with no bias, of the width that `inner_key` gives, whose chosen weights add up to 1.
    pub fn mixture(&self, inner_key: &str) -> Result<Mixture> {
        self.mixture_of(inner_key, "num_experts_per_tok")
    }

    /// The same, of which a token chooses as many as `count_key` gives.
    pub fn mixture_of(&self, inner_key: &str, count_key: &str) -> Result<Mixture> {
        let Self { config, layers, .. } = *self;
        if config.flag("output_router_logits")? {
            let problem = "output_router_logits adds a balancing loss, which is not supported";
            return Err(config.refuse(problem, "set it to false in a local copy of the model"));
        }
        let key =
            if config.json["num_experts"].is_null() { "num_local_experts" } else { "num_experts" };
        let experts = config.required(key, Config::size)?;
        let count = config.required(count_key, Config::size)?;
        if count > experts || experts * layers > MOST_EXPERTS {
            let problem =
                format!("{layers} layers cannot each choose {count} of {experts} experts");
            return Err(config.invalid(problem));
        }
        let choice = TopK { count, is_normalized: true };
        let inner = config.required(inner_key, Config::size)?;
        Ok(Mixture {
            experts,
            choice,
            inner,
            activation: match self.defaults.activation {
                GateActivation::GeluTanh => ExpertActivation::GeluTanh,
                _ => ExpertActivation::Silu,
            },
            shared: None,
            beside: None,
            only_group: None,
            has_biases: false,
        })
    }

    /// A list with an item for each layer, if the config has it.
    pub fn each_layer<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        match self.config.get::<Vec<T>>(key)? {
            Some(items) if items.len() != self.layers => Err(self.config.invalid(format!(
                "{} {key} for {} layers",
                items.len(),
                self.layers
            ))),
            items => Ok(items),
        }
    }

    /// For each layer, whether it has a sliding window: as `layer_types` has it, or else `by_default`.
    pub fn sliding(&self, by_default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        self.layers_of_type("sliding_attention", by_default)
    }

    /// For each layer, whether it is of this type rather than of full attention, likewise.
    pub fn layers_of_type(
        &self,
        other: &str,
        by_default: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let Some(types) = self.each_layer::<String>("layer_types")? else {
            return Ok((0..self.layers).map(by_default).collect());
        };
        let is_other = |name: &String| match name.as_str() {
            "full_attention" => Ok(false),
            _ if name == other => Ok(true),
            _ => Err(self.config.unsupported(format!("layer type {name:?}"))),
        };
        types.iter().map(is_other).collect()
    }

    /// `attention` for each layer, with the config's `sliding_window` or else `window` in those that slide.
    pub fn windowed(
        &self,
        attention: Attention,
        window: Option<usize>,
        slides_by_default: impl Fn(usize) -> bool,
    ) -> Result<Vec<Attention>> {
        let window = self.config.size_or("sliding_window", window)?;
        let own =
            |slides: bool| Attention { window: window.filter(|_| slides), ..attention.clone() };
        Ok(self.sliding(slides_by_default)?.into_iter().map(own).collect())
    }

    /// Each layer's attention, where full and sliding layers have a RoPE each. Unless the config says
    /// otherwise, the last of every `period` layers is full, and the others have `sliding_theta`.
    pub fn attention_by_type(&self, period: usize, sliding_theta: f64) -> Result<Vec<Attention>> {
        let config = self.config;
        let by_type = config.inside("rope_parameters");
        // Older configs have `rope_scaling` and `rope_theta`, which are for the full layers alone.
        let keys = self.rope_keys()?;
        let mut merged = by_type.get::<Map<_, _>>("full_attention")?.unwrap_or_default();
        merged.extend(config.get::<Map<_, _>>("rope_scaling")?.unwrap_or_default());
        let full = RopeKeys { parameters: Config { json: &merged.into(), ..config }, ..keys };
        let sliding = RopeKeys {
            parameters: by_type.inside("sliding_attention"),
            theta: sliding_theta,
            ..full
        };
        let full = self.with_bias_key(self.attention_with(full)?)?;
        let sliding = Attention {
            window: config.size_or("sliding_window", Some(4096))?,
            ..self.with_bias_key(self.attention_with(sliding)?)?
        };
        let slides = self.sliding(|layer| !(layer + 1).is_multiple_of(period))?;
        Ok(slides.into_iter().map(|slides| if slides { &sliding } else { &full }.clone()).collect())
    }

    /// A model of these layers, with Llama's names.
    pub fn decoder(&self, layers: impl IntoIterator<Item = Layer>) -> Result<Architecture> {
        let Self { config, defaults, hidden, context, .. } = *self;
        let vocabulary = config.required("vocab_size", Config::size)?;
        // As in PyTorch, a negative index counts from the end.
        let from_start = |id: i64| if id < 0 { id + vocabulary as i64 } else { id };
        let pad_token = config
            .json
            .get("pad_token_id")
            .map_or(defaults.pad_token, Value::as_i64)
            .map(from_start);
        Ok(Architecture {
            family: config.required("model_type", Config::get)?,
            vocabulary,
            context,
            is_multimodal: false,
            added_rows: 0,
            hidden,
            norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(defaults.norm_epsilon) as f32,
            norm_offset: 0.0,
            embedding: Embedding {
                pad_token: pad_token.and_then(|id| id.try_into().ok()),
                rounds_scale: false,
                scale: 1.0,
            },
            per_layer_width: None,
            ngrams: None,
            streams: None,
            layers: layers.into_iter().collect(),
            head: Head {
                is_tied: config.get("tie_word_embeddings")?.unwrap_or(defaults.is_tied),
                tiles: None,
                cap: None,
                scale: 1.0,
            },
            names: LLAMA,
            published: None,
            stored_type: match config.json["dtype"].as_str().or(config.json["torch_dtype"].as_str())
            {
                Some("bfloat16") => Dtype::BF16,
                Some("float16") => Dtype::F16,
                _ => Dtype::F32,
            },
        })
    }
}

impl Layer {
    /// As in Llama.
    pub(super) fn dense(attention: Attention, mlp: Mlp) -> Self {
        Self::of(attention, FeedForward::Dense(mlp))
    }

    pub(super) fn of(attention: Attention, feed_forward: FeedForward) -> Self {
        Self::with_mixer(Mixer::Attention(attention), feed_forward)
    }

    pub(super) fn with_mixer(mixer: Mixer, feed_forward: FeedForward) -> Self {
        Self {
            mixer,
            feed_forward,
            norms: Norms::Before,
            residual_scale: 1.0,
            has_scalar: false,
            has_ngrams: false,
        }
    }
}

fn refuse_other_maths(config: Config, activation: GateActivation) -> Result<()> {
    let (key, spellings) = match activation {
        GateActivation::GeluTanh => ("hidden_activation", ["gelu_pytorch_tanh", "gelu_new"]),
        _ => ("hidden_act", ["silu", "swish"]),
    };
    if let Some(other) = config.get::<String>(key)?.filter(|name| !spellings.contains(&&**name)) {
        return Err(config.unsupported(format!("{key} {other:?}")));
    }
    let looks_ahead = &config.json["use_bidirectional_attention"];
    if config.get("is_causal")? == Some(false) || looks_ahead == true || looks_ahead == "all" {
        let help =
            "use a causal language model; this one is an encoder, such as an embedding model";
        return Err(
            config.refuse("its attention is not causal (is_causal), which is not supported", help)
        );
    }
    for key in ["attention_dropout", "router_jitter_noise", "resid_pdrop"] {
        if config.get::<f64>(key)?.is_some_and(|share| share != 0.0) {
            let help = "set it to 0 in a local copy of the model";
            return Err(config.refuse(format!("{key} is not supported"), help));
        }
    }
    Ok(())
}

/// The last layers reuse the keys and values of the last layer of their kind that comes before them all.
pub(super) fn share_keys_and_values(config: Config, attentions: &mut [Attention]) -> Result<()> {
    let count = config.get::<usize>("num_kv_shared_layers")?.unwrap_or(0);
    let (earlier, last) = attentions.split_at_mut(attentions.len().saturating_sub(count));
    for reader in last.iter_mut().rev() {
        let shape = |it: &Attention| (it.kv_heads, it.head_dim);
        let giver = earlier.iter_mut().rfind(|it| it.window == reader.window);
        let Some(giver) = giver.filter(|it| shape(it) == shape(reader)) else {
            let problem =
                format!("not all of the last {count} layers have one to take their keys from");
            let help =
                "use a model that runs by itself; an assistant takes its keys from another model";
            return Err(config.refuse(problem, help));
        };
        reader.sharing = Some(KvSharing::Reuses { is_last: giver.sharing.is_none() });
        giver.sharing = Some(KvSharing::Gives);
    }
    Ok(())
}
