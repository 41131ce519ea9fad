// Runs a launch, and is all that Python calls.
//
// Programs run one after another, and a warp runs all the way to its next barrier before another
// starts. Both orders are shuffled. This is as far from lockstep as a GPU is allowed to go.
#include <numeric>
#include <random>

#include "machine.h"

// Mirrored in library.py.
struct Launch {
    const Instruction* code;
    const u64* initial_values;  // of each register, the same in all lanes
    int register_count;
    int warp_count;
    int grid[3];
    int shared_bytes;
    const Span* spans;
    int span_count;
    int seed;
};

// Mirrored in library.py. All but the counts is for a fault.
struct Outcome {
    Counts counts;
    const char* fault;
    u64 address;
    int instruction;
    int program[3];
};

namespace {

enum SpecialRegister { THREAD_ID, PROGRAM_ID };  // the first registers; a program's id takes three

constexpr u64 MAX_PROGRAM_INSTRUCTIONS = 100'000'000;
constexpr int MAX_STALLED_ROUNDS = 100;

class Scheduler {
  public:
    Scheduler(const Launch& launch, Outcome& outcome)
        : launch(launch),
          outcome(outcome),
          machine{{launch.spans, launch.span_count}, SharedMemory(launch.shared_bytes),
                  outcome.counts},
          registers(new Register[launch.warp_count * launch.register_count]),
          random(launch.seed) {
        for (int warp = 0; warp < launch.warp_count; warp++) {
            Register* own = registers_of(warp);
            for (int k = 0; k < launch.register_count; k++) {
                std::fill_n(own[k].lanes, LANES, launch.initial_values[k]);
            }
            std::iota(own[THREAD_ID].lanes, own[THREAD_ID].lanes + LANES, warp * LANES);
        }
    }

    void run() {
        auto [width, height, depth] = launch.grid;
        for (int program : shuffled(width * height * depth)) {
            outcome.program[0] = program % width;
            outcome.program[1] = program / width % height;
            outcome.program[2] = program / width / height;
            run_program();
        }
    }

  private:
    Register* registers_of(int warp) { return &registers[warp * launch.register_count]; }

    std::vector<int> shuffled(int count) {
        std::vector<int> order(count);
        std::iota(order.begin(), order.end(), 0);
        std::shuffle(order.begin(), order.end(), random);
        return order;
    }

    void begin_epoch() { machine.accessor.epoch_start += 1 << WARP_BITS; }

    void run_program() {
        std::vector<Warp> warps = begin_program();
        while (std::any_of(warps.begin(), warps.end(), [](Warp& warp) { return warp.live; })) {
            run_to_barrier(warps);
            begin_epoch();
            for (Warp& warp : warps) warp.at_barrier = 0;
        }
        for (Warp& warp : warps) {  // a pipelined loop leaves the copies for steps that never came
            warp.copies.for_each([&](auto& copy) { machine.shared.land(copy, machine.accessor); });
        }
    }

    std::vector<Warp> begin_program() {
        begin_epoch();
        machine.accessor.program_start = machine.accessor.epoch_start;
        machine.shared.poison();
        machine.products.clear();
        instruction_limit = outcome.counts.instructions + MAX_PROGRAM_INSTRUCTIONS;
        std::vector<Warp> warps;
        warps.reserve(launch.warp_count);
        for (int index = 0; index < launch.warp_count; index++) {
            Register* own = registers_of(index);
            for (int axis = 0; axis < 3; axis++) {
                std::fill_n(own[PROGRAM_ID + axis].lanes, LANES, outcome.program[axis]);
            }
            warps.push_back({index, own});
        }
        return warps;
    }

    // Returns when every warp has reached a barrier or ended.
    void run_to_barrier(std::vector<Warp>& warps) {
        for (int round = 0; round < MAX_STALLED_ROUNDS; round++) {
            bool any_stalled = false;
            for (int index : shuffled(warps.size())) {
                run_warp(warps[index]);
                any_stalled |= warps[index].stalled;
            }
            if (!any_stalled) return;
        }
        throw Fault{"deadlock on an mbarrier"};
    }

