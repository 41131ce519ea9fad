// Turns a function of one lane's values into an instruction. The signature gives operands' types.
#pragma once

#include <utility>

#include "machine.h"

template <class Function, class Signature = decltype(&Function::operator())>
struct Lanewise;

template <class Function, class Result, class... Arguments>
struct Lanewise<Function, Result (Function::*)(Arguments...) const> {
    static constexpr int OPERANDS = 1 + sizeof...(Arguments);

    template <bool PACKED>
    static void run(Step& step) {
        run<PACKED>(step, std::index_sequence_for<Arguments...>());
    }

    template <bool PACKED, size_t... K>
    static void run(Step& step, std::index_sequence<K...>) {
        const u64* inputs[] = {step[K + 1].lanes...};
        Register results;
        for (int lane = 0; lane < LANES; lane++) {
            results[lane] = to_bits(Function()(from_bits<Arguments>(inputs[K][lane])...));
            if constexpr (PACKED) {
                Result high =
                    Function()(from_bits<Arguments>(inputs[K][lane] >> 8 * sizeof(Arguments))...);
                results[lane] &= (u64(1) << 8 * sizeof(Result)) - 1;
                results[lane] |= to_bits(high) << 8 * sizeof(Result);
            }
        }
        step.put(0, results);
    }
};

template <class Function>
void define(InstructionSet& set, const std::string& opcode, Function) {
    set.define(opcode, Lanewise<Function>::OPERANDS, Lanewise<Function>::template run<false>);
}

// Defines an instruction, such as `add.bf16x2`, whose operands each hold two values.
template <class Function>
void define_packed(InstructionSet& set, const std::string& opcode, Function) {
    set.define(opcode, Lanewise<Function>::OPERANDS, Lanewise<Function>::template run<true>);
}

template <class Function>
void define_with_packed(InstructionSet& set, const std::string& opcode, Function function) {
    define(set, opcode, function);
    define_packed(set, opcode + "x2", function);
}
