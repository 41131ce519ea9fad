// Finds races by stamping each byte with the last warp that wrote it and the last that read it.
//
// Time is counted in epochs. One begins with each program and after each barrier. Two accesses are
// unordered if they come from different warps in one epoch, or from different programs. They race
// if one of them changes the byte, so warps that store the same value do not.
#pragma once

#include <sys/mman.h>

#include <memory>

#include "formats.h"

// Thrown when a kernel does what a GPU would trap on, or would do differently from run to run.
struct Fault {
    const char* what;
    u64 address = 0;
};

using Stamp = u32;  // an epoch and a warp, or zero for a byte that is untouched
constexpr int WARP_BITS = 6;
constexpr Stamp SEVERAL_WARPS = (1 << WARP_BITS) - 1;
constexpr Stamp IN_FLIGHT = ~0u;  // the byte is the target of a `cp.async` that has not landed

// The warp that is running, and when.
struct Accessor {
    Stamp self;
    Stamp epoch_start;
    Stamp program_start;

    bool is_other_warp(Stamp stamp) const { return (stamp >= epoch_start) & (stamp != self); }
    bool is_other_program(Stamp stamp) const { return (stamp != 0) & (stamp < program_start); }
    bool is_unordered(Stamp stamp) const { return is_other_warp(stamp) | is_other_program(stamp); }
};

class RaceDetector {
  public:
    // The detector watches the addresses from `base` up to `base + size`.
    RaceDetector(u64 base, u64 size) : base(base), writers(zeroed(size)), readers(zeroed(size)) {}

    // The loop has no branch, so that it becomes a few vector instructions.
    [[gnu::always_inline]] void read(u64 address, int size, Accessor by) {
        const Stamp* __restrict writer = &writers[address - base];
        Stamp* __restrict reader = &readers[address - base];
        u32 races = 0;
        for (int k = 0; k < size; k++) {
            races |= by.is_unordered(writer[k]);
            Stamp latest = by.is_other_warp(reader[k]) ? by.epoch_start | SEVERAL_WARPS : by.self;
            reader[k] = by.is_other_program(reader[k]) ? reader[k] : latest;
        }
        for (int k = 0; races && k < size; k++) check_writer(address + k, by);
    }

    // Bit k of `changed` says whether byte k gets a new value.
    [[gnu::always_inline]] void write(u64 address, int size, u32 changed, Accessor by) {
        Stamp* __restrict writer = &writers[address - base];
        const Stamp* __restrict reader = &readers[address - base];
        u32 suspect = 0;
        for (int k = 0; k < size; k++) {
            suspect |= by.is_unordered(writer[k]) | by.is_unordered(reader[k]);
        }
        for (int k = 0; suspect && k < size; k++) {
            if (changed >> k & 1 || writer[k] == IN_FLIGHT) {
                check_writer(address + k, by);
                check_reader(address + k, by);
            }
        }
        std::fill_n(writer, size, by.self);
    }

    bool is_in_flight(u64 address) const { return writers[address - base] == IN_FLIGHT; }

    void set_writer(u64 address, int size, Stamp stamp) {
        std::fill_n(&writers[address - base], size, stamp);
    }

  private:
    using Stamps = std::shared_ptr<Stamp[]>;

    // A large tensor's stamps take memory only where they are touched, so it may exceed the RAM.
    static Stamps zeroed(u64 count) {
        if (count < 1 << 18) return Stamps(new Stamp[count]());
        u64 size = count * sizeof(Stamp);
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (pages == MAP_FAILED) throw Fault{"the emulator has no memory to watch for races"};
        return Stamps(static_cast<Stamp*>(pages), [size](Stamp* stamps) { munmap(stamps, size); });
    }

    void check_writer(u64 address, Accessor by) const {
        Stamp stamp = writers[address - base];
        if (stamp == IN_FLIGHT) throw Fault{"race with a cp.async that has not landed", address};
        if (by.is_other_warp(stamp)) throw Fault{"race between warps after a write", address};
        if (by.is_other_program(stamp)) throw Fault{"race between programs after a write", address};
    }

    void check_reader(u64 address, Accessor by) const {
        Stamp stamp = readers[address - base];
        if (by.is_other_warp(stamp)) throw Fault{"race between warps after a read", address};
        if (by.is_other_program(stamp)) throw Fault{"race between programs after a read", address};
    }

    u64 base;
    Stamps writers;
    Stamps readers;
};
