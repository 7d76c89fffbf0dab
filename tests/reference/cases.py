"""The tiny models that record.py records, with settings that exercise each one's differences."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Wrapper:
    """A multimodal model, whose `text_config` is its case's `config`."""

    # The top level of the config, with `model_type` and a tiny `vision_config`.
    config: dict[str, Any]
    # What the files have in place of these prefixes of the names in memory. The first match counts.
    prefixes: dict[str, str] = field(default_factory=dict)
    # The ends of the names of tensors that the files have with the last two dimensions swapped.
    transposed: tuple[str, ...] = ()
    # Whether config.json has the text model's keys at its top level.
    is_flat: bool = False


@dataclass
class Case:
    config: dict[str, Any]
    dtype: torch.dtype
    rank: int
    max_grad_norm: float
    schedule: str = "cosine"
    targets: str | list[str] = "all-linear"
    parameters: list[str] | None = None
    shard_size: str = "1GB"
    # Replaces keys of the saved config.json with older spellings; None removes one.
    respell: dict[str, Any] = field(default_factory=dict)
    wrapper: Wrapper | None = None
    # The shapes of more tensors for the files, which transformers does not load, such as `mtp.*`.
    extras: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # What the drawn weights are multiplied by, by the ends of their names.
    factors: dict[str, float] = field(default_factory=dict)
    # What is then added to them, likewise.
    means: dict[str, float] = field(default_factory=dict)
    # That of the B matrices of the adapter to start from.
    start_deviation: float = 0.03


def in_text_model(*modules: str) -> str:
    """PEFT's pattern for these modules of a wrapper's text model."""
    return rf"model\.language_model\..*\.({'|'.join(modules)})"


