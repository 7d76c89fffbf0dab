//! A decoder's architecture, as data. A family makes one from its config, and all else reads only this.

pub mod names;
pub mod ngrams;
pub mod prefixes;
pub mod quantization;
pub mod rope;

use std::sync::Arc;

use rpipe_devices::{DeltaHeadSizes, ExpertActivation, GateActivation, KEY_BLOCK, TopK};
use safetensors::Dtype;

use self::names::TensorNames;
use self::ngrams::Ngrams;
use self::quantization::Published;
use self::rope::{Rope, Ropes};
use crate::error::{Error, Result};

/// The architecture of a decoder-only language model.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    /// Its `model_type`.
    pub family: String,
    /// How many tokens it knows.
    pub vocabulary: usize,
    /// The longest row that it was made for.
    pub context: usize,
    /// Whether it is the text model of a multimodal one.
    pub is_multimodal: bool,
    /// How many of the last rows of its vocabulary its files lack.
    pub(crate) added_rows: usize,
    pub(crate) hidden: usize,
    pub(crate) norm_epsilon: f32,
    /// What its norms add to their weights: 1 where those are centred on zero.
    pub(crate) norm_offset: f32,
    pub(crate) embedding: Embedding,
    /// The width of each layer's own embedding of a token, if layers have those.
    pub(crate) per_layer_width: Option<usize>,
    pub(crate) ngrams: Option<Ngrams>,
    pub(crate) streams: Option<GatedStreams>,
    pub(crate) layers: Vec<Layer>,
    pub(crate) head: Head,
    pub(crate) names: TensorNames,
    /// How its files are quantised, if they are.
    pub(crate) published: Option<Published>,
    /// The type that its config says its weights have.
    pub(crate) stored_type: Dtype,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Embedding {
    /// The token whose row gets no gradient: PyTorch's `padding_idx`.
    pub pad_token: Option<u32>,
    /// What its rows are multiplied by.
    pub scale: f32,
    /// Whether that factor is first rounded to the model's type.
    pub rounds_scale: bool,
}

/// Several residual streams. Gates mix them into each sublayer's input, and share out its output. The
/// last such mix takes the place of the final norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GatedStreams {
    pub count: usize,
    /// The inner width of the two projections that make the mix's gates.
    pub rank: usize,
}

/// The final norm, and the LM head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Head {
    /// Whether its weight is the embedding.
    pub is_tied: bool,
    /// What the logits are multiplied by.
    pub scale: f32,
    /// With one, each logit `z` becomes `cap · tanh(z / cap)`.
    pub cap: Option<f32>,
    /// How many tiles it is cut into, unless that follows from its size.
    pub tiles: Option<usize>,
}

/// Two sublayers, each of which adds its output to the residual stream.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    pub norms: Norms,
    /// What each sublayer's output is multiplied by, before it is added.
    pub residual_scale: f32,
    /// Whether a stored factor multiplies the residual stream at its end.
    pub has_scalar: bool,
    /// Whether an n-gram embedding is added before it.
    pub has_ngrams: bool,
}

/// Where each sublayer has its RMS norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Norms {
    /// On its input.
    Before,
    /// On its output.
    After,
    /// On both.
    Both,
    /// Nowhere, and it adds nothing: [`GatedStreams`] do both.
    InStreams,
}

/// The sublayer through which tokens see each other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

/// Gated DeltaNet: linear attention by the gated delta rule, after a short convolution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNet {
    pub key_heads: usize,
    /// A multiple of the key heads.
    pub value_heads: usize,
    pub sizes: DeltaHeadSizes,
    /// That of the gate on its output.
    pub activation: GateActivation,
}

/// Causal attention, with grouped key and value heads.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How far back it sees, if not to the start.
    pub window: Option<usize>,
    pub rope: Option<Arc<Rope>>,
    /// What the scores are multiplied by.
    pub scale: f32,
    pub qk_norm: QkNorm,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    /// Whether each head has one more, learnt score, with no value.
    pub has_sinks: bool,
    /// Whether each query is followed by a gate, whose sigmoid multiplies that head's output.
    pub has_gate: bool,
    pub values: AttentionValues,
    pub sharing: Option<KvSharing>,
    /// What chooses the keys that each query sees, if it is sparse.
    pub indexer: Option<IndexerShape>,
}

/// Where attention's values come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AttentionValues {
    Projected,
    /// Likewise, through a norm of each head that has no weight.
    Normed,
    /// The keys' projection, through that norm.
    NormedKeys,
}

/// A layer's part in sharing keys and normed values with the others that have a window, or have none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KvSharing {
    Gives,
    /// It has no projections of its own for them.
    Reuses {
        is_last: bool,
    },
}

/// A few query heads and one key head, which score blocks of keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct IndexerShape {
    pub heads: usize,
    pub head_dim: usize,
    /// How many keys of whole blocks a query sees.
    pub budget: usize,
}

/// What is RMS-normalised of the queries and of the keys, before RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QkNorm {
    None,
    EachHead,
    WholeProjection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FeedForward {
    Dense(Mlp),
    Experts(Mixture),
}

/// `down(activation(gate(x)) · up(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mlp {
    pub inner: usize,
    pub activation: GateActivation,
    pub has_biases: bool,
}

/// A router, and the MLPs that it chooses from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mixture {
    pub experts: usize,
    pub choice: TopK,
    /// The width of one expert.
    pub inner: usize,
    /// With a clamp, gate and up are in alternate columns.
    pub activation: ExpertActivation,
    /// An expert that every token takes, weighed by a sigmoid gate of its own.
    pub shared: Option<Mlp>,
    /// An MLP beside them. It and they then have norms of their own on both sides, and the router has
    /// its own norm, and a stored factor for each expert.
    pub beside: Option<Mlp>,
    /// For timing: only so many of the experts are there, as one group.
    pub only_group: Option<usize>,
    /// In the router and in the experts.
    pub has_biases: bool,
}