    void run_warp(Warp& warp) {
        machine.accessor.self = machine.accessor.epoch_start | warp.index;
        warp.stalled = false;
        warp.wgmma_reads.for_each([&](u32 at) { machine.shared.read(at, 16, machine.accessor); });
        while (!warp.stalled && warp.live & ~warp.at_barrier) {
            if (outcome.counts.instructions > instruction_limit) throw Fault{"an endless loop"};
            run_rearmost_lanes(warp);
        }
    }

    // The lanes that are furthest behind run until they branch or catch up with others, which is
    // how a warp that has diverged comes together again.
    void run_rearmost_lanes(Warp& warp) {
        Lanes ready = {warp.live & ~warp.at_barrier};
        int& at = outcome.instruction;
        at = INT32_MAX;
        for (int lane : ready) at = std::min(at, warp.next_instruction[lane]);
        Lanes rearmost = {0};
        int others_at = INT32_MAX;
        for (int lane : ready) {
            if (warp.next_instruction[lane] == at) {
                rearmost.mask |= 1u << lane;
            } else {
                others_at = std::min(others_at, warp.next_instruction[lane]);
            }
        }

        for (; at != others_at && !warp.stalled; at++) {
            const Instruction& instruction = launch.code[at];
            Lanes active = {rearmost.mask & passing_guard(warp, instruction)};
            outcome.counts.instructions++;
            if (!active.mask || instruction.flow == Flow::SKIP) continue;
            if (instruction.flow != Flow::NEXT) {
                for (int lane : rearmost) warp.next_instruction[lane] = at + 1;
                return redirect(warp, instruction, active);
            }
            Step step = {machine, warp, instruction, active};
            instruction.run(step);
        }
        for (int lane : rearmost) warp.next_instruction[lane] = at;
    }

    static u32 passing_guard(Warp& warp, const Instruction& instruction) {
        if (instruction.guard < 0) return Lanes::ALL;
        Register& guard = warp.registers[instruction.guard];
        u64 holds = 0;
        for (u64 lane = 0; lane < LANES; lane++) holds |= (guard[lane] & 1) << lane;
        return instruction.guard_negated ? ~holds : holds;
    }

    static void redirect(Warp& warp, const Instruction& instruction, Lanes active) {
        if (instruction.flow == Flow::BRANCH) {
            for (int lane : active) warp.next_instruction[lane] = instruction.target;
        } else if (instruction.flow == Flow::BARRIER) {
            warp.at_barrier |= active.mask;
        } else {
            warp.live &= ~active.mask;
        }
    }

    const Launch& launch;
    Outcome& outcome;
    Machine machine;
    std::unique_ptr<Register[]> registers;
    std::mt19937 random;
    u64 instruction_limit = 0;
};

InstructionSet whole_instruction_set() {
    InstructionSet set;
    define_arithmetic(set);
    define_conversions(set);
    define_exchanges(set);
    define_transfers(set);
    define_mma(set);
    define_tcgen05(set);
    return set;
}

}  // namespace

void InstructionSet::define(const std::string& opcode, int operand_count, Handler run) {
    handlers[{opcode, operand_count}] = run;
}

Handler InstructionSet::find(const std::string& opcode, int operand_count) const {
    auto found = handlers.find({opcode, operand_count});
    return found == handlers.end() ? nullptr : found->second;
}

extern "C" Handler find_handler(const char* opcode, int operand_count) {
    static const InstructionSet set = whole_instruction_set();
    return set.find(opcode, operand_count);
}

extern "C" void run_launch(const Launch* launch, Outcome* outcome) {
    try {
        Scheduler(*launch, *outcome).run();
    } catch (const Fault& fault) {
        outcome->fault = fault.what;
        outcome->address = fault.address;
    }
}
