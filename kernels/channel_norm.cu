// BatchNorm and GroupNorm. `ops/channel_norm/mod.rs` explains runs and sets.
#include "rows.cuh"

struct Sets {
  u64 batch, channels, len, group;
  f64 eps;
  u64 centres;

  INLINE u64 runs() const { return batch * channels; }
  INLINE u64 members() const { return group ? group : batch; }
  INLINE u64 count() const { return runs() / members(); }
  INLINE u64 set_of(u64 run) const { return group ? run / group : run % channels; }

  template <typename Value> INLINE f64 mean_over(u64 set, Value value) const {
    f64 sum = 0;
    for (u64 member = 0; member < members(); member++) sum += value(group ? set * group + member : member * channels + set);
    return sum / members();
  }
};

static_assert(sizeof(Sets) == 48);

struct Scales {
  const f32 *mean, *variance, *weight, *bias;

  INLINE f32 scale(const Sets &sets, u64 set) const { return 1 / sqrtf(variance[set] + f32(sets.eps)); }
  INLINE f32 weight_of(const Sets &sets, u64 run) const { return weight ? weight[run % sets.channels] : 1; }
};

static_assert(sizeof(Scales) == 32);

// A thread's part of its team's run. Teams past the last have a run of no values.
template <typename T> struct Run {
  static constexpr u32 LANES = Packet<T>::LANES;
  u64 index, len, start;
  u32 member, team;

  INLINE Run(Teams teams) : index(thread_index() / teams.size), member(threadIdx.x % teams.size), team(teams.size) {
    len = index < teams.rows ? teams.width : 0;
    start = index * teams.width;
  }

  INLINE bool leads() const { return len && member == 0; }

  // The team's sum of `term(a, b)`. Where `second` is null, `b` is zero.
  template <typename Term> INLINE f32 sum(const T *first, const T *second, Term term) const {
    f32 total = 0;
    for (u64 at = member * LANES; at < len; at += team * LANES) {
      const auto a = Packet<T>::load(first + start + at, len - at);
      const auto b = second ? Packet<T>::load(second + start + at, len - at) : Packet<T>{};
      for_each_lane<T>({HELD, at, len - at}, [&](u32 lane) { total += term(widen(a.lane[lane]), widen(b.lane[lane])); });
    }
    return team_sum(total, team);
  }

  template <typename Value> INLINE void map(const T *first, const T *second, T *output, Value value) const {
    for (u64 at = member * LANES; at < len; at += team * LANES) {
      auto a = Packet<T>::load(first + start + at, len - at);
      const auto b = second ? Packet<T>::load(second + start + at, len - at) : Packet<T>{};
      UNROLL for (u32 lane = 0; lane < LANES; lane++) a.lane[lane] = narrow<T>(value(widen(a.lane[lane]), widen(b.lane[lane])));
      a.store(output + start + at, len - at);
    }
  }
};

template <typename T> INLINE void run_statistics(Run<T> run, const Sets &sets, const T *x, f32 *statistics) {
  const f32 mean = sets.centres ? run.sum(x, nullptr, [](f32 x, f32) { return x; }) / sets.len : 0;
  const f32 variance = run.sum(x, nullptr, [=](f32 x, f32) { return (x - mean) * (x - mean); }) / sets.len;
  if (run.leads()) statistics[run.index] = mean, statistics[sets.runs() + run.index] = variance;
}

KERNEL set_statistics(Sets sets, const f32 *of_runs, f32 *means, f32 *variances) {
  const u64 set = thread_index();
  if (set >= sets.count()) return;
  const f64 mean = sets.mean_over(set, [&](u64 run) { return of_runs[run]; });
  means[set] = mean;
  variances[set] = sets.mean_over(set, [&](u64 run) {
    return of_runs[sets.runs() + run] + (of_runs[run] - mean) * (of_runs[run] - mean);
  });
}