impl Architecture {
    /// The same with a vocabulary that has these tokens too.
    pub fn with_tokens(self, ids: &[u32]) -> Result<Self> {
        let vocabulary = ids.iter().map(|id| *id as usize + 1).fold(self.vocabulary, usize::max);
        if vocabulary > self.vocabulary && self.per_layer_width.is_some() {
            return Err(Error::setup(
                "the model has per-layer embeddings, which cannot grow for more tokens",
                "list some of the tokenizer's unused tokens in model.add_tokens instead, such as <unused0>",
            ));
        }
        let added_rows = self.added_rows + vocabulary - self.vocabulary;
        Ok(Self { vocabulary, added_rows, ..self })
    }

    /// Whether its LM head is its embedding.
    pub fn is_tied(&self) -> bool {
        self.head.is_tied
    }

    /// Its vocabulary's size, if that is more than its files have.
    pub fn grown_vocabulary(&self) -> Option<usize> {
        (self.added_rows > 0).then_some(self.vocabulary)
    }

    /// The rows of each table in its files.
    pub(crate) fn stored_vocabulary(&self) -> usize {
        self.vocabulary - self.added_rows
    }

    /// That of each layer that has attention.
    pub(crate) fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        })
    }

    /// Its Gated DeltaNet, which is alike in every layer that has one.
    pub(crate) fn delta_net(&self) -> Option<DeltaNet> {
        self.layers.iter().find_map(|layer| match layer.mixer {
            Mixer::DeltaNet(delta_net) => Some(delta_net),
            Mixer::Attention(_) => None,
        })
    }

    /// Its MLPs, but for the experts that a router chooses.
    pub(crate) fn mlps(&self) -> impl Iterator<Item = Mlp> {
        self.layers.iter().filter_map(|layer| match layer.feed_forward {
            FeedForward::Dense(mlp) => Some(mlp),
            FeedForward::Experts(mixture) => mixture.shared.or(mixture.beside),
        })
    }

    /// Its experts, which are alike in every layer that has any.
    pub(crate) fn mixture(&self) -> Option<&Mixture> {
        self.layers.iter().find_map(|layer| match &layer.feed_forward {
            FeedForward::Experts(mixture) => Some(mixture),
            FeedForward::Dense(_) => None,
        })
    }

    /// Each distinct RoPE of its layers.
    pub(crate) fn ropes(&self) -> Ropes {
        Ropes::of(self.attentions().filter_map(|attention| attention.rope.as_ref()))
    }

    /// Whether files may hold a tensor that nothing reads: one that follows from the config, or a
    /// projection of keys or values in a layer that reuses another's.
    pub(crate) fn is_unread(&self, tensor: &str) -> bool {
        let names = &self.names.attention;
        let modules = names.qkv.iter().skip(1).chain([&names.k_norm]);
        let is_stray = |(index, layer): (usize, &Layer)| {
            matches!(&layer.mixer, Mixer::Attention(it) if it.reuses_kv())
                && modules.clone().any(|module| {
                    tensor.starts_with(&format!("{}.{module}.", self.names.layer(index)))
                })
        };
        self.names.is_derived(tensor) || self.layers.iter().enumerate().any(is_stray)
    }

    /// Whether any projection has a bias.
    pub(crate) fn has_biases(&self) -> bool {
        let has_own = |layer: &Layer| match layer.feed_forward {
            FeedForward::Dense(mlp) => mlp.has_biases,
            FeedForward::Experts(mixture) => mixture.has_biases,
        };
        self.layers.iter().any(has_own)
            || self.attentions().any(|it| it.has_qkv_bias || it.has_output_bias)
    }

    /// The width of each input and output of its projections, but for the routers' and the head's.
    pub(crate) fn projection_widths(&self) -> impl Iterator<Item = usize> {
        let inner = self.mlps().map(|mlp| mlp.inner).chain(self.mixture().map(|it| it.inner));
        let delta_net =
            self.delta_net().into_iter().flat_map(|it| [it.value_width(), it.conv_width()]);
        let attention = self.attentions().flat_map(|it| [it.query_width(), it.qkv_width()]);
        [self.hidden].into_iter().chain(inner).chain(attention).chain(delta_net)
    }
}

impl Embedding {
    /// The same, scaled by the square root of a table's `width`, as the model's type has that.
    pub fn times_root_of(self, width: usize) -> Self {
        Self { scale: (width as f64).sqrt() as f32, rounds_scale: true, ..self }
    }
}

impl DeltaNet {
    /// Added to the squared length of a query or a key.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// That of the queries, and that of the keys.
    pub fn key_width(self) -> usize {
        self.key_heads * self.sizes.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.sizes.value_dim
    }

    /// That of all three.
    pub fn conv_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

impl IndexerShape {
    /// The longest row in which every query sees all keys before it.
    pub fn longest_dense_row(self) -> usize {
        self.budget + KEY_BLOCK - 1
    }
}

impl Attention {
    pub fn reuses_kv(&self) -> bool {
        matches!(self.sharing, Some(KvSharing::Reuses { .. }))
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// That of the keys, and that of the values.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The widths of those of the queries, the keys and the values that it projects itself.
    pub fn projected_widths(&self) -> Vec<usize> {
        let narrow = match self.values {
            _ if self.reuses_kv() => 0,
            AttentionValues::NormedKeys => 1,
            AttentionValues::Projected | AttentionValues::Normed => 2,
        };
        [vec![self.query_width()], vec![self.kv_width(); narrow]].concat()
    }

    pub fn qkv_width(&self) -> usize {
        self.projected_widths().iter().sum()
    }
}
