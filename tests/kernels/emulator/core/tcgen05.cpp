// sm_100's tensor cores, which sum in a tensor memory and report through mbarriers.
//
// A product is computed as late as it may be: when a warp waits on the mbarrier of a later commit.
// So a kernel that takes a result early, or reuses an operand's memory early, gets wrong values.
#include "tiles.h"

namespace {

constexpr u32 TENSOR_ROWS = 128;
constexpr u32 TENSOR_COLUMNS = 512;

// An address in tensor memory has the row in its upper half, and the column in its lower.
u32& cell(Machine& machine, u32 address, u32 row, u32 column) {
    row += address >> 16;
    column += address & 0xffff;
    if (machine.tensor_memory.empty() || row >= TENSOR_ROWS || column >= TENSOR_COLUMNS) {
        throw Fault{"tensor memory address out of bounds", address};
    }
    return machine.tensor_memory[row * TENSOR_COLUMNS + column];
}

// tcgen05.alloc [result], columns. Triton allocates once, so the result is always address zero.
void allocate(Step& step) {
    Machine& machine = step.machine;
    machine.tensor_memory.assign(TENSOR_ROWS * TENSOR_COLUMNS, ~0u);
    const u8 zero[4] = {};
    machine.shared.write(step.address(0, 0), sizeof zero, zero, machine.accessor);
}

// tcgen05.ld {d...}, [address], split   and   tcgen05.st [address], split, {a...}
//
// Each lane moves part of its own row. With SPLIT, two halves of the warp share 16 rows, and the
// second starts `split` columns further on. Without SPLIT there is no such operand.
template <bool STORES, bool SPLIT>
void move(Step& step) {
    step.require_whole_warp();
    int count = step.instruction.vector_size;
    int address_operand = STORES ? 0 : count;
    int first_value = STORES ? 2 + SPLIT : 0;
    for (int lane = 0; lane < LANES; lane++) {
        u32 address = step.address(address_operand, lane);
        if (int(address >> 16) / LANES != step.warp.index % 4) {
            throw Fault{"a warp used another warp's rows of tensor memory", address};
        }
        u32 row = SPLIT ? lane % 16 : lane;
        u32 column = SPLIT && lane >= 16 ? step[address_operand + 2][lane] : 0;
        for (int k = 0; k < count; k++) {
            u32& value = cell(step.machine, address, row, column + k);
            if constexpr (STORES) {
                value = step[first_value + k][lane];
            } else {
                step[first_value + k][lane] = value;
            }
        }
    }
}

// The fields of a product's "instruction descriptor".
struct Shape {
    int rows;
    int columns;
    Element a;
    Element b;
    bool a_transposed;
    bool b_transposed;