def sizes(hidden: int, inner: int, heads: int, kv_heads: int, vocab: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
OLD_PREFIXES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.": "",
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
QWEN_TOWER = {**TOWER, "depth": 1, "num_heads": 1, "out_hidden_size": 32, "spatial_merge_size": 1}
QWEN3_TOWER = {**QWEN_TOWER, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
QWEN3_VL_TEXT = {
    "num_hidden_layers": 2,
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
# Three value heads to a key head, and a state that is not square.
QWEN3_5_TEXT = {
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    # With less, the norm of a state that is still near zero magnifies rounding errors.
    "rms_norm_eps": 0.1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN3_5_TOWER = {**QWEN_TOWER, "num_position_embeddings": 4}
DELTA_NET = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
MINISTRAL3 = {
    "model_type": "ministral3",
    **sizes(32, 24, 2, 1, 99),
    "num_hidden_layers": 2,
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.4,
    },
}
# Gemma 4 does not scale its scores, so with Q norms near 1 a rounding can change what it sees.
Q_NORM = "q_norm.weight"
GEMMA4_TEXT = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 11,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 3000.0,
        },
    },
}
SLIDING, FULL = "sliding_attention", "full_attention"
# Rows are up to eight times the budget. With few heads, blocks would tie at a score of 0.
QWEN4_TEXT = {
    "vocab_size": 101,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    **QWEN3_5_TEXT,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
# Many rows have that EOS inside them.
QWEN4_MIXTURE = {
    **QWEN4_TEXT,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "eos_token_id": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 6,
}
# Qwen4 has no final norm, and would give too flat a softmax for clipping to matter.
LOUD_HEAD = {"lm_head.weight": 5.0}
# These keep the n-grams' scores away from zero. There their root is so steep that PyTorch's own
# gradient norm moves by a percent if the weights move by 1e-7. The keys' mean sets their sign.
NGRAM_MEANS = {"embed_tokens.weight": 0.7, "ngram_embedding.weight": 0.3}
STREAMS = ("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")
CASES = {
    "llama2": Case(
        {
            "model_type": "llama",
            **sizes(30, 53, 3, 3, 101),
            "num_hidden_layers": 3,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 300.0},
        },
        torch.float16,
        rank=3,
        max_grad_norm=0.0,
        schedule="linear",
        targets=["q_proj", "v_proj", "up_proj"],
        respell={
            "rope_parameters": None,
            "rope_theta": 300.0,
            "rope_scaling": {"type": "linear", "factor": 2.5},
            "head_dim": None,
            "dtype": None,
            "torch_dtype": "float16",
        },
    ),
    "llama3": Case(
        {
            "model_type": "llama",
            **sizes(40, 72, 4, 2, 131),
            "num_hidden_layers": 2,
            "head_dim": 64,
            "tie_word_embeddings": True,
            "rms_norm_eps": 0.01,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 48,
            },
        },
        torch.bfloat16,
        rank=4,
        max_grad_norm=1.0,
        shard_size="70KB",
    ),
    "mistral": Case(
        {
            "model_type": "mistral",
            **sizes(24, 56, 3, 1, 97),
            "num_hidden_layers": 2,
            "head_dim": 64,
            "sliding_window": 9,
        },
        torch.bfloat16,
        rank=5,
        max_grad_norm=0.3,
        schedule="constant",
    ),
    "qwen2": Case(
        {
            "model_type": "qwen2",
            **sizes(42, 37, 3, 1, 103),
            "num_hidden_layers": 3,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 13,
            "max_window_layers": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        torch.float32,
        rank=2,
        max_grad_norm=1.0,
        respell={"layer_types": None},
    ),
    "qwen3": Case(
        {
            "model_type": "qwen3",
            **sizes(24, 40, 2, 1, 109),
            "num_hidden_layers": 2,
            "head_dim": 128,
            "attention_bias": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 20000.0,
                "factor": 8.0,
                "original_max_position_embeddings": 32,
                "beta_fast": 4.0,
                "beta_slow": 0.5,
                "mscale": 1.0,
                "mscale_all_dim": 0.4,
                "truncate": False,
            },
        },
        torch.bfloat16,
        rank=3,
        max_grad_norm=1.0,
    ),
    # Here PEFT's "all-linear" takes the routers too, and doubles the rank of the fused gate and up.
    "qwen3_moe": Case(
        {
            "model_type": "qwen3_moe",
            **sizes(24, 40, 2, 1, 109),
            "num_hidden_layers": 3,
            "head_dim": 64,
            "mlp_only_layers": [1],
            "moe_intermediate_size": 12,
            "num_experts": 7,
            "num_experts_per_tok": 3,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
    ),
    "mixtral": Case(
        {
            "model_type": "mixtral",
            **sizes(24, 16, 2, 1, 101),
            "num_hidden_layers": 2,
            "head_dim": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
        },
        torch.bfloat16,
        rank=3,
        max_grad_norm=1.0,
        targets=["v_proj"],
        parameters=EXPERTS[:1],
    ),
    "gpt_oss": Case(
        {
            "model_type": "gpt_oss",
            **sizes(24, 17, 2, 1, 103),
            "num_hidden_layers": 2,
            "sliding_window": 7,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
        },
        torch.bfloat16,
        rank=3,
        max_grad_norm=1.0,
        targets=["q_proj", "k_proj", "v_proj", "o_proj"],
        parameters=EXPERTS,
    ),
    "smollm3": Case(
        {
            "model_type": "smollm3",
            **sizes(32, 40, 2, 1, 101),
            "num_hidden_layers": 3,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 11,
            "pad_token_id": None,
        },
        torch.bfloat16,
        rank=3,
        max_grad_norm=1.0,
        respell={"no_rope_layers": None, "layer_types": None},
    ),
    "granite": Case(
        {
            "model_type": "granite",
            **sizes(32, 48, 2, 1, 107),
            "num_hidden_layers": 2,
            "tie_word_embeddings": True,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.4,
            "residual_multiplier": 0.6,
            "logits_scaling": 0.7,
        },
        torch.bfloat16,
        rank=3,
        max_grad_norm=1.0,
    ),
    "granitemoe": Case(
        {
            "model_type": "granitemoe",
            **sizes(32, 16, 2, 1, 107),
            "num_hidden_layers": 2,
            "num_local_experts": 4,
            "num_experts_per_tok": 3,
            "tie_word_embeddings": True,
            "embedding_multiplier": 1.5,
            "attention_multiplier": 0.4,
            "residual_multiplier": 0.6,
            "logits_scaling": 0.7,
        },
        torch.bfloat16,
        rank=1,
        max_grad_norm=1.0,
        targets=["q_proj", "k_proj", "v_proj", "o_proj"],
        parameters=[name.replace("mlp", "block_sparse_moe") for name in EXPERTS],
    ),
    "olmo2": Case(
        {"model_type": "olmo2", **sizes(32, 48, 2, 1, 99), "num_hidden_layers": 2},
        torch.bfloat16,
        rank=3,
        max_grad_norm=1.0,
    ),
    "olmo3": Case(
        {
            "model_type": "olmo3",
            **sizes(32, 56, 2, 1, 103),
            "num_hidden_layers": 3,
            "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=["k_proj", "down_proj"],
        respell={
            "rope_parameters": None,
            "rope_theta": 300.0,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    # Heads of 48, of which 36 values turn. Some rows are longer than 32, and take the long factors.
    "phi3": Case(
        {
            "model_type": "phi3",
            **sizes(48, 24, 1, 1, 97),
            "num_hidden_layers": 2,
            "sliding_window": 40,
            "pad_token_id": None,
            "original_max_position_embeddings": 32,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1000.0,
                "partial_rotary_factor": 0.75,
                "short_factor": [1 + pair / 16 for pair in range(18)],
                "long_factor": [2 + pair / 2 for pair in range(18)],
            },
        },
        torch.bfloat16,
        rank=3,
        max_grad_norm=1.0,
    ),
    # Most rows are longer than 16, where the queries start to grow.
    "ministral3": Case(MINISTRAL3, torch.bfloat16, rank=3, max_grad_norm=1.0),
    # Tied by the wrapper's default alone, as its text_config says otherwise.
    "mistral3": Case(
        MINISTRAL3,
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "k_proj", "down_proj"),
        respell={"tie_word_embeddings": None},
        wrapper=Wrapper(
            {
                "model_type": "mistral3",
                "image_token_index": 98,
                "vision_config": {
                    "model_type": "pixtral",
                    **TOWER,
                    "num_hidden_layers": 1,
                    "num_attention_heads": 1,
                    "head_dim": 8,
                    "image_size": 4,
                },
            },
            prefixes=OLD_PREFIXES,
        ),
    ),
    "qwen2_5_vl": Case(
        {
            **sizes(32, 24, 2, 1, 101),
            "num_hidden_layers": 2,
            "use_sliding_window": True,
            "sliding_window": 13,
            "max_window_layers": 1,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"),
        respell={
            "rope_parameters": None,
            # With the default of 1e6, the slow pairs of the keys' bias get only rounding noise.
            "rope_theta": 300.0,
            "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
            "rms_norm_eps": None,
            "layer_types": None,
        },
        wrapper=Wrapper(
            {
                "model_type": "qwen2_5_vl",
                "vision_config": {**QWEN_TOWER, "fullatt_block_indexes": [0]},
            },
            prefixes={"model.language_model.": "model.", "model.visual.": "visual."},
            is_flat=True,
        ),
    ),
    "qwen3_vl": Case(
        {**sizes(32, 24, 2, 1, 101), **QWEN3_VL_TEXT},
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj"),
        wrapper=Wrapper(
            {"model_type": "qwen3_vl", "tie_word_embeddings": True, "vision_config": QWEN3_TOWER}
        ),
    ),
    "qwen3_vl_moe": Case(
        {
            **sizes(32, 24, 2, 1, 101),
            **QWEN3_VL_TEXT,
            "mlp_only_layers": [0],
            # With less, bf16 moves the gradient norm of a full fine-tune by a tenth.
            "rms_norm_eps": 0.05,
            "moe_intermediate_size": 12,
            "num_experts": 4,
            "num_experts_per_tok": 2,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "v_proj"),
        parameters=EXPERTS,
        wrapper=Wrapper(
            {"model_type": "qwen3_vl_moe", "vision_config": QWEN3_TOWER}, transposed=tuple(EXPERTS)
        ),
    ),
    "qwen3_5": Case(
        {
            **sizes(32, 24, 2, 1, 101),
            **QWEN3_5_TEXT,
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "k_proj", "v_proj", "o_proj", *DELTA_NET, *MLP),
        wrapper=Wrapper(
            {"model_type": "qwen3_5", "tie_word_embeddings": True, "vision_config": QWEN3_5_TOWER}
        ),
        extras={"mtp.fc.weight": (2, 3)},
    ),
    "qwen3_5_moe": Case(
        {
            "vocab_size": 101,
            "hidden_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            **QWEN3_5_TEXT,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 16,
            "moe_intermediate_size": 12,
            "shared_expert_intermediate_size": 20,
            "num_experts": 4,
            # The last choice, which a rounding may change, then has little weight.
            "num_experts_per_tok": 3,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model(
            "q_proj", "in_proj_a", "out_proj", "shared_expert_gate", r"shared_expert\.\w+_proj"
        ),
        parameters=EXPERTS,
        wrapper=Wrapper({"model_type": "qwen3_5_moe", "vision_config": QWEN3_5_TOWER}),
        extras={"mtp.layers.0.mlp.experts.0.up_proj.weight": (2, 3)},
    ),
    # With the keys of the published configs, and their heads of 256.
    "gemma3_text": Case(
        {
            "model_type": "gemma3_text",
            **sizes(20, 24, 1, 1, 103),
            "num_hidden_layers": 2,
            "query_pre_attn_scalar": 400,
            "sliding_window": 9,
        },
        torch.bfloat16,
        rank=1,
        max_grad_norm=1.0,
        respell={
            "rope_parameters": None,
            "layer_types": None,
            "_sliding_window_pattern": None,
            "sliding_window_pattern": 2,
            "rope_theta": 3000.0,
            "rope_local_base_freq": 200.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma3": Case(
        {
            **sizes(32, 48, 2, 1, 103),
            "num_hidden_layers": 2,
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "sliding_window": 11,
            "layer_types": ["full_attention", "sliding_attention"],
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "k_proj", "v_proj", "o_proj", *MLP),
        wrapper=Wrapper(
            {
                "model_type": "gemma3",
                "image_token_index": 102,
                "mm_tokens_per_image": 4,
                "vision_config": {
                    **TOWER,
                    "num_hidden_layers": 1,
                    "num_attention_heads": 1,
                    "image_size": 4,
                    "vision_use_head": False,
                },
            },
            prefixes=OLD_PREFIXES,
        ),
    ),
    # As E2B and E4B: two layers reuse the first's keys and values, and one the second's.
    "gemma4": Case(
        {
            **sizes(32, 16, 2, 1, 103),
            **GEMMA4_TEXT,
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 103,
            # With less, its many norms of small outputs magnify bf16's roundings to a fifth.
            "rms_norm_eps": 0.3,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=r"model\.language_model\..*(_proj|_projection|_gate)",
        wrapper=Wrapper(
            {
                "model_type": "gemma4",
                "vision_config": {
                    **TOWER,
                    "num_hidden_layers": 1,
                    "num_attention_heads": 1,
                    "num_key_value_heads": 1,
                    "head_dim": 8,
                    "position_embedding_size": 4,
                },
            }
        ),
        factors={Q_NORM: 0.2},
    ),
    # As 26B-A4B, whose full layers have fewer key heads.
    "gemma4_text": Case(
        {
            "model_type": "gemma4_text",
            **sizes(32, 24, 2, 2, 103),
            **GEMMA4_TEXT,
            "num_hidden_layers": 2,
            "layer_types": [SLIDING, FULL],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 3,
            "moe_intermediate_size": 12,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=r".*\.(self_attn\.[qkv]_proj|mlp\.\w+_proj|router\.proj)",
        parameters=[name.removeprefix("mlp.") for name in EXPERTS],
        factors={Q_NORM: 0.2},
    ),
    # With the class's defaults, and so with heads of 256 and 512.
    "gemma4_unified": Case(
        {
            **sizes(16, 24, 1, 1, 103),
            "num_hidden_layers": 3,
            "sliding_window": 9,
            "attention_k_eq_v": True,
            "final_logit_softcapping": 30.0,
            "rms_norm_eps": 0.1,
        },
        torch.bfloat16,
        rank=1,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "k_proj", "v_proj", "o_proj", *MLP),
        wrapper=Wrapper(
            {
                "model_type": "gemma4_unified",
                "vision_config": {
                    "patch_size": 2,
                    "pooling_kernel_size": 1,
                    "mm_embed_dim": 8,
                    "mm_posemb_size": 4,
                    "output_proj_dims": 8,
                },
            }
        ),
        factors={Q_NORM: 0.05},
    ),
    "qwen4": Case(
        {
            **QWEN4_TEXT,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "layer_types": ["indexed_attention", "linear_attention"],
            "hc_count": 2,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=r"model\.language_model\..*(_proj|_proj_\w+|_weight|_weight_\w+)",
        wrapper=Wrapper({"model_type": "qwen4", "vision_config": QWEN3_5_TOWER}),
        factors=LOUD_HEAD,
        start_deviation=0.1,
    ),
    "qwen4_moe": Case(
        {
            **QWEN4_MIXTURE,
            "num_hidden_layers": 2,
            "layer_types": ["full_attention", "linear_attention"],
            "ple_layer_ids": [2],
            "output_gate_type": "sigmoid",
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=in_text_model("q_proj", "v_proj", "out_proj", "key_proj", "value_proj", *STREAMS),
        parameters=EXPERTS,
        wrapper=Wrapper({"model_type": "qwen4_moe", "vision_config": QWEN3_5_TOWER}),
        extras={"mtp.fc_hidden.weight": (2, 3)},
        means=NGRAM_MEANS | {"key_proj.weight": 0.1},
        factors=LOUD_HEAD,
        start_deviation=0.1,
    ),
    # With two tables, each in shards.
    "qwen4_exp_text": Case(
        {
            "model_type": "qwen4_exp_text",
            **QWEN4_MIXTURE,
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "linear_attention", "indexed_attention"],
            "ple_layer_ids": [1, 2],
            "ple_embed_dim": 16,
            "split_ngram_parts": 3,
            "hc_count": 2,
            "norm_topk_prob": False,
        },
        torch.bfloat16,
        rank=2,
        max_grad_norm=1.0,
        targets=["in_proj_qkv", "k_proj", "o_proj", "value_proj"],
        means=NGRAM_MEANS | {"key_proj.weight": -0.2},
        factors=LOUD_HEAD,
        start_deviation=0.1,
    ),
}
