// Puts operands into the forms that cuBLASLt asks for. The product itself is the library's.
#include "common.cuh"

// Copies the top left corner of one matrix of bytes into another, and zeroes what is left of that.
// Each thread writes 16 bytes of one row.
KERNEL resize(const u8 *source, u64 source_rows, u64 source_width, u8 *target, u64 rows, u64 width) {
  u64 packets_per_row = (width + 15) / 16;
  u64 row = thread_index() / packets_per_row, col = thread_index() % packets_per_row * 16;
  if (row >= rows) return;
  Packet<u8> packet{};
  if (row < source_rows && col < source_width)
    packet = Packet<u8>::load(source + row * source_width + col, source_width - col);
  packet.store(target + row * width + col, width - col);
}

// `Blocks` in scales.rs: how a stack of matrices, `rows` by `cols` in all, is cut into blocks.
struct Blocks {
  u64 rows, cols, matrix_rows, block_rows, block_cols;
};
static_assert(sizeof(Blocks) == 40);

// `Table` in scales.rs: a scale for every `line_rows` rows and 128 columns.
struct Table {
  u64 lines, depth, line_rows, line_stride, depth_stride;
};
static_assert(sizeof(Table) == 40);

INLINE u64 div_ceil(u64 a, u64 b) { return (a + b - 1) / b; }

// Each thread writes one scale. Those of padding are zero.
KERNEL tabulate_scales(const f32 *scales, Blocks blocks, f32 *target, Table table) {
  u64 index = thread_index();
  if (index >= table.lines * table.depth) return;
  u64 row = index / table.line_stride % table.lines * table.line_rows;
  u64 col = index / table.depth_stride % table.depth * 128;
  u64 block_row = row / blocks.matrix_rows * div_ceil(blocks.matrix_rows, blocks.block_rows) +
                  row % blocks.matrix_rows / blocks.block_rows;
  u64 block = block_row * div_ceil(blocks.cols, blocks.block_cols) + col / blocks.block_cols;
  target[index] = row < blocks.rows && col < blocks.cols ? scales[block] : 0.0f;
}