    explicit Shape(const QueuedProduct& product) {
        auto field = [&](int shift, int bits) {
            return product.descriptor >> shift & ((1 << bits) - 1);
        };
        auto element = [&](u32 code) {
            if (code > 1) throw Fault{"tcgen05.mma of this type is not emulated"};
            return Element(code + int(product.is_8_bit ? Element::E4M3 : Element::F16));
        };
        rows = 16 * field(24, 5);
        columns = 8 * field(17, 6);
        a = element(field(7, 3));
        b = element(field(10, 3));
        a_transposed = field(15, 1);
        b_transposed = field(16, 1);
    }
};

// Calls `visit(a, b, row)` for each 16 rows of a product, with their first row in tensor memory.
template <class Read, class Visit>
void for_each_tile(Machine& machine, const QueuedProduct& product, Read read, Visit visit) {
    Shape shape(product);
    Tile a(shape.a, WARP_ROWS);
    Tile b(shape.b, shape.columns);
    SharedMatrix(product.b, shape.b_transposed).copy_to(b, 0, read);
    for (int first = 0; first < shape.rows; first += WARP_ROWS) {
        int row = shape.rows == 64 ? 2 * first : first;  // 64 rows take half of each warp's
        if (product.a_in_tensor_memory) {
            for (int line = 0; line < WARP_ROWS; line++) {
                for (int k = 0; k < DEPTH_BYTES / 4; k++) {
                    a.word(line, k) = cell(machine, product.a, row + line, k);
                }
            }
        } else {
            SharedMatrix(product.a, shape.a_transposed).copy_to(a, first, read);
        }
        visit(a, b, row);
    }
}

void compute(Machine& machine, const QueuedProduct& queued) {
    auto read = [&](u32 address) { return machine.shared.read_in_background(address, 16); };
    for_each_tile(machine, queued, read, [&](const Tile& a, const Tile& b, int first_row) {
        Product product(a, b, machine.counts);
        for (int row = 0; row < WARP_ROWS; row++) {
            for (int column = 0; column < b.count; column++) {
                u32& sum = cell(machine, queued.accumulator, first_row + row, column);
                float before = queued.accumulates ? bit_cast<float>(sum) : 0;
                sum = bit_cast<u32>(before + product.columns[column][row]);
            }
        }
    });
}

// tcgen05.mma [accumulator], a, b, descriptor, accumulates
template <bool IS_8_BIT, bool A_IN_TENSOR_MEMORY>
void issue(Step& step) {
    Machine& machine = step.machine;
    int b_operand = A_IN_TENSOR_MEMORY ? 4 : 3;
    for (int lane : step.active) {
        QueuedProduct product = {
            .mbarrier = 0,
            .accumulator = u32(step.address(0, lane)),
            .a = A_IN_TENSOR_MEMORY ? u32(step.address(2, lane)) : step[2][lane],
            .b = step[b_operand][lane],
            .descriptor = u32(step[b_operand + 1][lane]),
            .is_8_bit = IS_8_BIT,
            .a_in_tensor_memory = A_IN_TENSOR_MEMORY,
            .accumulates = from_bits<bool>(step[b_operand + 2][lane]),
        };
        // The real product may also start at once, so its operands must be ready now.
        auto read = [&](u32 address) { return machine.shared.read(address, 16, machine.accessor); };
        for_each_tile(machine, product, read, [](const Tile&, const Tile&, int) {});
        machine.products.push_back(product);
        machine.counts.tensor_instructions++;
    }
}

// tcgen05.commit [mbarrier]
void commit(Step& step) {
    for (int lane : step.active) step.machine.products.push_back({u32(step.address(0, lane))});
}

// An mbarrier's first byte holds the parity of its phase. Each commit completes a phase.
u8& parity_of(Machine& machine, u32 mbarrier) { return *machine.shared.at(mbarrier, 8); }

// mbarrier.init [mbarrier], arrivals
void initialize(Step& step) {
    const u8 zero[8] = {};
    for (int lane : step.active) {
        if (u32(step[2][lane]) != 1) throw Fault{"an mbarrier of several arrivals is not emulated"};
        step.machine.shared.write(step.address(0, lane), sizeof zero, zero, step.machine.accessor);
    }
}

// mbarrier.inval [mbarrier]
void invalidate(Step& step) {
    for (int lane : step.active) {
        u32 mbarrier = step.address(0, lane);
        for (const QueuedProduct& queued : step.machine.products) {
            if (queued.mbarrier == mbarrier) throw Fault{"an unawaited mbarrier ends", mbarrier};
        }
    }
}

// mbarrier.try_wait.parity is_complete, [mbarrier], parity
void try_wait(Step& step) {
    step.require_whole_warp();
    Machine& machine = step.machine;
    auto is_complete = [&] { return parity_of(machine, step.address(1, 0)) != (step[3][0] & 1); };
    for (; !is_complete() && !machine.products.empty(); machine.products.pop_front()) {
        const QueuedProduct& oldest = machine.products.front();
        if (oldest.mbarrier) {
            parity_of(machine, oldest.mbarrier) ^= 1;
        } else {
            compute(machine, oldest);
        }
    }
    step.warp.stalled = !is_complete();
    std::fill_n(step[0].lanes, LANES, is_complete());
}

}  // namespace

void define_tcgen05(InstructionSet& set) {
    set.define("tcgen05.alloc.shared.u32", 2, allocate);
    set.define("tcgen05.ld.32x32b.u32", 2, move<false, false>);
    set.define("tcgen05.st.32x32b.u32", 2, move<true, false>);
    set.define("tcgen05.ld.16x32bx2.u32", 3, move<false, true>);
    set.define("tcgen05.st.16x32bx2.u32", 3, move<true, true>);
    set.define("tcgen05.mma.kind::f16", 5, issue<false, false>);
    set.define("tcgen05.mma.kind::f8f6f4", 5, issue<true, false>);
    set.define("tcgen05.mma.kind::f16.a_in_tensor_memory", 5, issue<false, true>);
    set.define("tcgen05.mma.kind::f8f6f4.a_in_tensor_memory", 5, issue<true, true>);
    set.define("tcgen05.commit.mbarrier::arrive::one.shared.u64", 1, commit);
    set.define("mbarrier.init.shared.u64", 2, initialize);
    set.define("mbarrier.inval.shared.u64", 1, invalidate);
    set.define("mbarrier.try_wait.parity.shared.u64", 3, try_wait);
}
