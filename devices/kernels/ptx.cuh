// All that the kernels ask of the hardware, and the only inline PTX.
//
// The test emulator compiles the other files unchanged, and defines these names itself. So kernels
// reach memory through these functions alone, and never dereference a pointer.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using u16 = unsigned short;

// The types that values are stored in. They are only bits: arithmetic is in f32.
enum class bf16 : u16 {};
enum class f16 : u16 {};
enum class e4m3 : u8 {};
enum class e5m2 : u8 {};

template <typename T, typename Other>
constexpr bool SAME = false;
template <typename T>
constexpr bool SAME<T, T> = true;

// 16 bytes as they are stored.
struct alignas(16) Packed {
    u32 word[4];
};

// Eight bytes, likewise.
struct alignas(8) HalfPacked {
    u32 word[2];
};

#ifdef __CUDACC_RTC__

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(threads, name, ...) \
    extern "C" __global__ __launch_bounds__(threads, 1) void name(__VA_ARGS__)

template <typename T>
DEVICE T load(const T* from) {
    return *from;
}

template <typename T>
DEVICE void store(T* to, T value) {
    *to = value;
}

// Spelt out, as the compiler splits some of these stores into four.
DEVICE void store(Packed* to, Packed value) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(__cvta_generic_to_global(to)), "r"(value.word[0]), "r"(value.word[1]),
                   "r"(value.word[2]), "r"(value.word[3])
                 : "memory");
}

extern __shared__ __align__(128) char dynamic_shared[];

// The address of the block's shared memory. A kernel asks once. Beyond 48 KiB, its launch must
// bring the bytes: see `DYNAMIC_SHARED_BYTES` in the Rust code.
template <int BYTES>
DEVICE u32 shared_memory() {
    if constexpr (BYTES > 48 << 10) {
        return (u32)__cvta_generic_to_shared(dynamic_shared);
    } else {
        __shared__ __align__(128) char bytes[BYTES];
        return (u32)__cvta_generic_to_shared(bytes);
    }
}

template <typename T>
DEVICE T load_shared(u32 from) {
    return *(const T*)__cvta_shared_to_generic(from);
}

template <typename T>
DEVICE void store_shared(u32 to, T value) {
    *(T*)__cvta_shared_to_generic(to) = value;
}

// Starts to copy 16 bytes to shared memory, or to zero them if the source is not `present`.
DEVICE void copy_async(u32 to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes one lot of the copies that this thread has started since the last.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// As `await_copies`, for all of its lots but the latest `LOTS`.
template <int LOTS>
DEVICE void await_copies_but_last() {
    asm volatile("cp.async.wait_group %0;" : : "n"(LOTS) : "memory");
}

// Loads four 8×8 matrices. Lane l names row l % 8 of matrix l / 8, and receives columns
// 2·(l % 4) and the next of row l / 4 of each.
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

// As load_matrices, with each matrix transposed on the way.
DEVICE void load_matrices_transposed(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

#define MMA(type)                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
                 ".f32 "                                                           \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

// sum[16×8] += a[16×16] · b[16×8] on the tensor cores, by the whole warp.
template <typename T>
DEVICE void mma(float (&sum)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    if constexpr (SAME<T, f16>) {
        MMA("f16");
    } else {
        MMA("bf16");
    }
}

// The same with exact sums, where each 16 bits of the factors are two INT8 codes.
template <typename>
DEVICE void mma(int (&sum)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// With ties to even.
DEVICE int round_to_int(float value) { return __float2int_rn(value); }

// Two values rounded to the nearest T. The instructions take the upper half first. Without
// `.satfinite`, what is too large becomes infinite, which is how loss scaling learns of it.
template <typename T>
DEVICE u32 round_pair(float low, float high) {
    u32 pair;
    if constexpr (SAME<T, f16>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

template <typename T>
DEVICE void widen_pair(u32 pair, float& low, float& high) {
    if constexpr (SAME<T, f16>) {
        asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
            : "=f"(low), "=f"(high)
            : "r"(pair));
    } else {
        low = __uint_as_float(pair << 16);
        high = __uint_as_float(pair & 0xffff0000u);
    }
}

DEVICE float fast_exp2(float power) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

// Within one place of the exact quotient, which takes a dozen instructions and a branch.
DEVICE float fast_inverse(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 to_bits(float value) { return __float_as_uint(value); }

// The upper half of the 128-bit product.
DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

// Four of the eight bytes of `low` and `high`, each named by a hexadecimal digit of `picks`.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) { return __byte_perm(low, high, picks); }

// The value of the lane whose number differs from this one's by the bits of `mask`.
template <typename T>
DEVICE T exchange(T value, int mask) {
    return __shfl_xor_sync(0xffffffffu, value, mask);
}

// A bit for each lane whose `condition` holds. The whole warp must call it.
DEVICE u32 lanes_where(bool condition) { return __ballot_sync(0xffffffffu, condition); }

DEVICE int count_ones(u32 bits) { return __popc(bits); }

DEVICE void barrier() { __syncthreads(); }

// The thread's number in its block, read anew at each call. What follows from it then cannot be
// moved out of a long loop, where it would take registers throughout.
DEVICE u32 fresh_thread_index() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

// Fails the launch, and with it all later work on the device.
DEVICE void trap() { asm volatile("trap;"); }

// The 8-bit conversions came with sm_89 and CUDA 12.1. The host launches none of them before that.
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define IF_FP8(statement) statement
#else
#define IF_FP8(statement) trap()
#endif

// Two values as the nearest codes of T, as `Fp8::encode` gives them: clamped, and NaN kept.
template <typename T>
DEVICE u32 encode_pair(float low, float high) {
    u16 pair = 0;
    if constexpr (SAME<T, e4m3>) {
        IF_FP8(asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low)));
    } else {
        IF_FP8(asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low)));
    }
    return pair;
}

// Two E4M3 codes as two f16, which holds all their values.
DEVICE u32 decode_pair(u16 codes) {
    u32 pair = 0;
    IF_FP8(asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes)));
    return pair;
}

#endif
