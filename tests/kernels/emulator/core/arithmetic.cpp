// Integer, logical and floating-point instructions, in which each lane works alone.
//
// Those that a GPU approximates, such as `ex2.approx` and `div.full`, are exact here.
#include "lanewise.h"

namespace {

// setp p, a, b. For two pairs of 16-bit floats: setp p_low|p_high, a, b
template <class T, class Test>
void define_comparison(InstructionSet& set, const std::string& name, Test test) {
    auto opcode = "setp." + name + suffix<T>();
    define(set, opcode, test);
    if constexpr (!std::is_integral_v<T> && sizeof(T) == 2) {
        set.define(opcode + "x2", 4, [](Step& step) {
            for (int lane : step.active) {
                for (int half = 0; half < 2; half++) {
                    step[half][lane] = Test()(from_bits<T>(step[2][lane] >> 16 * half),
                                              from_bits<T>(step[3][lane] >> 16 * half));
                }
            }
        });
    }
}

template <class T>
void define_comparisons(InstructionSet& set) {
    define_comparison<T>(set, "eq", [](T a, T b) { return a == b; });
    define_comparison<T>(set, "ne", [](T a, T b) { return a < b || a > b; });
    define_comparison<T>(set, "lt", [](T a, T b) { return a < b; });
    define_comparison<T>(set, "le", [](T a, T b) { return a <= b; });
    define_comparison<T>(set, "gt", [](T a, T b) { return a > b; });
    define_comparison<T>(set, "ge", [](T a, T b) { return a >= b; });
    if constexpr (!std::is_integral_v<T>) {  // a final "u" makes a comparison with NaN hold
        define_comparison<T>(set, "equ", [](T a, T b) { return !(a < b || a > b); });
        define_comparison<T>(set, "neu", [](T a, T b) { return a != b; });
        define_comparison<T>(set, "ltu", [](T a, T b) { return !(a >= b); });
        define_comparison<T>(set, "leu", [](T a, T b) { return !(a > b); });
        define_comparison<T>(set, "gtu", [](T a, T b) { return !(a <= b); });
        define_comparison<T>(set, "geu", [](T a, T b) { return !(a < b); });
        define_comparison<T>(set, "num", [](T a, T b) { return a == a && b == b; });
        define_comparison<T>(set, "nan", [](T a, T b) { return a != a || b != b; });
    }
}

// `Wide` holds any product of two `T`.
template <class T, class Wide>
void define_integer(InstructionSet& set) {
    constexpr u32 BITS = 8 * sizeof(T);
    auto t = suffix<T>();
    define_comparisons<T>(set);
    define(set, "add" + t, [](T a, T b) -> T { return a + b; });
    define(set, "sub" + t, [](T a, T b) -> T { return a - b; });
    define(set, "mul.lo" + t, [](T a, T b) -> T { return a * b; });
    define(set, "mul.hi" + t, [](T a, T b) -> T { return Wide(a) * b >> BITS; });
    define(set, "mad.lo" + t, [](T a, T b, T c) -> T { return a * b + c; });
    define(set, "div" + t, [](T a, T b) -> T { return b ? Wide(a) / b : -1; });
    define(set, "rem" + t, [](T a, T b) -> T { return b ? Wide(a) % b : -1; });
    define(set, "min" + t, [](T a, T b) -> T { return std::min(a, b); });
    define(set, "max" + t, [](T a, T b) -> T { return std::max(a, b); });
    define(set, "shr" + t, [](T a, u32 by) -> T { return by < BITS ? a >> by : a < 0 ? -1 : 0; });
    if constexpr (BITS < 64) {
        define(set, "mul.wide" + t, [](T a, T b) -> Wide { return Wide(a) * b; });
        define(set, "mad.wide" + t, [](T a, T b, Wide c) -> Wide { return Wide(a) * b + c; });
    }
    if constexpr (std::is_signed_v<T>) {
        define(set, "neg" + t, [](T a) -> T { return -a; });
        define(set, "abs" + t, [](T a) -> T { return a < 0 ? -a : a; });
    }
    if constexpr (BITS == 16) {
        define_packed(set, "add" + t + "x2", [](T a, T b) -> T { return a + b; });
        define_packed(set, "min" + t + "x2", [](T a, T b) -> T { return std::min(a, b); });
        define_packed(set, "max" + t + "x2", [](T a, T b) -> T { return std::max(a, b); });
    } else {
        define(set, "bfe" + t, [](T a, u8 first, u8 count) -> T {
            u32 end = std::min(u32(first + count), u32(BITS));
            if (first >= end) return count && a < 0 ? -1 : 0;
            return T(a << (BITS - end)) >> (BITS - end + first);
        });
    }
}

template <class T>
void define_bitwise(InstructionSet& set) {
    constexpr u32 BITS = 8 * sizeof(T);
    auto t = suffix<T>();
    define(set, "and" + t, [](T a, T b) -> T { return a & b; });
    define(set, "or" + t, [](T a, T b) -> T { return a | b; });
    define(set, "xor" + t, [](T a, T b) -> T { return a ^ b; });
    define(set, "not" + t, [](T a) -> T { return ~a; });
    define(set, "shl" + t, [](T a, u32 by) -> T { return by < BITS ? a << by : 0; });
    define(set, "popc" + t, [](T a) -> u32 { return __builtin_popcountll(a); });
    define(set, "clz" + t, [](T a) -> u32 { return a ? __builtin_clzll(a) + BITS - 64 : BITS; });
}

void define_bit_moves(InstructionSet& set) {
    define(set, "shf.l.wrap.u32", [](u32 low, u32 high, u32 by) -> u32 {
        return (u64(high) << 32 | low) << by % 32 >> 32;
    });
    define(set, "shf.r.wrap.u32", [](u32 low, u32 high, u32 by) -> u32 {
        return (u64(high) << 32 | low) >> by % 32;
    });
    define(set, "bfi.u32", [](u32 field, u32 into, u8 first, u8 count) -> u32 {
        if (first >= 32) return into;
        u32 mask = ((u64(1) << std::min<int>(count, 32)) - 1) << first;
        return (into & ~mask) | (field << first & mask);
    });
    // Each digit of the selector picks one of eight bytes. Its top bit asks for that byte's sign.
    define(set, "prmt.u32", [](u32 low, u32 high, u32 selector) -> u32 {
        u64 result = 0;
        for (int k = 0; k < 4; k++) {
            u64 digit = selector >> 4 * k;
            u64 byte = (u64(high) << 32 | low) >> 8 * (digit & 7) & 0xff;
            result |= (digit & 8 ? (byte >> 7) * 0xff : byte) << 8 * k;
        }
        return result;
    });
}

void define_predicates(InstructionSet& set) {
    define(set, "mov.pred", [](bool a) { return a; });
    define(set, "not.pred", [](bool a) { return !a; });
    define(set, "and.pred", [](u64 a, u64 b) { return a & b & 1; });
    define(set, "or.pred", [](u64 a, u64 b) { return (a | b) & 1; });
    define(set, "xor.pred", [](u64 a, u64 b) { return (a ^ b) & 1; });
    for (std::string t : {".u16", ".u32", ".u64", ".s16", ".s32", ".s64", ".f32"}) {
        define(set, "selp" + t, [](u64 a, u64 b, u64 first) { return first & 1 ? a : b; });
    }
}

template <class T>
void define_float(InstructionSet& set) {
    auto t = suffix<T>();
    define_comparisons<T>(set);
    define_with_packed(set, "add" + t, [](T a, T b) -> T { return a + b; });
    define_with_packed(set, "sub" + t, [](T a, T b) -> T { return a - b; });
    define_with_packed(set, "mul" + t, [](T a, T b) -> T { return a * b; });
    define_with_packed(set, "fma" + t, [](T a, T b, T c) -> T { return fmaf(a, b, c); });
    define_with_packed(set, "neg" + t, [](T a) -> T { return -a; });
    define_with_packed(set, "abs" + t, [](T a) -> T { return fabsf(a); });
    define_with_packed(set, "min" + t, [](T a, T b) -> T { return smaller(a, b); });
    define_with_packed(set, "max" + t, [](T a, T b) -> T { return larger(a, b); });
}

template <class T>
void define_single(InstructionSet& set) {
    auto t = suffix<T>();
    define_float<T>(set);
    define(set, "div" + t, [](T a, T b) -> T { return a / b; });
    define(set, "rcp" + t, [](T a) -> T { return 1 / a; });
    define(set, "sqrt" + t, [](T a) -> T { return sqrtf(a); });
    define(set, "rsqrt" + t, [](T a) -> T { return 1 / sqrtf(a); });
    define(set, "ex2" + t, [](T a) -> T { return exp2f(a); });
    define(set, "lg2" + t, [](T a) -> T { return log2f(a); });
    define(set, "tanh" + t, [](T a) -> T { return tanhf(a); });
    define(set, "copysign" + t, [](T sign, T size) -> T { return copysignf(size, sign); });
    define(set, "min" + t, [](T a, T b, T c) -> T { return smaller(smaller(a, b), c); });
    define(set, "max" + t, [](T a, T b, T c) -> T { return larger(larger(a, b), c); });
    define(set, "min.NaN" + t, [](T a, T b) -> T { return a < b || a != a ? a : b; });
    define(set, "max.NaN" + t, [](T a, T b) -> T { return a > b || a != a ? a : b; });
    define(set, "min.xorsign.abs" + t, [](T a, T b) -> T {
        return copysignf(smaller(fabsf(a), fabsf(b)), from_bits<F32>(a.bits ^ b.bits));
    });
}

// From sm_100, a 16-bit float may join a float32 sum without being widened first.
template <class T>
void define_mixed(InstructionSet& set) {
    auto t = ".f32" + suffix<T>();
    define(set, "add" + t, [](T a, F32 b) -> F32 { return a + b; });
    define(set, "sub" + t, [](T a, F32 b) -> F32 { return a - b; });
    define(set, "fma" + t, [](T a, T b, F32 c) -> F32 { return fmaf(a, b, c); });
}

}  // namespace

void define_arithmetic(InstructionSet& set) {
    define_integer<s16, s32>(set);
    define_integer<u16, u32>(set);
    define_integer<s32, s64>(set);
    define_integer<u32, u64>(set);
    define_integer<s64, __int128>(set);
    define_integer<u64, unsigned __int128>(set);
    define_bitwise<u16>(set);
    define_bitwise<u32>(set);
    define_bitwise<u64>(set);
    define_bit_moves(set);
    define_predicates(set);
    define_single<F32>(set);
    define_single<F32Ftz>(set);
    define_float<F16>(set);
    define_float<BF16>(set);
    define_mixed<F16>(set);
    define_mixed<BF16>(set);
}
