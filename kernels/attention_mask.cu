// Finds what each tile of a mask holds, so that attention reads only those that it must.
#include "attention_problem.cuh"

using namespace attention;

constexpr int THREADS = 128, AT_ONCE = 4;

// A block has one tile of `height` by `width` in a matrix of `rows` by `columns`. Both widths are multiples of 4.
KERNEL __launch_bounds__(THREADS) attention_survey(const f32 *bias, int rows, int columns, int height, int width, u8 *holds) {
  const u32 across = (columns + width - 1) / width, down = (rows + height - 1) / height;
  const int left = blockIdx.x % across * width, top = blockIdx.x / across % down * height;
  const f32 *corner = bias + (i64(blockIdx.x / across / down) * rows + top) * columns + left;
  const int row_packets = min(width, columns - left) / 4, packets = min(height, rows - top) * row_packets;

  bool visible = false, hidden = false, non_zero = false;
  ROLLED for (int first = threadIdx.x; first < packets; first += AT_ONCE * THREADS)
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int at = min(first + i * THREADS, packets - 1);
      const auto packet = reinterpret_cast<const Packet<f32> *>(corner + i64(at / row_packets) * columns)[at % row_packets];
      UNROLL for (const f32 value : packet.lane) {
        visible |= value != -INFINITY;
        hidden |= value == -INFINITY;
        non_zero |= value != 0;
      }
    }
  u8 all = __syncthreads_or(visible) ? VISIBLE : 0;
  all |= __syncthreads_or(hidden) ? HIDDEN : 0;
  all |= __syncthreads_or(non_zero) ? NON_ZERO : 0;
  if (threadIdx.x == 0) holds[blockIdx.x] = all;
}
