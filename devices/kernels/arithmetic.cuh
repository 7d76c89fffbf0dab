// The kernels that compute on values stored as `Real`.
//
// `kernels.cu` includes this once for each type, so none of these files has an include guard.

#include "cached_attention.cuh"
#include "column_sums.cuh"
#include "dequantize.cuh"
#include "elementwise.cuh"
#include "gates.cuh"
#include "rms_norm.cuh"
#include "round_parts.cuh"
#include "routing.cuh"
#include "sinks.cuh"
#include "sorting.cuh"

// These take the activations of the gates.
#include "column_groups.cuh"
#include "convolution.cuh"
#include "cross_entropy.cuh"
#include "expert_glu.cuh"
#include "softmax_tiles.cuh"

// Attention builds on its tiles,
#include "tiles.cuh"
// and its kernels on its masks.
#include "attention.cuh"
#include "attention_backward.cuh"
#include "attention_forward.cuh"
// Heads that are wider than those take, and sparse attention, are left to teams of warps.
#include "teams.cuh"
#include "team_attention.cuh"
// The delta rule, the matmul and LoRA take the same tiles.
#include "delta_rule.cuh"
#include "delta_rule_backward.cuh"
#include "delta_rule_forward.cuh"
#include "gemm.cuh"
#include "lora.cuh"
