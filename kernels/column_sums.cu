// The sums of a matrix's columns, in F32 and in a fixed order.
#include "rows.cuh"

// A block has ACROSS threads side by side, which read one cache line, and DOWN such lines.
constexpr u32 ACROSS = 8, DOWN = 32;

// Each of `parts` blocks down the matrix takes every so many rows, and writes one row of sums.
template <typename T> INLINE void sum_columns(u64 rows, u64 width, u32 parts, Rows<T> matrix, void *output, FloatKind kind) {
  constexpr u32 LANES = Packet<T>::LANES, COLUMNS = ACROSS * LANES;
  __shared__ f32 partial[DOWN][COLUMNS + 1];
  const u32 part = blockIdx.x % parts, down = threadIdx.x / ACROSS, across = threadIdx.x % ACROSS * LANES;
  const u64 first = u64(blockIdx.x / parts) * COLUMNS, column = first + across;

  f32 sums[LANES] = {};
  if (column < width)
    for (u64 row = part * DOWN + down; row < rows; row += parts * DOWN) {
      const auto values = Packet<T>::load(matrix.row(row) + column, width - column);
      UNROLL for (u32 lane = 0; lane < LANES; lane++) sums[lane] += widen(values.lane[lane]);
    }
  UNROLL for (u32 lane = 0; lane < LANES; lane++) partial[down][across + lane] = sums[lane];
  __syncthreads();

  if (threadIdx.x >= COLUMNS || first + threadIdx.x >= width) return;
  f32 sum = 0;
  for (u32 line = 0; line < DOWN; line++) sum += partial[line][threadIdx.x];
  const u64 at = part * width + first + threadIdx.x;
  if (kind == FloatKind::F32) static_cast<f32 *>(output)[at] = sum;
  else if (kind == FloatKind::F16) static_cast<f16 *>(output)[at] = narrow<f16>(sum);
  else static_cast<bf16 *>(output)[at] = narrow<bf16>(sum);
}

#define COLUMN_SUMS(T)                                                                            \
  KERNEL column_sums_##T(u64 rows, u64 width, u32 parts, Rows<T> matrix, void *output, FloatKind kind) { \
    sum_columns(rows, width, parts, matrix, output, kind);                                        \
  }
FOR_EACH_NARROW_FLOAT(COLUMN_SUMS)
