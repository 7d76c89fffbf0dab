// Conversions between f32 and the narrower floats. All round to the nearest, with ties to even.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace standin {

inline float widen_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t round_to_bf16(float value) {
    if (value != value) return 0x7fff;
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const uint32_t kept = bits >> 16, dropped = bits & 0xffff;
    return kept + (dropped + kept % 2 > 0x8000);
}

// The nearest value of f16, or infinity. It has no branch, so that loops over it are vectorised.
inline float nearest_f16(float value) {
    constexpr int32_t INFINITE = 0x7f800000, LARGEST = 0x477fe000;
    const int32_t bits = std::bit_cast<int32_t>(value);
    // Adding a power of two whose last place is that of the f16 makes the hardware round.
    const int32_t exponent = std::clamp(bits & INFINITE, (127 - 14) << 23, (127 + 16) << 23);
    const float rounder = std::bit_cast<float>(exponent + (13 << 23));
    const int32_t size = std::bit_cast<int32_t>(std::fabs(value) + rounder - rounder);
    const int32_t in_range = std::max(size, size > LARGEST ? INFINITE : 0);
    return std::bit_cast<float>(in_range | (bits & INT32_MIN));
}

inline uint16_t round_to_f16(float value) {
    if (value != value) return 0x7fff;
    const float size = std::fabs(nearest_f16(value));
    const uint32_t normal = std::min((std::bit_cast<uint32_t>(size) >> 13) - (112 << 10), 0x7c00u);
    return std::signbit(value) << 15 | (size < 0x1p-14f ? uint32_t(size * 0x1p24f) : normal);
}

inline float widen_f16(uint16_t bits) {
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224 : 112) << 23);
    const uint32_t wide = size < 0x400 ? std::bit_cast<uint32_t>(size * 0x1p-24f) : normal;
    return std::bit_cast<float>(wide | uint32_t(bits & 0x8000) << 16);
}

// An 8-bit float, as the Open Compute Project defines it. Worked out from the values, by other
// means than the product's CPU code uses, since each is tested against the other.
template <int FRACTION_BITS, int BIAS, int LAST_CODE>
struct Fp8 {
    static float widen(uint8_t code) { return VALUES[code]; }

    // As `cvt.rn.satfinite`: what is out of range is clamped, and NaN has one code.
    static uint8_t round(float value) {
        if (value != value) return 0x7f;
        const float size = std::min(std::fabs(value), VALUES[LAST_CODE]);
        const int power = std::max(int(std::bit_cast<uint32_t>(size) >> 23) - 127, 1 - BIAS);
        const float per_step = std::bit_cast<float>((127 + FRACTION_BITS - power) << 23);
        const int steps = size * per_step + 0x1p23f - 0x1p23f;
        return std::signbit(value) << 7 | (((power + BIAS - 1) << FRACTION_BITS) + steps);
    }

  private:
    static inline const std::array<float, 256> VALUES = [] {
        constexpr int ONE = 1 << FRACTION_BITS;
        std::array<float, 256> values;
        for (int code = 0; code < 128; code++) {
            const int exponent = code / ONE, steps = code % ONE + (exponent > 0 ? ONE : 0);
            const float value = std::ldexp(steps, std::max(exponent, 1) - BIAS - FRACTION_BITS);
            values[code] = code <= LAST_CODE ? value : code % ONE == 0 ? INFINITY : NAN;
            values[code + 128] = -values[code];
        }
        return values;
    }();
};
using E4m3 = Fp8<3, 7, 0x7e>;
using E5m2 = Fp8<2, 15, 0x7b>;

}  // namespace standin
