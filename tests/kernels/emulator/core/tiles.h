// What all generations of tensor cores share: their tiles, and the product of two.
//
// One instruction is always 32 bytes deep: 16 values of 16 bits, or 32 of 8. Sums are IEEE float32,
// which is a little more exact than a real tensor core.
#pragma once

#include "machine.h"

enum class Element { F16, BF16, E4M3, E5M2 };

constexpr int size_of(Element element) { return element <= Element::BF16 ? 2 : 1; }

constexpr int DEPTH_BYTES = 32;
constexpr int WARP_ROWS = 16;  // of A and of the result, for one warp
constexpr int MAX_COLUMNS = 256;

// Rows of A, or columns of B: a line runs along the dimension that is summed.
struct Tile {
    Element element;
    int count;
    alignas(64) u8 lines[MAX_COLUMNS][DEPTH_BYTES];

    Tile(Element element, int count) : element(element), count(count) {}

    int depth() const { return DEPTH_BYTES / size_of(element); }
    u32& word(int line, int index) { return reinterpret_cast<u32*>(lines[line])[index]; }
};

// The product of 16 rows of A with all the columns of B.
struct Product {
    alignas(64) float columns[MAX_COLUMNS][WARP_ROWS];

    Product(const Tile& a, const Tile& b, Counts& counts);
};

// A matrix in shared memory, as `wgmma` and `tcgen05.mma` describe it in 64 bits.
class SharedMatrix {
  public:
    // A matrix is stored along its lines, or if `transposed`, across them.
    SharedMatrix(u64 descriptor, bool transposed)
        : start(field(descriptor, 0)),
          leading_offset(field(descriptor, 16)),
          stride_offset(field(descriptor, 32)),
          swizzle_bytes(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
          transposed(transposed) {}

    // Fills the tile with the lines from `first` on. `read(address)` returns 16 bytes.
    template <class Read>
    void copy_to(Tile& tile, int first, Read read) const {
        if (!transposed) {
            for (int line = 0; line < tile.count; line++) {
                for (int half = 0; half < 2; half++) {
                    std::memcpy(&tile.lines[line][16 * half], read(along(first + line, half)), 16);
                }
            }
        } else if (size_of(tile.element) == 2) {
            copy_across<u16>(tile, first, read);
        } else {
            copy_across<u8>(tile, first, read);
        }
    }

  private:
    static u32 field(u64 descriptor, int shift) { return (descriptor >> shift & 0x3fff) * 16; }

    template <class T, class Read>
    void copy_across(Tile& tile, int first, Read read) const {
        constexpr int AT_ONCE = 16 / sizeof(T);
        for (int line = 0; line < tile.count; line += AT_ONCE) {
            for (int k = 0; k < tile.depth(); k++) {
                u32 address = across((first + line) * sizeof(T), k);
                auto* values = reinterpret_cast<const T*>(read(address));
                for (int j = 0; j < AT_ONCE && line + j < tile.count; j++) {
                    reinterpret_cast<T*>(tile.lines[line + j])[k] = values[j];
                }
            }
        }
    }

    // The two functions below are the "canonical layouts" of the PTX manual, K-major and MN-major.
    u32 along(u32 line, u32 half) const {
        u32 to_half = swizzle_bytes == 16 ? leading_offset : 16;
        return swizzled(line % 8 * swizzle_bytes + line / 8 * stride_offset + half * to_half);
    }

    u32 across(u32 byte, u32 k) const {
        u32 to_next_width = swizzle_bytes == 16 ? stride_offset : leading_offset;
        u32 to_next_eight = swizzle_bytes == 16 ? leading_offset : stride_offset;
        return swizzled(byte % swizzle_bytes + byte / swizzle_bytes * to_next_width +
                        k % 8 * swizzle_bytes + k / 8 * to_next_eight);
    }

    u32 swizzled(u32 offset) const {
        u32 address = start + offset;
        return address ^ (address / 128 & (swizzle_bytes / 16 - 1)) * 16;
    }

    u32 start;
    u32 leading_offset;
    u32 stride_offset;
    u32 swizzle_bytes;  // 16 if there is no swizzle
    bool transposed;
};
