//! Llama's names, with the usual ones of the parts that it lacks, and what can be told from a name alone.

use crate::arch::names::{
    AttentionNames, BesideNames, DeltaNetNames, ExpertNames, MlpNames, NgramNames, NormNames,
    PerLayerNames, StreamNames, TensorNames,
};
use crate::arch::prefixes::Prefixes;
use crate::error::Error;

pub(super) const LLAMA: TensorNames = TensorNames {
    embedding: "model.embed_tokens.weight",
    layers: "model.layers",
    final_norm: "model.norm",
    head: "lm_head.weight",
    mixer_norms: NormNames { before: "input_layernorm", after: "post_attention_layernorm" },
    feed_forward_norms: NormNames {
        before: "post_attention_layernorm",
        after: "post_feedforward_layernorm",
    },
    delta_net: DeltaNetNames {
        qkv: "linear_attn.in_proj_qkv",
        z: "linear_attn.in_proj_z",
        b: "linear_attn.in_proj_b",
        a: "linear_attn.in_proj_a",
        convolution: "linear_attn.conv1d",
        norm: "linear_attn.norm",
        output: "linear_attn.out_proj",
        a_log: "linear_attn.A_log",
        dt_bias: "linear_attn.dt_bias",
    },
    attention: AttentionNames {
        qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        output: "self_attn.o_proj",
        q_norm: "self_attn.q_norm",
        k_norm: "self_attn.k_norm",
        sinks: "self_attn.sinks",
        indexer: "self_attn.indexer",
        indexer_qk: "index_qk_proj",
        indexer_q_norm: "q_layernorm",
        indexer_k_norm: "k_layernorm",
    },
    mlp: MlpNames { gate_up: &["mlp.gate_proj", "mlp.up_proj"], down: "mlp.down_proj" },
    experts: ExpertNames {
        router: "mlp.gate",
        router_apart: None,
        stacked: "mlp.experts",
        stacked_gate_up: GATE_UP,
        stacked_down: DOWN,
        is_transposed: false,
        may_be_stored_transposed: false,
        apart: "mlp.experts",
        each: MlpNames { gate_up: &["gate_proj", "up_proj"], down: DOWN },
        shared: MlpNames {
            gate_up: &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
            down: "mlp.shared_expert.down_proj",
        },
        shared_gate: "mlp.shared_expert_gate",
    },
    beside: BesideNames {
        expert_norms: NormNames {
            before: "pre_feedforward_layernorm_2",
            after: "post_feedforward_layernorm_2",
        },
        mlp_output_norm: "post_feedforward_layernorm_1",
        router_scale: "router.scale",
        expert_scales: "router.per_expert_scale",
    },
    per_layer: PerLayerNames {
        table: "embed_tokens_per_layer",
        model_projection: "per_layer_model_projection",
        projection_norm: "per_layer_projection_norm",
        gate: "per_layer_input_gate",
        output: "per_layer_projection",
        output_norm: "post_per_layer_input_norm",
    },
    streams: StreamNames {
        before_mixer: "attn_hyper_connection",
        before_feed_forward: "mlp_hyper_connection",
        before_head: "hyper_connection_mixer",
        norm: "hc_norm",
        down: "input_mix_weight_down",
        up: "input_mix_weight_up",
        inject: "block_inject_weight",
    },
    ngrams: NgramNames {
        key: "ple.key_proj",
        value: "ple.value_proj",
        key_norm: "ple.norm_key",
        query_norm: "ple.norm_query",
        convolution_norm: "ple.norm_conv",
        convolution: "ple.conv1d",
        table: "ple.ple_embedding.ngram_embedding",
        shard: "shard_",
        multipliers: "ple.ple_embedding.layer_multipliers",
        sizes: "ple.ple_embedding.ngram_heads_vocab_sizes",
        offsets: "ple.ple_embedding.ngram_heads_offsets",
    },
    layer_scalar: "layer_scalar",
    derived: &["rotary_emb.inv_freq"],
    prefixes: &[],
    carried: &[],
    stored_ends: &[],
};

/// A multimodal class's own, in memory.
pub(super) const WRAPPED: Prefixes =
    Prefixes { decoder: "model.language_model.", head: "lm_head." };
