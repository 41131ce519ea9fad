// Instructions in which the lanes of a warp see each other's values.
#include "machine.h"

namespace {

enum class Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// shfl d, a, b, c, members. A lane whose source is outside its segment keeps its own value.
template <Shuffle MODE>
void shuffle(Step& step) {
    Register results;
    for (int lane : step.active) {
        int b = step[2][lane] % LANES;
        int segment = (step[3][lane] >> 8) % LANES;
        int bound = (lane & segment) | (step[3][lane] % LANES & ~segment);
        int source = MODE == Shuffle::UP          ? lane - b
                     : MODE == Shuffle::DOWN      ? lane + b
                     : MODE == Shuffle::BUTTERFLY ? lane ^ b
                                                  : (lane & segment) | (b & ~segment);
        bool is_inside = MODE == Shuffle::UP ? source >= bound : source <= bound;
        results[lane] = step[1][is_inside ? source : lane];
    }
    step.put(0, results);
}

// redux d, a, members
template <class T, class Combine>
void define_reduction(InstructionSet& set, const std::string& name, Combine) {
    set.define("redux." + name + suffix<T>(), 3, [](Step& step) {
        step.require_whole_warp();
        if (u32(step[2][0]) != Lanes::ALL) throw Fault{"redux over part of a warp is not emulated"};
        T total = from_bits<T>(step[1][0]);
        for (int lane = 1; lane < LANES; lane++) {
            total = Combine()(total, from_bits<T>(step[1][lane]));
        }
        std::fill_n(step[0].lanes, LANES, to_bits(total));
    });
}

template <class T>
void define_integer_reductions(InstructionSet& set) {
    define_reduction<T>(set, "add", [](T a, T b) { return a + b; });
    define_reduction<T>(set, "min", [](T a, T b) { return std::min(a, b); });
    define_reduction<T>(set, "max", [](T a, T b) { return std::max(a, b); });
}

// elect leader|is_leader, members
void elect(Step& step) {
    int leader = *step.active.begin();
    for (int lane : step.active) {
        step[0][lane] = leader;
        step[1][lane] = lane == leader;
    }
}

}  // namespace

void define_exchanges(InstructionSet& set) {
    set.define("shfl.up.u32", 5, shuffle<Shuffle::UP>);
    set.define("shfl.down.u32", 5, shuffle<Shuffle::DOWN>);
    set.define("shfl.bfly.u32", 5, shuffle<Shuffle::BUTTERFLY>);
    set.define("shfl.idx.u32", 5, shuffle<Shuffle::INDEX>);
    define_integer_reductions<s32>(set);
    define_integer_reductions<u32>(set);
    define_reduction<F32>(set, "min", [](F32 a, F32 b) { return smaller(a, b); });
    define_reduction<F32>(set, "max", [](F32 a, F32 b) { return larger(a, b); });
    set.define("elect", 3, elect);
}
