//! Which of llama.cpp's architectures a model becomes, and what that takes for granted.

use rpipe_devices::{Clamp, GateActivation};

use crate::arch::{Architecture, DeltaNet, FeedForward, KvSharing, Layer, Mixer};
use crate::error::{Error, Result};
use crate::gguf::format::GgufValue;

/// Metadata, without the architecture's name in front of its keys.
pub(super) type ShapeKeys = Vec<(&'static str, GgufValue)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GgufTarget {
    Gemma3,
    Gemma4,
    GptOss,
    Granite,
    GraniteMoe,
    Llama,
    Mistral3,
    Olmo2,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Qwen35Moe,
    Qwen4,
    SmolLm3,
}

use GgufTarget::*;

impl GgufTarget {
    /// A multimodal model becomes its text model.
    pub fn of(arch: &Architecture) -> Result<Self> {
        let has_growth = arch
            .attentions()
            .any(|it| it.rope.as_ref().is_some_and(|it| it.query_growth().is_some()));
        let target = match arch.family.trim_end_matches("_text") {
            "gemma3" => Gemma3,
            "gemma4" | "gemma4_unified" => Gemma4,
            "gpt_oss" => GptOss,
            "granite" => Granite,
            "granitemoe" => GraniteMoe,
            "ministral3" | "mistral3" if has_growth => Mistral3,
            "llama" | "mistral" | "mistral3" | "mixtral" => Llama,
            "olmo2" | "olmo3" => Olmo2,
            "phi3" => Phi3,
            "qwen2" | "qwen2_5_vl" => Qwen2,
            "qwen3" | "qwen3_vl" => Qwen3,
            "qwen3_moe" | "qwen3_vl_moe" => Qwen3Moe,
            "qwen3_5" => Qwen35,
            "qwen3_5_moe" => Qwen35Moe,
            "qwen4_exp" | "qwen4_moe" => Qwen4,
            "smollm3" => SmolLm3,
            family => {
                return Err(Error::setup(
                    format!("llama.cpp does not run {family} models"),
                    INSTEAD,
                ));
            }
        };
        target.misfit(arch).map_or(Ok(target), |feature| Err(refusal(arch, feature)))
    }

    pub fn name(self) -> &'static str {
        match self {
            Gemma3 => "gemma3",
            Gemma4 => "gemma4",
            GptOss => "gpt-oss",
            Granite => "granite",
            GraniteMoe => "granitemoe",
            Llama => "llama",
            Mistral3 => "mistral3",
            Olmo2 => "olmo2",
            Phi3 => "phi3",
            Qwen2 => "qwen2",
            Qwen3 => "qwen3",
            Qwen3Moe => "qwen3moe",
            Qwen35 => "qwen35",
            Qwen35Moe => "qwen35moe",
            Qwen4 => "qwen4exp",
            SmolLm3 => "smollm3",
        }
    }

    /// Whether it has Llama's layers: any bias, and a factor of its own for each pair of RoPE.
    pub fn is_like_llama(self) -> bool {
        matches!(self, Llama | Mistral3 | Granite | GraniteMoe)
    }

    /// Whether its RoPE turns neighbours, rather than a head's two halves.
    pub fn turns_neighbours(self) -> bool {
        self.is_like_llama() || self == SmolLm3
    }

    /// Whether it has sliding windows. The others give the same only up to a window's length.
    pub fn slides(self) -> bool {
        matches!(self, Gemma3 | Gemma4 | GptOss | Olmo2)
    }

    /// What the model has that this cannot express.
    fn misfit(self, arch: &Architecture) -> Option<&'static str> {
        let layers = &arch.layers;
        let is_dense = |layer: &Layer| matches!(layer.feed_forward, FeedForward::Dense(_));
        let has_output_bias =
            arch.attentions().any(|it| it.has_output_bias) || arch.mlps().any(|it| it.has_biases);
        let takes_biases = self.is_like_llama() || self == GptOss;
        let is_wide = arch.attentions().any(|it| it.query_width() != arch.hidden);
        let clamp = arch.mixture().and_then(|it| it.activation.clamp());
        let has_rope = arch.attentions().map(|it| it.rope.is_some());
        let delta_net = arch.delta_net();
        let ngram_layers = Vec::from_iter(layers.iter().filter(|it| it.has_ngrams));
        let has_odd_ngrams = ngram_layers.len() > 1
            || ngram_layers.iter().any(|it| matches!(it.mixer, Mixer::Attention(_)))
            || arch.ngrams.is_some_and(|it| it.width != arch.hidden);
        let misfits = [
            (arch.attentions().next().is_none(), "no attention"),
            (
                arch.mixture().is_some() && layers.iter().any(is_dense),
                "dense layers between its experts",
            ),
            (arch.mixture().is_some_and(|it| !it.choice.is_normalized), "norm_topk_prob = false"),
            (has_output_bias && !takes_biases, "biases on its output projections"),
            (
                is_wide && matches!(self, Qwen2 | Olmo2 | Phi3),
                "heads that do not add up to its hidden size",
            ),
            (
                clamp.is_some_and(|it| it != Clamp { limit: 7.0, slope: 1.702 }),
                "another swiglu_limit than 7",
            ),
            (
                self == SmolLm3 && has_rope.zip(1..).any(|(has, at)| has == (at % 4 == 0)),
                "other layers without RoPE than every fourth",
            ),
            (
                delta_net.is_some_and(|it| it.sizes.key_dim != it.sizes.value_dim),
                "linear attention whose keys and values differ in size",
            ),
            (
                // llama.cpp also normalises DeltaNet's queries and keys with the norms' epsilon.
                delta_net.is_some() && arch.norm_epsilon != DeltaNet::LENGTH_EPSILON,
                "linear attention and another rms_norm_eps than 1e-6",
            ),
            (
                self == Qwen4
                    && delta_net.is_some_and(|it| it.activation != GateActivation::Sigmoid),
                "another output_gate_type than sigmoid",
            ),
            (
                has_odd_ngrams,
                "other n-gram embeddings than one as wide as the model, in a layer of linear attention",
            ),
            (
                !shares_from_last_two(arch),
                "keys and values that are shared by other layers than the last two that have them",
            ),
        ];
        misfits.into_iter().find(|(applies, _)| *applies).map(|(_, feature)| feature)
    }
}

/// Whether any layers that reuse keys and values take them from a sliding and then a full layer, just before.
fn shares_from_last_two(arch: &Architecture) -> bool {
    let own = Vec::from_iter(arch.attentions().filter(|it| !it.reuses_kv()));
    let gives = |at: &usize| own[*at].sharing == Some(KvSharing::Gives);
    (0..own.len())
        .filter(gives)
        .all(|at| at + 1 + usize::from(own[at].window.is_some()) == own.len())
}

const INSTEAD: &str = "use rpipe merge, and serve that folder with transformers or vLLM";

pub(super) fn refusal(arch: &Architecture, feature: &str) -> Error {
    Error::setup(format!("llama.cpp does not run a {} model with {feature}", arch.family), INSTEAD)
}