/// A text-only class's, and those of Qwen2.5-VL's files.
pub(super) const TEXT_ONLY: Prefixes = Prefixes { decoder: "model.", head: "lm_head." };
/// Those of files from when a wrapper held a whole causal language model.
pub(super) const OLD: Prefixes =
    Prefixes { decoder: "language_model.model.", head: "language_model.lm_head." };

// Recipes and PEFT's configs name modules with no model at hand, so these hold in every family.

/// The last names of the two tables' modules.
pub(crate) const EMBEDDING_MODULE: &str = "embed_tokens";
pub(crate) const HEAD_MODULE: &str = "lm_head";
/// The last names of the experts' two stacked parameters.
pub(crate) const GATE_UP: &str = "gate_up_proj";
pub(crate) const DOWN: &str = "down_proj";
/// PEFT's pattern for the first.
pub(crate) const GATE_UP_PATTERN: &str = r".*\.gate_up_proj";
/// A part of the name of everything of an expert.
pub(crate) const IN_EXPERTS: &str = ".experts.";
/// Attention's projections, as a recipe lists them.
pub(crate) const ATTENTION_MODULES: &str = r#"["q_proj", "k_proj", "v_proj", "o_proj"]"#;

/// Whether the last parts of `module` are `name`.
pub(crate) fn ends_with(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|front| front.is_empty() || front.ends_with('.'))
}

pub(crate) fn last_part(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

/// The module of a router that is an `nn.Linear`.
pub(super) const LINEAR_ROUTER: &str = "router.proj";

/// Whether a projection gets an adapter only if it is asked for by name.
pub(crate) fn is_adapted_only_by_name(module: &str) -> bool {
    is_router(module)
        || module == HEAD_MODULE
        || ends_with(module, LINEAR_ROUTER)
        || ends_with(module, LLAMA.attention.indexer_qk)
}

/// Whether it is a router whose weight is a bare parameter.
pub(crate) fn is_router(module: &str) -> bool {
    ["mlp.gate", "mlp.router", "block_sparse_moe.router"].iter().any(|name| ends_with(module, name))
}

/// Whether it is the module that holds a layer's stacked experts.
pub(crate) fn holds_experts(module: &str) -> bool {
    ends_with(module, "experts")
}

/// Whether it is of one expert alone.
pub(crate) fn is_one_expert(module: &str) -> bool {
    module.split_once(IN_EXPERTS).is_some_and(|(_, rest)| rest.starts_with(char::is_numeric))
}

/// The name of a module within its layer, if it is in the feed-forward sublayer.
pub(crate) fn within_feed_forward(module: &str) -> Option<&str> {
    let start = [".mlp.", ".block_sparse_moe.", IN_EXPERTS].iter().find_map(|it| module.find(it));
    start.map(|at| &module[at + 1..])
}

/// The names that the halves of the experts' [`GATE_UP`] would have in an MLP.
pub(crate) fn unfused_names(module: &str) -> Option<Vec<String>> {
    let front = module.strip_suffix(GATE_UP).filter(|front| front.ends_with(IN_EXPERTS))?;
    Some(LLAMA.experts.each.gate_up.iter().map(|last| format!("{front}{last}")).collect())
}

/// Whether it is the weight of a norm, or another factor that starts as 1.
pub(crate) fn is_norm_weight(tensor: &str) -> bool {
    let factors = [LLAMA.layer_scalar, LLAMA.beside.router_scale, LLAMA.beside.expert_scales];
    tensor.strip_suffix(".weight").is_some_and(|module| last_part(module).contains("norm"))
        || factors.iter().any(|name| ends_with(tensor, name))
}

/// Whether transformers' `Trainer` spares a vector from weight decay.
pub(crate) fn is_spared_decay(tensor: &str) -> bool {
    ["bias", "layernorm", ".norm.", "_norm."].iter().any(|word| tensor.contains(word))
}

/// Why a checkpoint with this tensor cannot be read, and the cure, if it is in a known foreign layout.
pub(crate) fn foreign_layout(tensor: &str) -> Option<Error> {
    tensor.contains(".experts.gate_up_projs.").then(|| {
        Error::setup(
            "the checkpoint has gpt-oss's experts in Unsloth's layout, which is not supported",
            "use the original checkpoint, such as openai/gpt-oss-20b, whose MXFP4 is as small",
        )
    })
}
