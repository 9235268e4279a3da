// Tiles in shared memory, and how a block fills them.
#pragma once

#include <type_traits>

#include "common.cuh"

namespace attention {

// The threads of a block, unless its tiles would then not fit in shared memory.
constexpr int THREADS = 128;

// Starts copying 16 bytes to shared memory, or zeros, with nothing read, where `present` is false.
INLINE void start_copy(void *to, const void *from, bool present) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(u32(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from)),
                  "r"(present ? 16 : 0) : "memory");
#else
  *static_cast<uint4 *>(to) = present ? *static_cast<const uint4 *>(from) : uint4{};
#endif
}

// Waits until the whole block has come here and all its copies have arrived.
INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// Where a passing tile keeps its row `position`. The tensor cores give a lane columns 2 i, 2 i + 1,
// 2 i + 8 and 2 i + 9 of sixteen. In this order those are four neighbours, which a mask has in 16 bytes.
INLINE constexpr u32 slot(u32 position) { return (position & ~14) | (position & 2) << 2 | (position & 12) >> 1; }

// Rows of D elements in shared memory.
template <typename T, int D> struct Tile {
  static constexpr int CHUNK = 16 / sizeof(T), CHUNKS = D / CHUNK;
  // One spare chunk a row spreads a column over all the banks.
  static constexpr int PITCH = D + CHUNK;
  // The threads that copy one row.
  static constexpr int ACROSS = CHUNKS < 32 ? CHUNKS : 32;
  T *data;

  static INLINE Tile first() {
    extern __shared__ uint4 memory[];
    return {reinterpret_cast<T *>(memory)};
  }

  INLINE T *at(int row, int column) const { return data + row * PITCH + column; }
  INLINE Tile from(int row, int column = 0) const { return {at(row, column)}; }

  // The block starts filling `rows` rows: `present` (at least one) of `size` elements from `source`,
  // and the rest with zeros.
  template <bool PASSING = false> INLINE void fetch(const T *source, int stride, int rows, int present, int size) const {
    UNROLL for (int first = 0; first < D; first += ACROSS * CHUNK) {
      const int column = first + threadIdx.x % ACROSS * CHUNK, filled = column < size ? present : 0;
      const T *top = source + min(column, size - CHUNK);
      ROLLED for (int row = threadIdx.x / ACROSS; row < rows; row += blockDim.x / ACROSS)
        start_copy(at(PASSING ? slot(row) : row, column), top + i64(min(row, present - 1)) * stride, row < filled);
    }
  }

  // A product cannot skip a row whose weight is zero, and zero times NaN or infinity is NaN. So the block
  // replaces those by zeros in N rows. If there were any, `was_finite` tells where.
  template <int N> INLINE bool make_finite() const {
    // Adding one to an exponent of all ones carries into the sign.
    constexpr u32 SIGNS = sizeof(T) == 2 ? 0x80008000 : 0x80000000;
    constexpr u32 ONES = SIGNS >> (std::is_same_v<T, f16> ? 5 : 8), EXPONENTS = SIGNS - ONES;
    u32 carries = 0;
    ROLLED for (u32 chunk = threadIdx.x; chunk < N * CHUNKS; chunk += blockDim.x) {
      const auto words = *reinterpret_cast<Packet<u32> *>(at(chunk / CHUNKS, chunk % CHUNKS * CHUNK));
      UNROLL for (const u32 word : words.lane) carries |= (word & EXPONENTS) + ONES;
    }
    if (!__syncthreads_or(carries & SIGNS)) return false;
    ROLLED for (int row = threadIdx.x; row < N; row += blockDim.x) {
      was_finite(row) = true;
      ROLLED for (int column = 0; column < D; column++)
        if (!isfinite(widen(*at(row, column)))) *at(row, column) = T{}, was_finite(row) = false;
    }
    __syncthreads();
    return true;
  }

  INLINE bool &was_finite(int row) const { return *reinterpret_cast<bool *>(at(row, D)); }
};

// Copies tiles of N rows to pass a block, from a matrix of `length` rows of `size` elements. If `FULL`,
// the block is known to have `THREADS`.
template <typename T, int D, int N, bool FULL = false> struct Feed {
  static constexpr int CHUNK = Tile<T, D>::CHUNK, PITCH = Tile<T, D>::PITCH, ACROSS = Tile<T, D>::ACROSS;
  static constexpr int DOWN = THREADS / ACROSS;
  int length, size;
  // Where this thread's first chunk goes. Without the shuffle, ptxas works that out again for each tile.
  int target = __shfl_sync(WHOLE_WARP, slot(row()) * PITCH + column(), threadIdx.x % WARP);

  static INLINE int row() { return threadIdx.x / ACROSS; }
  static INLINE int column() { return threadIdx.x % ACROSS * CHUNK; }

  // The block starts filling `tile` with the rows from `position` on. Unless `FULL`, there must be one.
  INLINE void fetch(Tile<T, D> tile, const T *matrix, int stride, int position) const {
    if (!FULL && blockDim.x != THREADS)
      return tile.template fetch<true>(matrix + i64(position) * stride, stride, N, length - position, size);
    UNROLL for (int first = 0; first < D; first += ACROSS * CHUNK) {
      const int filled = first + column() < size ? length - position - row() : 0;
      const T *source = matrix + first + column() + u64(u32(position + row())) * u32(stride);
      UNROLL for (int down = 0; down < N; down += DOWN, source += u32(stride) * u64(DOWN))
        start_copy(tile.at(slot(down), first) + target, source, down < filled);
    }
  }
};

}  // namespace attention
