// The state of one multiprocessor, and what an instruction's handler sees of it.
#pragma once

#include <deque>
#include <map>

#include "memory.h"

constexpr int LANES = 32;

// A set of a warp's lanes. A loop over it visits them in order.
struct Lanes {
    u32 mask;

    static constexpr u32 ALL = ~0u;

    bool has(int lane) const { return mask >> lane & 1; }

    Lanes begin() const { return *this; }
    Lanes end() const { return {0}; }
    bool operator!=(Lanes other) const { return mask != other.mask; }
    int operator*() const { return __builtin_ctz(mask); }
    void operator++() { mask &= mask - 1; }
};

// One register of all the lanes. Constants and parameters have registers too.
struct alignas(64) Register {
    u64 lanes[LANES];

    u64& operator[](int lane) { return lanes[lane]; }
};

// Asynchronous work that is committed in groups and awaited oldest first.
template <class Work>
class AsyncGroups {
  public:
    void add(const Work& work) { groups.back().push_back(work); }
    void commit() { groups.emplace_back(); }

    template <class Finish>
    void wait_until_at_most(size_t pending, Finish finish) {
        for (; groups.size() - 1 > pending; groups.pop_front()) {
            for (const Work& work : groups.front()) finish(work);
        }
    }

    template <class Visit>
    void for_each(Visit visit) const {
        for (const auto& group : groups) {
            for (const Work& work : group) visit(work);
        }
    }

  private:
    std::deque<std::vector<Work>> groups{1};  // the last one is still open
};

struct Warp {
    int index;
    Register* registers;
    int next_instruction[LANES] = {};
    u32 live = Lanes::ALL;
    u32 at_barrier = 0;
    bool stalled = false;  // on an mbarrier that another warp has yet to complete
    AsyncGroups<AsyncCopy> copies = {};
    AsyncGroups<u32> wgmma_reads = {};  // the shared addresses of 16 bytes each
};

// A `tcgen05.mma` that has been issued, or with `mbarrier` set, a `tcgen05.commit`.
struct QueuedProduct {
    u32 mbarrier;
    u32 accumulator = 0;
    u64 a = 0;
    u64 b = 0;
    u32 descriptor = 0;
    bool is_8_bit = false;
    bool a_in_tensor_memory = false;
    bool accumulates = false;
};

// What a launch executed. `Executed` in kernel.py describes the fields.
struct Counts {
    u64 instructions;
    u64 tensor_instructions;
    u64 tensor_flops;
    u64 bytes_read;
    u64 bytes_written;
};

struct Machine {
    GlobalMemory global;
    SharedMemory shared;
    Counts& counts;
    Accessor accessor = {};
    std::vector<u32> tensor_memory = {};
    std::deque<QueuedProduct> products = {};
};

struct Step;
using Handler = void (*)(Step&);

enum class Flow : int { NEXT, SKIP, BRANCH, BARRIER, EXIT };

// Mirrored in library.py.
struct Instruction {
    Handler run;
    // Registers' numbers, in PTX's order. A vector gives one for each element, and an address gives
    // two: its base and its offset.
    const int* operands;
    int vector_size;  // of the first vector among the operands, or 1
    int guard;        // the register of the predicate, or -1
    int guard_negated;
    Flow flow;
    int target;  // of a branch
};

// One instruction, as some lanes of one warp execute it.
struct Step {
    Machine& machine;
    Warp& warp;
    const Instruction& instruction;
    Lanes active;

    Register& operator[](int operand) { return warp.registers[instruction.operands[operand]]; }

    u64 address(int operand, int lane) { return (*this)[operand][lane] + (*this)[operand + 1][0]; }

    void put(int operand, Register& values) {
        Register& target = (*this)[operand];
        if (active.mask == Lanes::ALL) {
            target = values;
        } else {
            for (int lane : active) target[lane] = values[lane];
        }
    }

    void require_whole_warp() const {
        if (active.mask != Lanes::ALL) throw Fault{"a warp-wide instruction in a divergent warp"};
    }
};

// The handlers by opcode, in the spelling of decoding.py.
class InstructionSet {
  public:
    // `operand_count` counts operands as PTX writes them, where a vector or an address is one.
    void define(const std::string& opcode, int operand_count, Handler run);
    Handler find(const std::string& opcode, int operand_count) const;

  private:
    std::map<std::pair<std::string, int>, Handler> handlers;
};

void define_arithmetic(InstructionSet&);
void define_conversions(InstructionSet&);
void define_exchanges(InstructionSet&);
void define_transfers(InstructionSet&);
void define_mma(InstructionSet&);
void define_tcgen05(InstructionSet&);
