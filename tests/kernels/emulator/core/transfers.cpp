// Loads, stores and copies between registers, shared memory and global memory.
#include "machine.h"

namespace {

enum class Space { GLOBAL, SHARED };

// ld {d...}, [address]. Neighbouring lanes that ask for one address share a read, as on a GPU.
template <Space SPACE, class T>
void load(Step& step) {
    Machine& machine = step.machine;
    int count = step.instruction.vector_size;
    int size = count * sizeof(T);
    const u8* source = nullptr;
    u64 previous = 0;
    for (int lane : step.active) {
        u64 address = step.address(count, lane);
        if (!source || address != previous) {
            if constexpr (SPACE == Space::GLOBAL) {
                source = machine.global.read(address, size, machine.accessor);
                machine.counts.bytes_read += size;
            } else {
                source = machine.shared.read(address, size, machine.accessor);
            }
            previous = address;
        }
        for (int k = 0; k < count; k++) step[k][lane] = reinterpret_cast<const T*>(source)[k];
    }
}

// st [address], {a...}
template <Space SPACE, class T>
void store(Step& step) {
    Machine& machine = step.machine;
    int count = step.instruction.vector_size;
    int size = count * sizeof(T);
    for (int lane : step.active) {
        T values[MAX_ACCESS / sizeof(T)];
        for (int k = 0; k < count; k++) values[k] = step[2 + k][lane];
        auto* bytes = reinterpret_cast<const u8*>(values);
        if constexpr (SPACE == Space::GLOBAL) {
            machine.global.write(step.address(0, lane), size, bytes, machine.accessor);
            machine.counts.bytes_written += size;
        } else {
            machine.shared.write(step.address(0, lane), size, bytes, machine.accessor);
        }
    }
}

// ld.param d, [parameter + offset]. A parameter's register holds its value.
template <class T>
void load_parameter(Step& step) {
    for (int lane : step.active) step[0][lane] = T(step[1][0] >> 8 * step[2][0]);
}

template <class T>
void define_loads_and_stores(InstructionSet& set, const std::string& t = suffix<T>()) {
    set.define("ld.param" + t, 2, load_parameter<T>);
    set.define("ld.global" + t, 2, load<Space::GLOBAL, T>);
    set.define("ld.shared" + t, 2, load<Space::SHARED, T>);
    if constexpr (std::is_unsigned_v<T>) {
        set.define("st.global" + t, 2, store<Space::GLOBAL, T>);
        set.define("st.shared" + t, 2, store<Space::SHARED, T>);
    }
}

// cp.async [target], [source], size, source_size. Bytes past the source's size are zeros.
void start_copy(Step& step) {
    Machine& machine = step.machine;
    for (int lane : step.active) {
        AsyncCopy copy = {u32(step.address(0, lane)), int(step[4][lane]), {}};
        if (int wanted = std::min<u32>(step[5][lane], copy.size)) {
            auto* source = machine.global.read(step.address(2, lane), copy.size, machine.accessor);
            std::memcpy(copy.bytes, source, wanted);
            machine.counts.bytes_read += wanted;
        }
        machine.shared.begin(copy, machine.accessor);
        step.warp.copies.add(copy);
    }
}

// A copy lands as late as it may, so that a wait that is missing or too weak shows as a race.
void await_copies(Step& step) {
    step.warp.copies.wait_until_at_most(step[0][0], [&](const AsyncCopy& copy) {
        step.machine.shared.land(copy, step.machine.accessor);
    });
}

// Up to four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i. In registers, each
// lane holds two neighbours from a row of each matrix, or if transposed, from a column.
template <bool TRANSPOSED>
struct Matrices {
    u16 rows[LANES][8];

    u16& held_by(int lane, int matrix, int half) {
        int line = lane / 4;
        int place = lane % 4 * 2 + half;
        return TRANSPOSED ? rows[8 * matrix + place][line] : rows[8 * matrix + line][place];
    }
};

// ldmatrix {d...}, [row]
template <bool TRANSPOSED>
void load_matrices(Step& step) {
    step.require_whole_warp();
    Machine& machine = step.machine;
    int count = step.instruction.vector_size;
    Matrices<TRANSPOSED> matrices;
    for (int row = 0; row < 8 * count; row++) {
        auto* source = machine.shared.read(step.address(count, row), 16, machine.accessor);
        std::memcpy(matrices.rows[row], source, 16);
    }
    for (int k = 0; k < count; k++) {
        Register& target = step[k];
        for (int lane = 0; lane < LANES; lane++) {
            target[lane] = matrices.held_by(lane, k, 0) | u32(matrices.held_by(lane, k, 1)) << 16;
        }
    }
}

// stmatrix [row], {a...}
template <bool TRANSPOSED>
void store_matrices(Step& step) {
    step.require_whole_warp();
    Machine& machine = step.machine;
    int count = step.instruction.vector_size;
    Matrices<TRANSPOSED> matrices;
    for (int k = 0; k < count; k++) {
        for (int lane = 0; lane < LANES; lane++) {
            matrices.held_by(lane, k, 0) = step[2 + k][lane];
            matrices.held_by(lane, k, 1) = step[2 + k][lane] >> 16;
        }
    }
    for (int row = 0; row < 8 * count; row++) {
        auto* bytes = reinterpret_cast<const u8*>(matrices.rows[row]);
        machine.shared.write(step.address(0, row), 16, bytes, machine.accessor);
    }
}

}  // namespace

void define_transfers(InstructionSet& set) {
    define_loads_and_stores<u8>(set);
    define_loads_and_stores<u16>(set);
    define_loads_and_stores<u32>(set);
    define_loads_and_stores<u64>(set);
    define_loads_and_stores<s8>(set);
    define_loads_and_stores<s16>(set);
    define_loads_and_stores<s32>(set);
    define_loads_and_stores<u32>(set, ".f32");
    set.define("cp.async.shared.global", 4, start_copy);
    set.define("cp.async.commit_group", 0, [](Step& step) { step.warp.copies.commit(); });
    set.define("cp.async.wait_group", 1, await_copies);
    set.define("ldmatrix.m8n8.shared.u16", 2, load_matrices<false>);
    set.define("ldmatrix.m8n8.trans.shared.u16", 2, load_matrices<true>);
    set.define("stmatrix.m8n8.shared.u16", 2, store_matrices<false>);
    set.define("stmatrix.m8n8.trans.shared.u16", 2, store_matrices<true>);
}
