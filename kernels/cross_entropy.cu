// Cross-entropy over rows of logits. `ops/cross_entropy/mod.rs` has the formulas.
#include <float.h>

#include "indices.cuh"
#include "rows.cuh"

struct Rule {
  i64 ignored[2];
  f32 smoothing;
  u32 normalises;  // Or else the rows are log-probabilities already.

  INLINE bool ignores(i64 target) const { return target == ignored[0] || target == ignored[1]; }
};
static_assert(sizeof(Rule) == 24);

// A probability is exp(logit - shift) * factor.
struct alignas(8) Softmax {
  f32 shift, factor;
};

template <typename T>
INLINE void row_losses(Teams teams, Rule rule, Rows<T> logits, Indices targets, Fault *fault, f32 *losses, Softmax *softmax) {
  const Share<T> share(teams);
  const T *row = logits.row(share.row);
  const i64 target = share.width ? targets[share.row] : 0;
  // One pass: the sum follows the largest value so far. Starting finite avoids inf - inf.
  f32 largest = -FLT_MAX, total = 0, plain_sum = 0;
  if (rule.normalises && !rule.ignores(target))
    share.for_each([&](Slot slot) {
      const auto values = read(row, slot);
      const f32 before = largest;
      for_each_lane<T>(slot, [&](u32 lane) { largest = fmaxf(largest, widen(values.lane[lane])); });
      total *= power_of_e(before - largest);
      for_each_lane<T>(slot, [&](u32 lane) {
        total += power_of_e(widen(values.lane[lane]) - largest);
        plain_sum += widen(values.lane[lane]);
      });
    });
  const f32 shift = share.max(largest);
  total = share.sum(total * power_of_e(largest - shift));
  if (rule.smoothing > 0) plain_sum = share.sum(plain_sum);
  if (!share.leads()) return;

  f32 loss = 0;
  Softmax saved{INFINITY, 0};
  if (rule.ignores(target)) {
  } else if (u64(target) >= teams.width) {
    fault->raise(Finding::BadTarget, target, teams.width);
    loss = saved.factor = NAN;
  } else if (rule.normalises) {
    f32 gap = shift - widen(row[target]);
    if (rule.smoothing > 0) gap = (1 - rule.smoothing) * gap + rule.smoothing * (shift - plain_sum / f32(teams.width));
    loss = gap + logf(total);
    saved = {shift, 1 / total};
  } else {
    loss = -widen(row[target]);
  }
  losses[share.row] = loss;
  softmax[share.row] = saved;
}

// One block. `portion` is what each row counts for in the result.
TEAM_KERNEL cross_entropy_total(Rule rule, u32 averages, const f32 *losses, Indices targets, u64 rows, f32 *loss, f32 *portion) {
  f32 sum = 0, count = 0;
  for (u64 row = threadIdx.x; row < rows; row += blockDim.x) {
    sum += losses[row];
    count += !rule.ignores(targets[row]);
  }
  sum = team_sum(sum, blockDim.x);
  count = averages ? team_sum(count, blockDim.x) : 1;
  if (threadIdx.x) return;
  *loss = sum / count;
  *portion = count ? 1 / count : 0;
}

// `weights` has one value for each row, or one for all, or is null for ones. `output` may be the logits.
template <typename T>
INLINE void gradient(u64 rows, u64 width, Rule rule, Rows<T> logits, Indices targets, const Softmax *softmax,
                     Rows<f32> weights, T *output) {
  const Spot<T> spot(width);
  if (spot.row >= rows) return;
  const i64 target = targets[spot.row];
  if (rule.ignores(target)) return write(output + spot.row * width, spot.slot, [](u32) { return 0.0f; });

  const auto values = read(logits.row(spot.row), spot.slot);
  const Softmax saved = softmax[spot.row];
  const f32 weight = weights.data ? *weights.row(spot.row) : 1, spread = rule.smoothing / f32(width);
  const u64 target_lane = target - spot.slot.column;
  write(output + spot.row * width, spot.slot, [&](u32 lane) {
    const f32 wanted = lane == target_lane ? spread + (1 - rule.smoothing) : spread;
    return fmaf(power_of_e(widen(values.lane[lane]) - saved.shift), saved.factor, -wanted) * weight;
  });
}

#define CROSS_ENTROPY(T)                                                                                         \
  TEAM_KERNEL cross_entropy_##T(Teams teams, Rule rule, Rows<T> logits, Indices targets, Fault *fault,           \
                                f32 *losses, Softmax *softmax) {                                                 \
    row_losses(teams, rule, logits, targets, fault, losses, softmax);                                            \
  }                                                                                                              \
  KERNEL cross_entropy_backward_##T(u64 rows, u64 width, Rule rule, Rows<T> logits, Indices targets,             \
                                    const Softmax *softmax, Rows<f32> weights, T *output) {                      \
    gradient(rows, width, rule, logits, targets, softmax, weights, output);                                      \
  }
FOR_EACH_NARROW_FLOAT(CROSS_ENTROPY)
