// The host's version of the kernels' `ptx.cuh`, and the few built-in names of CUDA that they use.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>

#include "emulator.h"
#include "formats.h"
#include "ptx.cuh"
#include "sampling.h"
#include "shared.h"
#include "traffic.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define KERNEL(threads, name, ...)                                            \
    static void name(__VA_ARGS__);                                            \
    static const bool name##_enrolled = standin::enrol(#name, threads, name); \
    static void name(__VA_ARGS__)

static constexpr const standin::Index& threadIdx = standin::thread_index;
static constexpr const standin::Index& blockIdx = standin::block_index;
static constexpr const standin::Index& gridDim = standin::grid_size;

using std::max;
using std::min;

// Accesses are told apart by the place in the kernel that makes them.
#define ACCESS __attribute__((always_inline)) inline
#define RECORD(space, address, bytes) \
    if (standin::traffic::counted)    \
    standin::traffic::record(standin::traffic::Space::space, u64(address), bytes)

template <typename T>
ACCESS T load(const T* from) {
    RECORD(GLOBAL, from, sizeof(T));
    T value;
    standin::load_global(&value, from, sizeof value);
    return value;
}

template <typename T>
ACCESS void store(T* to, T value) {
    RECORD(GLOBAL, to, sizeof(T));
    standin::store_global(to, &value, sizeof value);
}

template <int BYTES>
u32 shared_memory() {
    return standin::shared::declare(BYTES);
}

template <typename T>
ACCESS T load_shared(u32 from) {
    RECORD(SHARED, from, sizeof(T));
    T value;
    standin::shared::read(threadIdx.x, &value, from, sizeof value);
    return value;
}

template <typename T>
ACCESS void store_shared(u32 to, T value) {
    RECORD(SHARED, to, sizeof(T));
    standin::shared::write(threadIdx.x, to, &value, sizeof value);
}

ACCESS void copy_async(u32 to, const void* from, bool present) {
    RECORD(SHARED, to, sizeof(Packed));
    if (present && standin::traffic::counted) {
        RECORD(GLOBAL, from, sizeof(Packed));
        standin::traffic::start_copy();
    }
    standin::shared::start_copy(threadIdx.x, to, present ? from : nullptr);
}

inline void await_copies() {
    if (standin::traffic::counted) standin::traffic::await_copies();
    standin::shared::land_copies(threadIdx.x);
}

inline void commit_copies() { standin::shared::commit_copies(threadIdx.x); }

template <int LOTS>
void await_copies_but_last() {
    if (standin::traffic::counted) standin::traffic::await_copies();
    standin::shared::land_copies_but_last(threadIdx.x, LOTS);
}

inline void load_matrices(u32 (&to)[4], u32 row) {
    standin::running->given[0] = row;
    standin::meet(standin::collective_load_matrices, to);
}

inline void load_matrices_transposed(u32 (&to)[4], u32 row) {
    standin::running->given[0] = row;
    standin::meet(standin::collective_load_matrices_transposed, to);
}

template <typename T, typename Sum>
void mma(Sum (&sum)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    u32* const given = standin::running->given;
    std::copy(a, a + 4, given);
    given[4] = b_low;
    given[5] = b_high;
    if (SAME<Sum, int>) return standin::meet(standin::collective_mma_int8, sum);
    standin::meet(SAME<T, f16> ? standin::collective_mma_f16 : standin::collective_mma_bf16, sum);
}

inline int round_to_int(float value) { return value == value ? lrintf(value) : 0; }

template <typename T>
u32 round_pair(float low, float high) {
    constexpr auto round = SAME<T, f16> ? standin::round_to_f16 : standin::round_to_bf16;
    return round(low) | u32{round(high)} << 16;
}

template <typename T>
void widen_pair(u32 pair, float& low, float& high) {
    constexpr auto widen = SAME<T, f16> ? standin::widen_f16 : standin::widen_bf16;
    low = widen(pair);
    high = widen(pair >> 16);
}

// These two instructions flush subnormal results to zero.
inline float fast_exp2(float power) { return power < -126.0f ? 0.0f : exp2f(power); }

inline float fast_inverse(float value) { return fabsf(value) > 0x1p126f ? 0.0f : 1.0f / value; }

inline float from_bits(u32 bits) { return std::bit_cast<float>(bits); }

inline u32 to_bits(float value) { return std::bit_cast<u32>(value); }

inline u64 high_product(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

inline u32 pick_bytes(u32 low, u32 high, u32 picks) {
    const u64 bytes = u64{high} << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= u32{u8(bytes >> (picks >> 4 * i & 7) * 8)} << 8 * i;
    return result;
}

template <typename T>
T exchange(T value, int mask) {
    standin::running->given[0] = std::bit_cast<u32>(value);
    standin::running->given[1] = mask;
    standin::meet(standin::collective_exchange, &value);
    return value;
}

inline u32 lanes_where(bool condition) {
    u32 bits = u32{condition} << threadIdx.x % 32;
    for (int mask = 1; mask < 32; mask *= 2) bits |= exchange(bits, mask);
    return bits;
}

inline int count_ones(u32 bits) { return std::popcount(bits); }

inline void barrier() { standin::meet(standin::at_barrier, nullptr); }

inline u32 fresh_thread_index() { return threadIdx.x; }

// A sampled thread may read values that no kernel has computed.
inline void trap() {
    if (!standin::sampling::is_running()) standin::kernel_fault("the kernel traps");
}

inline void trap_without_fp8() {
    static const bool has_fp8 = standin::settings().capability >= 89;
    if (!has_fp8) trap();
}

template <typename T>
u32 encode_pair(float low, float high) {
    trap_without_fp8();
    constexpr auto round = SAME<T, e4m3> ? standin::E4m3::round : standin::E5m2::round;
    return round(low) | round(high) << 8;
}

inline u32 decode_pair(u16 codes) {
    trap_without_fp8();
    return round_pair<f16>(standin::E4m3::widen(codes), standin::E4m3::widen(codes >> 8));
}
