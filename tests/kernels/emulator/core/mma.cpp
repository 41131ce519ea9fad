// Tensor cores that sum in registers: `mma.sync`, and sm_90's `wgmma`.
#include "tiles.h"

namespace {

template <class T>
void widen(const Tile& tile, float* values) {
    auto* narrow = reinterpret_cast<const T*>(tile.lines);
    for (int k = 0; k < tile.count * tile.depth(); k++) values[k] = narrow[k];
}

void widen(const Tile& tile, float* values) {
    switch (tile.element) {
        case Element::F16: return widen<F16>(tile, values);
        case Element::BF16: return widen<BF16>(tile, values);
        case Element::E4M3: return widen<E4M3>(tile, values);
        case Element::E5M2: return widen<E5M2>(tile, values);
    }
}

}  // namespace

Product::Product(const Tile& a, const Tile& b, Counts& counts) {
    using Column = float __attribute__((vector_size(sizeof columns[0])));
    int depth = a.depth();
    float a_rows[WARP_ROWS * DEPTH_BYTES];
    float b_columns[MAX_COLUMNS * DEPTH_BYTES];
    widen(a, a_rows);
    widen(b, b_columns);

    Column a_columns[DEPTH_BYTES];
    for (int k = 0; k < depth; k++) {
        for (int row = 0; row < WARP_ROWS; row++) a_columns[k][row] = a_rows[row * depth + k];
    }
    for (int first = 0; first < b.count; first += 4) {  // four sums at once hide their latency
        const float* four = &b_columns[first * depth];
        Column sums[4] = {};
        for (int k = 0; k < depth; k++) {
            for (int j = 0; j < 4; j++) sums[j] += a_columns[k] * four[j * depth + k];
        }
        std::memcpy(columns[first], sums, sizeof sums);
    }
    counts.tensor_flops += 2 * WARP_ROWS * b.count * depth;
}

namespace {

// In a fragment, four neighbouring lanes share a line. A's four registers are the upper and lower
// eight rows of the first half of the depth, and then of the second.
void read_a_fragment(Step& step, int first_operand, Tile& a) {
    for (int k = 0; k < 4; k++) {
        Register& words = step[first_operand + k];
        for (int lane = 0; lane < LANES; lane++) {
            a.word(k % 2 * 8 + lane / 4, k / 2 * 4 + lane % 4) = words[lane];
        }
    }
}

void read_b_fragment(Step& step, int first_operand, Tile& b) {
    for (int k = 0; k < 2; k++) {
        Register& words = step[first_operand + k];
        for (int lane = 0; lane < LANES; lane++) b.word(lane / 4, k * 4 + lane % 4) = words[lane];
    }
}

// Writes the product to the first operand, plus the vector at `addend` if there is one. Each four
// registers hold eight columns: a pair of columns in the upper eight rows, and then in the lower.
void write_sums(Step& step, const Product& product, std::optional<int> addend) {
    for (int k = 0; k < step.instruction.vector_size; k++) {
        Register sums = addend ? step[*addend + k] : Register{};
        const auto* corner = &product.columns[k / 4 * 8 + k % 2][k / 2 % 2 * 8];
        for (int lane = 0; lane < LANES; lane++) {
            float term = corner[lane % 4 * 2 * WARP_ROWS + lane / 4];
            sums[lane] = to_bits(F32(from_bits<F32>(sums[lane]) + term));
        }
        step[k] = sums;
    }
}

// mma {d x 4}, {a x 4}, {b x 2}, {c x 4}
void mma(Step& step, Element a_element, Element b_element) {
    step.require_whole_warp();
    Tile a(a_element, WARP_ROWS);
    Tile b(b_element, 8);
    read_a_fragment(step, 4, a);
    read_b_fragment(step, 8, b);
    write_sums(step, Product(a, b, step.machine.counts), 10);
    step.machine.counts.tensor_instructions++;
}

// wgmma {d...}, a, b, accumulates, a_sign, b_sign, a_transposed, b_transposed
//
// Each warp of a group of four computes its own 16 rows, at once. The scheduler repeats the reads
// of shared memory until they are awaited, since the real ones may happen at any time until then.
void wgmma(Step& step, Element a_element, Element b_element, bool a_in_registers) {
    step.require_whole_warp();
    Machine& machine = step.machine;
    int a_operand = step.instruction.vector_size;
    int b_operand = a_operand + (a_in_registers ? 4 : 1);
    auto setting = [&](int index) { return s32(step[b_operand + 1 + index][0]); };
    if (setting(1) != 1 || setting(2) != 1) throw Fault{"a negated wgmma is not emulated"};
    bool may_transpose = size_of(b_element) == 2;
    auto read = [&](u32 address) {
        step.warp.wgmma_reads.add(address);
        return machine.shared.read(address, 16, machine.accessor);
    };

    Tile a(a_element, WARP_ROWS);
    Tile b(b_element, 2 * step.instruction.vector_size);
    int place_in_group = step.warp.index % 4;
    if (a_in_registers) {
        read_a_fragment(step, a_operand, a);
    } else {
        SharedMatrix matrix(step[a_operand][0], may_transpose && setting(3));
        matrix.copy_to(a, place_in_group * WARP_ROWS, read);
    }
    SharedMatrix matrix(step[b_operand][0], may_transpose && setting(a_in_registers ? 3 : 4));
    matrix.copy_to(b, 0, read);
    auto addend = setting(0) & 1 ? std::optional(0) : std::nullopt;
    write_sums(step, Product(a, b, machine.counts), addend);
    machine.counts.tensor_instructions += place_in_group == 0;
}

template <Element A, Element B>
void define_products(InstructionSet& set, const std::string& types) {
    constexpr bool IS_16_BIT = size_of(A) == 2;
    std::string shape = IS_16_BIT ? "m16n8k16" : "m16n8k32";
    set.define("mma." + shape + ".row.col.f32." + types + ".f32", 4,
               [](Step& step) { mma(step, A, B); });
    set.define("wgmma.mma_async.f32." + types, IS_16_BIT ? 8 : 6,
               [](Step& step) { wgmma(step, A, B, false); });
    set.define("wgmma.mma_async.f32." + types + ".a_in_registers", IS_16_BIT ? 7 : 6,
               [](Step& step) { wgmma(step, A, B, true); });
}

}  // namespace

void define_mma(InstructionSet& set) {
    define_products<Element::F16, Element::F16>(set, "f16.f16");
    define_products<Element::BF16, Element::BF16>(set, "bf16.bf16");
    define_products<Element::E4M3, Element::E4M3>(set, "e4m3.e4m3");
    define_products<Element::E5M2, Element::E5M2>(set, "e5m2.e5m2");
    set.define("wgmma.commit_group", 0, [](Step& step) { step.warp.wgmma_reads.commit(); });
    set.define("wgmma.wait_group", 1, [](Step& step) {
        step.warp.wgmma_reads.wait_until_at_most(step[0][0], [](u32) {});
    });
}