template <typename T> INLINE void normalise(Run<T> run, const Sets &sets, Scales scales, const T *x, T *output) {
  if (!run.len) return;
  const u64 set = sets.set_of(run.index);
  const f32 mean = scales.mean[set], factor = scales.scale(sets, set) * scales.weight_of(sets, run.index);
  const f32 bias = scales.bias ? scales.bias[run.index % sets.channels] : 0;
  run.map(x, nullptr, output, [=](f32 x, f32) { return fmaf(x - mean, factor, bias); });
}

template <typename T> INLINE void run_sums(Run<T> run, const Sets &sets, Scales scales, const T *x, const T *grad, f32 *sums) {
  const u64 set = run.len ? sets.set_of(run.index) : 0;
  const f32 plain = run.sum(grad, nullptr, [](f32 g, f32) { return g; }), mean = x ? scales.mean[set] : 0;
  const f32 along = x ? run.sum(grad, x, [=](f32 g, f32 x) { return g * (x - mean); }) * scales.scale(sets, set) : 0;
  if (run.leads()) sums[run.index] = plain, sums[sets.runs() + run.index] = along;
}

// Each set's mean(g), and after those its mean(g z).
KERNEL set_means(Sets sets, Scales scales, const f32 *sums, f32 *means) {
  const u64 set = thread_index();
  if (set >= sets.count()) return;
  const auto weighted = [&](const f32 *sums) {
    return f32(sets.mean_over(set, [&](u64 run) { return sums[run] * scales.weight_of(sets, run); }) / sets.len);
  };
  means[set] = sets.centres ? weighted(sums) : 0;
  means[sets.count() + set] = weighted(sums + sets.runs());
}

template <typename T>
INLINE void backward(Run<T> run, const Sets &sets, Scales scales, const f32 *means, const T *x, const T *grad, T *grad_x) {
  if (!run.len) return;
  const u64 set = sets.set_of(run.index);
  const f32 mean = scales.mean[set], scale = scales.scale(sets, set), factor = scale * scales.weight_of(sets, run.index);
  const f32 shift = means ? -means[set] * scale : 0, slope = means ? -means[sets.count() + set] * scale * scale : 0;
  run.map(grad, means ? x : nullptr, grad_x, [=](f32 g, f32 x) { return fmaf(g, factor, fmaf(x - mean, slope, shift)); });
}

// `update` in `running.rs`.
template <typename T> INLINE void update(u64 count, T *statistic, f32 *master, const f32 *batch, f64 keep, f64 take) {
  const u64 at = thread_index();
  if (at >= count) return;
  f32 before = widen(statistic[at]);
  if (master && widen(narrow<T>(master[at])) == before) before = master[at];
  const f32 moved = before * keep + batch[at] * take, after = isfinite(moved) ? moved : before;
  if (master) master[at] = after;
  statistic[at] = narrow<T>(after);
}

#define CHANNEL_NORM(T)                                                                                                 \
  TEAM_KERNEL run_statistics_##T(Teams teams, Sets sets, const T *x, f32 *statistics) {                                 \
    run_statistics<T>(teams, sets, x, statistics);                                                                      \
  }                                                                                                                     \
  TEAM_KERNEL channel_norm_##T(Teams teams, Sets sets, Scales scales, const T *x, T *output) {                          \
    normalise<T>(teams, sets, scales, x, output);                                                                       \
  }                                                                                                                     \
  TEAM_KERNEL run_sums_##T(Teams teams, Sets sets, Scales scales, const T *x, const T *grad, f32 *sums) {               \
    run_sums<T>(teams, sets, scales, x, grad, sums);                                                                    \
  }                                                                                                                     \
  TEAM_KERNEL channel_norm_backward_##T(Teams teams, Sets sets, Scales scales, const f32 *means, const T *x,            \
                                        const T *grad, T *grad_x) {                                                     \
    backward<T>(teams, sets, scales, means, x, grad, grad_x);                                                           \
  }                                                                                                                     \
  KERNEL running_statistic_##T(u64 count, T *statistic, f32 *master, const f32 *batch, f64 keep, f64 take) {            \
    update(count, statistic, master, batch, keep, take);                                                                \
  }
FOR_EACH_NARROW_FLOAT(CHANNEL_NORM)
