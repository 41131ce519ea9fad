// Global and shared memory. Each access is checked for bounds, alignment and races.
#pragma once

#include <optional>
#include <vector>

#include "races.h"

constexpr int MAX_ACCESS = 32;  // bytes that one thread moves at once

// Bit k is set if byte k differs.
inline u32 differences(const u8* before, const u8* after, int size) {
    u32 changed = 0;
    for (int k = 0; k < size; k++) changed |= u32(before[k] != after[k]) << k;
    return changed;
}

// The storage of a tensor that the kernel was given.
struct Span {
    u64 address;
    u64 size;
};

// Global addresses are the host's own, so a kernel works on CPU tensors where they lie.
class GlobalMemory {
  public:
    GlobalMemory(const Span* spans, int count) {
        for (int k = 0; k < count; k++) buffers.push_back({spans[k]});
    }

    const u8* read(u64 address, int size, Accessor by) {
        Buffer& buffer = buffer_at(address, size);
        if (buffer.races) {
            buffer.races->read(address, size, by);
        } else {
            buffer.log_read(address, size, by);
        }
        return reinterpret_cast<const u8*>(address);
    }

    void write(u64 address, int size, const u8* bytes, Accessor by) {
        Buffer& buffer = buffer_at(address, size);
        if (!buffer.races) buffer.start_watching();
        auto* target = reinterpret_cast<u8*>(address);
        buffer.races->write(address, size, differences(target, bytes, size), by);
        std::memcpy(target, bytes, size);
    }

  private:
    struct Read {
        u64 address;
        int size;
        Accessor by;
    };

    // Most buffers are never written and cannot race, so reads are only logged until a write comes.
    struct Buffer {
        Span span;
        std::vector<Read> early_reads = {};
        std::optional<RaceDetector> races = {};

        bool holds(u64 address, int size) const {
            return address >= span.address && address - span.address < span.size &&
                   address - span.address + size <= span.size;
        }

        void log_read(u64 address, int size, Accessor by) {
            Read* last = early_reads.empty() ? nullptr : &early_reads.back();
            if (last && last->by.self == by.self && last->address + last->size == address) {
                last->size += size;
            } else {
                early_reads.push_back({address, size, by});
            }
        }

        void start_watching() {
            races.emplace(span.address, span.size);
            for (const Read& read : early_reads) races->read(read.address, read.size, read.by);
        }
    };

    Buffer& buffer_at(u64 address, int size) {
        if (address & (size - 1)) throw Fault{"misaligned global address", address};
        if (latest && latest->holds(address, size)) return *latest;
        for (Buffer& buffer : buffers) {
            if (buffer.holds(address, size)) return *(latest = &buffer);
        }
        throw Fault{"global address out of bounds", address};
    }

    std::vector<Buffer> buffers;
    Buffer* latest = nullptr;
};

// A `cp.async` whose bytes have been read from global memory and have not yet landed.
struct AsyncCopy {
    u32 address;
    int size;
    u8 bytes[16];
};

class SharedMemory {
  public:
    static constexpr u32 BASE = 1024;  // the address of `global_smem`, aligned for any swizzle

    explicit SharedMemory(u32 size) : bytes(size), races(BASE, size) {}

    // All ones are a NaN in each float format, so a read of what nothing wrote shows in the result.
    void poison() { std::fill(bytes.begin(), bytes.end(), 0xff); }

    [[gnu::always_inline]] const u8* read(u32 address, int size, Accessor by) {
        const u8* source = at(address, size);
        races.read(address, size, within_program(by));
        return source;
    }

    [[gnu::always_inline]] void write(u32 address, int size, const u8* source, Accessor by) {
        u8* target = at(address, size);
        races.write(address, size, differences(target, source, size), within_program(by));
        std::memcpy(target, source, size);
    }

    // Reads for a unit that works beside the warps, and so belongs to no epoch.
    const u8* read_in_background(u32 address, int size) {
        const u8* source = at(address, size);
        if (races.is_in_flight(address)) throw Fault{"race of cp.async with tcgen05.mma", address};
        return source;
    }

    // Several threads may copy to one place, where a tile has fewer values than there are threads.
    void begin(const AsyncCopy& copy, Accessor by) {
        at(copy.address, copy.size);
        if (races.is_in_flight(copy.address)) return;
        races.write(copy.address, copy.size, ~0u, within_program(by));
        races.set_writer(copy.address, copy.size, IN_FLIGHT);
    }

    void land(const AsyncCopy& copy, Accessor by) {
        std::memcpy(at(copy.address, copy.size), copy.bytes, copy.size);
        races.set_writer(copy.address, copy.size, by.self);
    }

    // Checks only bounds and alignment.
    u8* at(u32 address, int size) {
        if (address < BASE || u64(address) - BASE + size > bytes.size()) {
            throw Fault{"shared address out of bounds", address};
        }
        if (address & (size - 1)) throw Fault{"misaligned shared address", address};
        return &bytes[address - BASE];
    }

  private:
    // Each program has shared memory of its own, so the stamps of earlier programs mean nothing.
    static Accessor within_program(Accessor by) { return {by.self, by.epoch_start, 0}; }

    std::vector<u8> bytes;
    RaceDetector races;
};
