// A cache of keys and values whose sequences each have a length on the device.
#include "fault.cuh"
#include "rows.cuh"

// The position of a token for which there is no room. An embedding takes it as padding.
constexpr u32 NOWHERE = 0xFFFFFFFF;

// One block. If any sequence is full, none grows.
KERNEL cache_positions(const u32 *lengths, u64 batch, u64 count, u64 capacity, Fault *fault, u32 *positions) {
  bool is_full = false;
  for (u64 sequence = threadIdx.x; sequence < batch; sequence += blockDim.x) {
    if (lengths[sequence] + count <= capacity) continue;
    fault->raise(Finding::FullCache, sequence, capacity);
    is_full = true;
  }
  is_full = __syncthreads_or(is_full);
  for (u64 at = threadIdx.x; at < batch * count; at += blockDim.x) positions[at] = is_full ? NOWHERE : lengths[at / count] + at % count;
}

KERNEL cache_advance(const u32 *positions, u64 batch, u64 count, u32 *lengths) {
  const u64 sequence = thread_index();
  if (sequence < batch && positions[sequence * count] != NOWHERE) lengths[sequence] += count;
}

// A layer is `[batch, 2 heads, capacity, size]`, with the keys' heads first.
struct Sizes {
  u64 batch, heads, count, capacity, size;
};
static_assert(sizeof(Sizes) == 40);

template <typename T> INLINE void store(Sizes sizes, Rows<T> keys, Rows<T> values, const u32 *positions, T *layer) {
  const Spot<T> spot(sizes.size);
  const u64 token = spot.row % sizes.count, matrix = spot.row / sizes.count;
  const u64 sequence = matrix / (2 * sizes.heads), head = matrix % (2 * sizes.heads);
  if (sequence >= sizes.batch) return;
  const u64 position = positions[sequence * sizes.count + token];
  if (position >= sizes.capacity) return;
  const u64 row = (sequence * sizes.heads + head % sizes.heads) * sizes.count + token;
  T *target = layer + (matrix * sizes.capacity + position) * sizes.size;
  read(head < sizes.heads ? keys.row(row) : values.row(row), spot.slot).store(target + spot.slot.column, spot.slot.left);
}

#define STORE(T) \
  KERNEL cache_store_##T(Sizes sizes, Rows<T> k, Rows<T> v, const u32 *positions, T *layer) { store(sizes, k, v, positions, layer); }
FOR_EACH_NARROW_FLOAT(STORE)
