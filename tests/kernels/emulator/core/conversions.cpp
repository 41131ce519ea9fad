// `cvt` and `mov`: instructions that give a value another type or another register.
#include <limits>

#include "lanewise.h"

namespace {

template <class To, class... From>
void define_casts(InstructionSet& set) {
    using Between = std::conditional_t<std::is_integral_v<To>, To, float>;
    (define(set, "cvt" + suffix<To>() + suffix<From>(), [](From a) -> To { return Between(a); }),
     ...);
}

template <class... Integers>
void define_integer_casts(InstructionSet& set) {
    (define_casts<Integers, Integers...>(set), ...);
}

// Out of range, a float becomes the nearest integer that the type has. NaN becomes zero.
template <class To>
To saturated(float whole) {
    using Limits = std::numeric_limits<To>;
    if (whole != whole) return 0;
    if (whole >= float(Limits::max())) return Limits::max();
    return whole <= float(Limits::min()) ? Limits::min() : To(whole);
}

template <class T, float (*ROUND)(float)>
void define_rounding(InstructionSet& set, const std::string& opcode) {
    auto t = suffix<T>();
    define(set, opcode + t + t, [](T a) -> T { return ROUND(a); });
    define(set, opcode + ".s32" + t, [](T a) { return saturated<s32>(ROUND(a)); });
    define(set, opcode + ".u32" + t, [](T a) { return saturated<u32>(ROUND(a)); });
}

template <class T>
void define_roundings(InstructionSet& set) {
    define_rounding<T, nearbyintf>(set, "cvt.rni");
    define_rounding<T, truncf>(set, "cvt.rzi");
    define_rounding<T, floorf>(set, "cvt.rmi");
    define_rounding<T, ceilf>(set, "cvt.rpi");
}

// The first operand goes to the upper half.
template <class To>
u64 pair_of(F32 high, F32 low) {
    return to_bits(To(high)) << 8 * sizeof(To) | to_bits(To(low));
}

template <class T>
void define_16_bit(InstructionSet& set) {
    auto t = suffix<T>();
    define(set, "cvt" + t + "x2.f32", [](F32 high, F32 low) { return pair_of<T>(high, low); });
    define(set, "cvt.rz" + t + ".f32", [](F32 a) {
        T nearest = float(a);
        return from_bits<T>(nearest.bits - (fabsf(nearest) > fabsf(a)));
    });
}

template <class T>
void define_8_bit(InstructionSet& set) {
    auto narrow = "cvt.satfinite" + suffix<T>() + "x2";
    define(set, narrow + ".f32", [](F32 high, F32 low) { return pair_of<T>(high, low); });
    define_packed(set, narrow + ".f16x2", [](F16 a) -> T { return float(a); });
    define_packed(set, "cvt.f16x2" + suffix<T>() + "x2", [](T a) -> F16 { return float(a); });
}

// mov d, {a, b, ...}
template <int BITS>
void pack(Step& step) {
    int parts = step.instruction.vector_size;
    int width = BITS / parts;
    Register packed = {};
    for (int k = 0; k < parts; k++) {
        Register& part = step[1 + k];
        for (int lane = 0; lane < LANES; lane++) {
            packed[lane] |= (part[lane] & ~u64(0) >> (64 - width)) << k * width;
        }
    }
    step.put(0, packed);
}

// mov {a, b, ...}, d
template <int BITS>
void unpack(Step& step) {
    int parts = step.instruction.vector_size;
    Register packed = step[parts];
    for (int k = 0; k < parts; k++) {
        Register part;
        int shift = k * BITS / parts;
        for (int lane = 0; lane < LANES; lane++) part[lane] = packed[lane] >> shift;
        step.put(k, part);
    }
}

template <class T>
void define_moves(InstructionSet& set) {
    auto t = suffix<T>();
    define(set, "mov" + t, [](T a) { return a; });
    set.define("mov" + t + ".pack", 2, pack<8 * sizeof(T)>);
    set.define("mov" + t + ".unpack", 2, unpack<8 * sizeof(T)>);
}

}  // namespace

void define_conversions(InstructionSet& set) {
    define_integer_casts<s8, u8, s16, u16, s32, u32, s64, u64>(set);
    define_casts<F32, F16, BF16, s8, s16, u16, s32, u32, s64, u64>(set);
    define_casts<F16, F32, BF16, s8, s16, u16, s32>(set);
    define_casts<BF16, F32, F16, s8, s16, u16, s32>(set);
    define_roundings<F32>(set);
    define_roundings<F32Ftz>(set);
    define_16_bit<F16>(set);
    define_16_bit<BF16>(set);
    define_8_bit<E4M3>(set);
    define_8_bit<E5M2>(set);
    define_moves<u16>(set);
    define_moves<u32>(set);
    define_moves<u64>(set);
}
