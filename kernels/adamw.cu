// AdamW over many tensors. `nn/optim/adamw/rule.rs` is the same arithmetic, in the same order.
#include "common.cuh"

constexpr u32 LANES = 8;
constexpr u32 MAX_TENSORS = 80;

struct Schedule {
  u64 steps;
  f32 rate, decay, first_correction, second_correction;
};

struct Constants {
  f32 beta1, beta2, one_minus_beta1, one_minus_beta2, epsilon;
};

// All that may change between the replays of a graph.
struct State {
  Schedule schedule;
  f64 beta1, beta2;
  Constants constants;
};
static_assert(sizeof(State) == 64);

struct Entry {
  void *parameter;
  const void *gradient;
  f32 *first, *second;
  u64 count;
  u32 first_block;
  FloatKind kind;
};

// Passed by value, so that a step uploads nothing. A kernel's parameters hold 4 KiB.
struct Table {
  Entry entry[MAX_TENSORS];
};

INLINE f32 correction(f64 beta, u64 steps) {
  f64 power = 1;
  for (; steps; steps >>= 1, beta *= beta)
    if (steps & 1) power *= beta;
  return f32(1 / (1 - power));
}

KERNEL adamw_advance(State *state) {
  u64 steps = ++state->schedule.steps;
  state->schedule.first_correction = correction(state->beta1, steps);
  state->schedule.second_correction = correction(state->beta2, steps);
}

template <typename T> INLINE void update(const Entry &entry, u64 start, const Schedule &s, const Constants &c) {
  u64 left = entry.count - start;
  T *parameters = static_cast<T *>(entry.parameter) + start;
  auto parameter = Packet<T, LANES>::load(parameters, left);
  auto gradient = Packet<T, LANES>::load(static_cast<const T *>(entry.gradient) + start, left);
  auto first = Packet<f32, LANES>::load(entry.first + start, left);
  auto second = Packet<f32, LANES>::load(entry.second + start, left);
#pragma unroll
  for (u32 i = 0; i < LANES; i++) {
    f32 g = widen(gradient.lane[i]);
    f32 m = first.lane[i] = first.lane[i] * c.beta1 + g * c.one_minus_beta1;
    f32 v = second.lane[i] = second.lane[i] * c.beta2 + g * g * c.one_minus_beta2;
    f32 direction = m * s.first_correction / (sqrtf(v * s.second_correction) + c.epsilon);
    parameter.lane[i] = narrow<T>(widen(parameter.lane[i]) * s.decay - direction * s.rate);
  }
  parameter.store(parameters, left);
  first.store(entry.first + start, left);
  second.store(entry.second + start, left);
}

// Each block serves one tensor.
KERNEL adamw_update(const __grid_constant__ Table table, u32 tensors, const State *state) {
  u32 low = 0;
  for (u32 high = tensors; high - low > 1;) {
    u32 middle = (low + high) / 2;
    (table.entry[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  const Entry entry = table.entry[low];
  u64 start = (u64(blockIdx.x - entry.first_block) * blockDim.x + threadIdx.x) * LANES;
  if (start >= entry.count) return;
  const Schedule now = state->schedule;
  const Constants constants = state->constants;
  if (entry.kind == FloatKind::F32) update<f32>(entry, start, now, constants);
  else if (entry.kind == FloatKind::F16) update<f16>(entry, start, now, constants);
  else update<bf16>(entry, start, now, constants);
}
