// The prepare pass: it advances an array's count and writes its task. On a GPU it is a launch of its own,
// with a thread for each array, so it cannot race with the blocks that read the result.
#pragma once
#include "tables.cuh"

namespace og {

// What unscales and clips an array's gradient.
template <class V>
INLINE double gradient_factor(const Slot& slot, const Group<V>& group, const Header& header) {
  if (!header.squares) return 1 / group.grad_scale.read();
  if (!group.options.clip_norm) return 1 / header.verdict.scale;
  const Norm norm = group.options.clip_scope ? header.squares[slot.index].norm() : header.verdict.norm;
  return norm.clip_factor(group.options.clip_norm, header.verdict.scale);
}

// Hands the rule its scalars as doubles, and keeps what it makes of them unless the step is skipped. Copies of the
// shared state follow them.
template <class V, class... Scalars>
INLINE void prepare_step(Step<V>& step, const typename V::Options& options, Tick tick, const int64* address,
                         int64 pitch, const double* globals, Scalars&... scalars) {
  constexpr int k = V::kScalars + sizeof...(Scalars);
  if constexpr (k == V::kAverage + V::kGlobals) {
    step.prepare(options, tick, scalars...);
  } else if constexpr (k >= V::kAverage) {
    double value = globals ? globals[k - V::kAverage] : 0;
    prepare_step(step, options, tick, address, pitch, globals, scalars..., value);
  } else {
    constexpr bool is_single = V::size(k) == sizeof(float), is_double = V::size(k) == sizeof(double);
    char* at = reinterpret_cast<char*>(address[k * pitch]);
    double value = is_single ? read_unaligned<float>(at) : is_double ? read_unaligned<double>(at) : 0;
    prepare_step(step, options, tick, address, pitch, globals, scalars..., value);
    if (step.skipped || V::kStage == kFollowing || V::kStage == kBeforeTransform) return;
    if (is_single) write_unaligned<float>(at, value);
    if (is_double) write_unaligned<double>(at, value);
  }
}

// Advances the array's count. A kFollowing task is prepared before its array's other one, and leaves that to it.
template <class V>
INLINE Turn take_turn(const Slot& slot, const Group<V>& group, const Header& header) {
  const bool skipped = V::kConditioned && (header.verdict.skipped || header.guard.overflowed());
  const double lr = group.lr.read() * group.options.lr_mult * (header.by_key ? header.by_key[slot.index].lr_mult : 1);
  Turn turn = {lr, 0, V::kConditioned ? gradient_factor(slot, group, header) : 1};
  turn.skipped = skipped;
  if (!header.counts) {
    turn.step = group.step.read();
    turn.first = turn.step == 1;
    return turn;
  }
  Count& count = header.counts[slot.index];
  const CountPlaces* places = header.count_places ? header.count_places + slot.index : nullptr;
  if (places) count.steps = places->steps.read_count();
  turn.step = double(count.steps + 1);
  turn.first = !(count.used & Count::kRuleState);
  turn.first_average = !(count.used & Count::kAverage);
  turn.unmoved = !(count.used & Count::kMoved);
  if (!skipped) count.used |= V::kUsed;
  if (!skipped && V::kStage != kFollowing) count = {count.steps + 1, count.used | (lr != 0) * Count::kMoved};
  if (places) places->steps.write_count(count.steps), places->copy.write_count(count.steps);
  return turn;
}

// `addresses` has a row for each operand. With a transform, a whole parameter only takes its turn. Its matrices are
// stepped by other programs, which find that turn in the header.
template <class V>
INLINE void prepare(const Slot& slot, const int64* addresses, const Group<V>* groups, const Header& header,
                    Task<V>& out) {
  const Group<V>& group = groups[slot.group];
  const bool is_piece = kHasTransform<V> && header.matrices[slot.index].owner >= 0;
  const int64 owner = is_piece ? header.matrices[slot.index].owner : slot.index;
  const bool absent = addresses[kGrad * header.params + slot.index] == kAbsent;
  const Turn turn = absent ? Turn{} : is_piece ? header.turns[owner] : take_turn(slot, group, header);
  const bool skipped = V::kConditioned && turn.skipped, only_counts = kHasTransform<V> && !is_piece;
  if (only_counts) header.turns[owner] = turn;
  if (absent || only_counts || (skipped && !V::kZeroGrad)) {
    out.size = out.route.in_runs = out.first_chunk = out.first_axis = 0;
    if constexpr (V::kTerms || V::kHasMatrices) out.extras.stepped = false;
    return;
  }

  Task<V> task = {slot.size_now<V>(header), int(slot.first_chunk), int(slot.first_axis)};
  task.axes = slot.axes;
  if (V::kAddressing == kRows) task.rows = header.selections + slot.selection;
  for (int k = 0; k < V::kOperands; ++k)
    if (V::is_addressed(k)) task.address[k] = reinterpret_cast<char*>(addresses[k * header.params + slot.index]);
  if constexpr (V::kMask >= 0) task.address[V::kMask] = const_cast<char*>(task.rows->indices);

  Tick tick = {turn.lr, turn.step, turn.first != 0, turn.first_average != 0, turn.factor};
  task.step.unmoved = turn.unmoved;
  task.step.skipped = skipped;
  if constexpr (V::kIndex >= 0) {
    const uint64 seed = uint64(group.options.seed[0]) << 32 | uint64(group.options.seed[1]);
    task.step.noise = Noise::of(seed, slot.identity, tick.step).from(slot.first_index);
  }
  if constexpr (V::kTerms || V::kHasMatrices) task.extras.stepped = !skipped;
  if constexpr (V::kHasMatrices) {
    const Matrices& shape = *(task.extras.matrices = header.matrices + slot.index);
    task.extras.work = reinterpret_cast<typename V::T*>(header.work + shape.first_byte);
    tick.ndim = kHasTransform<V> ? 2 : shape.ndim, tick.rows = shape.whole_rows, tick.columns = shape.whole_columns;
    tick.size = shape.count * shape.whole_rows * shape.whole_columns;
  }
  const double* globals = header.globals;
  if constexpr (kHasTransform<V>) {
    constexpr int kSums = V::kStage == kBeforeTransform ? V::kTerms : V::kEarlierTerms;
    task.extras.handed = header.handed + (kSums + V::kGlobals) * slot.index;
    if (V::kStage == kAfterTransform) globals = task.extras.handed + kSums;  // as they were before this step
  }
  if constexpr (V::kTerms > 0)
    for (int n = 0; n < V::kGlobals; ++n) task.extras.globals[n] = globals[n];
  prepare_step(task.step, group.options, tick, addresses + slot.index, header.params, globals);
  if constexpr (V::kEarlierTerms > 0) task.adapt_again(groups[0].options);
  if (V::kConditioned && header.by_key) {
    task.step.low = maximum(task.step.low, typename V::T(header.by_key[owner].low));
    task.step.high = minimum(task.step.high, typename V::T(header.by_key[owner].high));
  }
  if constexpr (V::kTallied > 0) task.step.l1 += header.by_key ? header.by_key[owner].l1 : 0;
  out = task;
}

}  // namespace og
