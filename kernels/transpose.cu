// A transposition that reads and writes whole cache lines. It moves bits, so it serves every dtype.
#include "common.cuh"

constexpr u32 THREADS = 256;
// The packets in a row of a tile, which is square and 128 bytes wide.
constexpr u32 PACKETS = 8;

template <typename T> INLINE void transpose(const T *source, T *target, u64 rows, u64 cols) {
  constexpr u32 LANES = Packet<T>::LANES, SIDE = PACKETS * LANES;
  // Row r keeps its packet p at p ^ (r / LANES), so that a column is spread over all the banks.
  __shared__ Packet<T> tile[SIDE][PACKETS];

  u32 tiles_per_row = (cols + SIDE - 1) / SIDE;
  u64 top = u64(blockIdx.x / tiles_per_row) * SIDE, left = u64(blockIdx.x % tiles_per_row) * SIDE;
  u32 p = threadIdx.x % PACKETS;

  u64 col = left + p * LANES;
  for (u32 r = threadIdx.x / PACKETS; r < SIDE; r += THREADS / PACKETS) {
    Packet<T> packet{};
    if (top + r < rows && col < cols) packet = Packet<T>::load(source + (top + r) * cols + col, cols - col);
    tile[r][p ^ (r / LANES)] = packet;
  }
  __syncthreads();

  u64 row = top + p * LANES;
  for (u32 c = threadIdx.x / PACKETS; c < SIDE; c += THREADS / PACKETS) {
    if (left + c >= cols || row >= rows) return;
    Packet<T> packet;
#pragma unroll
    for (u32 i = 0; i < LANES; i++) packet.lane[i] = tile[p * LANES + i][(c / LANES) ^ p].lane[c % LANES];
    T *first = target + (left + c) * rows + row;
    // nvcc would fold a plain 16-byte store into the narrow ones beside it, but not this intrinsic.
    if (rows - row >= LANES && Packet<T>::is_aligned(first))
      __stwb(reinterpret_cast<uint4 *>(first), reinterpret_cast<const uint4 &>(packet));
    else
      packet.store(first, rows - row);
  }
}

#define TRANSPOSE(T)                                                                                   \
  KERNEL __launch_bounds__(THREADS) transpose_##T(const T *source, T *target, u64 rows, u64 cols) { \
    transpose(source, target, rows, cols);                                                             \
  }
TRANSPOSE(u8) TRANSPOSE(u16) TRANSPOSE(u32) TRANSPOSE(u64)
