// Every kernel, as one translation unit. It needs no header of the CUDA toolkit.

#include "choose_blocks.cuh"
#include "chunks.cuh"
#include "int8_factors.cuh"
#include "moves.cuh"
#include "parts.cuh"
#include "places.cuh"
#include "quantize.cuh"
#include "row_groups.cuh"

namespace in_bf16 {
using Real = bf16;
#define REAL_KERNEL(threads, name, ...) KERNEL(threads, name, __VA_ARGS__)
#include "arithmetic.cuh"
#include "int8_gemm.cuh"
#include "with_peaks.cuh"
#undef REAL_KERNEL
}  // namespace in_bf16

namespace in_f16 {
using Real = f16;
#define REAL_KERNEL(threads, name, ...) KERNEL(threads, name##_f16, __VA_ARGS__)
#include "arithmetic.cuh"
#undef REAL_KERNEL
}  // namespace in_f16
