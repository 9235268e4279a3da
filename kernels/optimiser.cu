// AdamW and SGD over many tensors. `nn/optim/state/settings.rs` is the same arithmetic, in the same order.
//
// Every kernel of a step is given the norm of all the gradients. If that is not finite, it is skipped.
#include "fault.cuh"
#include "table.cuh"

// What an entry's addresses are. The state has a row for each moment, and one for any master copy.
enum : u32 { PARAMETER, GRADIENT, STATE, CLOCK };
constexpr u64 ROW_ALIGNMENT = 4;

struct Settings {
  f64 exact_beta[2];
  f32 beta[2], one_minus_beta[2], rate, decay, epsilon;
  u16 moments, nesterov;
};
static_assert(sizeof(Settings) == 48);

struct Tally {
  u64 taken, skipped, skipped_in_a_row;
};
static_assert(sizeof(Tally) == 24);

// A parameter's own.
struct Clock {
  u64 steps;
  f32 correction[2];
};
static_assert(sizeof(Clock) == 16);

KERNEL optimiser_configure(Settings *target, Settings settings) { *target = settings; }

KERNEL optimiser_count(Tally *tally, const f32 *norm, u64 max_skipped, Fault *fault) {
  if (isfinite(*norm)) {
    tally->taken++;
    tally->skipped_in_a_row = 0;
    return;
  }
  tally->skipped++;
  if (++tally->skipped_in_a_row >= max_skipped) fault->raise(Finding::SkippedSteps, 0, tally->skipped_in_a_row);
}

INLINE f32 correction(f64 beta, u64 steps) {
  f64 power = 1;
  for (; steps; steps >>= 1, beta *= beta)
    if (steps & 1) power *= beta;
  return f32(1 / (1 - power));
}

// One thread for each entry.
KERNEL optimiser_advance(const __grid_constant__ Table table, const Settings *settings, const f32 *norm) {
  if (threadIdx.x >= table.size || !isfinite(*norm)) return;
  Clock *clock = table.entry[threadIdx.x].at<Clock>(CLOCK, 0);
  const u64 steps = ++clock->steps;
  UNROLL for (u32 i = 0; i < 2; i++) clock->correction[i] = correction(settings->exact_beta[i], steps);
}

INLINE f32 moved(const Settings &s, const Clock &clock, f32 parameter, f32 g, f32 &first, f32 &second) {
  if (s.moments == 2) {
    first = first * s.beta[0] + g * s.one_minus_beta[0];
    second = second * s.beta[1] + g * g * s.one_minus_beta[1];
    return parameter * s.decay - first * clock.correction[0] / (sqrtf(second * clock.correction[1]) + s.epsilon) * s.rate;
  }
  g += parameter * s.decay;
  first = s.moments ? first * s.beta[0] + g : g;
  return parameter - (s.nesterov ? g + first * s.beta[0] : first) * s.rate;
}

template <typename T> INLINE void update(const Entry &entry, u64 start, const Settings &s, const Clock &clock) {
  constexpr bool HAS_MASTER = sizeof(T) < sizeof(f32);
  const u64 left = entry.count - start, pitch = (entry.count + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT;
  T *parameters = entry.at<T>(PARAMETER, start);
  f32 *state = entry.at<f32>(STATE, start);
  auto parameter = Packet<T, LANES>::load(parameters, left);
  auto gradient = Packet<T, LANES>::load(entry.at<const T>(GRADIENT, start), left);
  using Wide = Packet<f32, LANES>;
  Wide first = {}, second = {}, master;
  if (s.moments > 0) first = Wide::load(state, left);
  if (s.moments > 1) second = Wide::load(state + pitch, left);
  if constexpr (HAS_MASTER) master = Wide::load(state + s.moments * pitch, left);
  UNROLL for (u32 i = 0; i < LANES; i++) {
    f32 before = widen(parameter.lane[i]);
    if constexpr (HAS_MASTER)
      if (widen(narrow<T>(master.lane[i])) == before) before = master.lane[i];
    master.lane[i] = moved(s, clock, before, widen(gradient.lane[i]), first.lane[i], second.lane[i]);
    parameter.lane[i] = narrow<T>(master.lane[i]);
  }
  parameter.store(parameters, left);
  if (s.moments > 0) first.store(state, left);
  if (s.moments > 1) second.store(state + pitch, left);
  if constexpr (HAS_MASTER) master.store(state + s.moments * pitch, left);
}

KERNEL optimiser_update(const __grid_constant__ Table table, const Settings *settings, const f32 *norm) {
  const Entry entry = table.of_block();
  const u64 start = first_element(entry);
  if (start >= entry.count || !isfinite(*norm)) return;
  const Settings now = *settings;
  const Clock clock = *entry.at<const Clock>(CLOCK, 0);
  with_kind(entry, [&](auto like) { update<decltype(like)>(entry, start, now, clock); });
}
