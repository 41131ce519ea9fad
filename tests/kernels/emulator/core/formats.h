// The types of PTX's operands, and how each lies in the bits of a register.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

template <class To, class From>
To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// float32. With FLUSH, as under `.ftz`, a subnormal number is read and written as zero.
template <bool FLUSH>
struct Single {
    u32 bits;

    Single() = default;
    Single(float value) : bits(flushed(bit_cast<u32>(value))) {}
    operator float() const { return bit_cast<float>(flushed(bits)); }

    static u32 flushed(u32 bits) { return FLUSH && !(bits & 0x7f800000) ? bits & 1u << 31 : bits; }
};

// A float narrower than float32. Conversion rounds to the nearest value, and a tie to the even one.
// An 8-bit format saturates, since PTX converts to those only under `.satfinite`.
template <class Bits, int MANTISSA, int BIAS, u32 MAX_FINITE>
struct Narrow {
    Bits bits;

    Narrow() = default;

    Narrow(float value) {
        u32 wide = bit_cast<u32>(value) & 0x7fffffff;
        u32 half_step = (1 << (DROPPED - 1)) - 1 + (wide >> DROPPED & 1);
        u32 normal = (wide - REBIAS + half_step) >> DROPPED;
        // Adding a number whose last place is worth one subnormal step does the rounding.
        u32 ruler = REBIAS + ((DROPPED + 1) << 23);
        u32 subnormal = bit_cast<u32>(std::abs(value) + bit_cast<float>(ruler)) - ruler;
        u32 size = HAS_OWN_SUBNORMALS && wide < REBIAS + (1 << 23) ? subnormal : normal;
        size = std::min(size, sizeof(Bits) == 1 ? MAX_FINITE : MAX_FINITE + 1);
        bits = value != value ? SIGN - 1 : size | (bit_cast<s32>(value) < 0 ? SIGN : 0);
    }

    operator float() const {
        if (!HAS_OWN_SUBNORMALS) return bit_cast<float>(u32(bits) << DROPPED);
        u32 size = bits & (SIGN - 1);
        float step = bit_cast<float>(REBIAS - ((MANTISSA - 1) << 23));
        u32 wide = size >> MANTISSA ? (size << DROPPED) + REBIAS : bit_cast<u32>(s32(size) * step);
        if (size > MAX_FINITE) wide = size & ((1 << MANTISSA) - 1) ? 0x7fffffff : 0x7f800000;
        return bit_cast<float>(wide | (bits & SIGN ? 1u << 31 : 0));
    }

  private:
    static constexpr u32 SIGN = 1 << (8 * sizeof(Bits) - 1);
    static constexpr u32 DROPPED = 23 - MANTISSA;
    static constexpr u32 REBIAS = (127 - BIAS) << 23;
    static constexpr bool HAS_OWN_SUBNORMALS = BIAS != 127;
};

using F32 = Single<false>;
using F32Ftz = Single<true>;
using F16 = Narrow<u16, 10, 15, 0x7bff>;
using BF16 = Narrow<u16, 7, 127, 0x7f7f>;
using E4M3 = Narrow<u8, 3, 7, 0x7e>;
using E5M2 = Narrow<u8, 2, 15, 0x7b>;

template <class T>
T from_bits(u64 bits) {
    if constexpr (std::is_same_v<T, bool>) {
        return bits & 1;
    } else if constexpr (std::is_integral_v<T>) {
        return T(bits);
    } else {
        T value;
        value.bits = bits;
        return value;
    }
}

// A signed integer fills its register with its sign, as PTX asks where the register is wider.
template <class T>
u64 to_bits(T value) {
    if constexpr (std::is_integral_v<T>) {
        return value;
    } else {
        return value.bits;
    }
}

// A type as an opcode ends in it, such as ".s32".
template <class T>
std::string suffix() {
    if constexpr (std::is_same_v<T, F32>) return ".f32";
    if constexpr (std::is_same_v<T, F32Ftz>) return ".f32ftz";
    if constexpr (std::is_same_v<T, F16>) return ".f16";
    if constexpr (std::is_same_v<T, BF16>) return ".bf16";
    if constexpr (std::is_same_v<T, E4M3>) return ".e4m3";
    if constexpr (std::is_same_v<T, E5M2>) return ".e5m2";
    return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

// The larger or smaller of two floats as `max` and `min` choose it: NaN loses to any number.
inline float larger(float a, float b) { return a > b || b != b ? a : b; }
inline float smaller(float a, float b) { return a < b || b != b ? a : b; }
