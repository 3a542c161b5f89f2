// A variant's loops on a CPU. Each covers one part of one array.
#pragma once
#include "../prepare.cuh"
#include "adjacent.cuh"
#include "margins.cuh"
#include "rows.cuh"
#include "runs.cuh"
#include "tiles.cuh"

namespace og {

template <class V>
int64 size_now(const Job& job, const Slot& slot) {
  return job.addresses[slot.index] == kAbsent ? 0 : slot.size_now<V>(job.header);
}

template <class V>
int64 work(const Job& job, const Batch& batch, const Slot& slot) {
  const int64 size = size_now<V>(job, slot);
  if (V::kAddressing != kRows || size == 0) return size;
  return size + kRowWork * (size / row_width(static_cast<const Axis<V>*>(batch.axes) + slot.first_axis, slot.axes));
}

template <class V>
Squares measure_part(const Job& job, const Batch& batch, const Slot& slot, int64 begin) {
  using T = typename V::T;
  using Grad = typename V::Grad;
  const T greatest = job.header.guard.greatest<T>(job.grad_scale());
  const auto read = [&](const char* address) OG_INLINED {
    T x[1];
    load<Grad, Unaligned>(address, x);
    return abs(x[0]) > greatest ? infinity<T>() : x[0];
  };
  Lanes lanes;
  char* start[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = reinterpret_cast<char*>(job.addresses[slot.index]);
  if constexpr (V::kMask >= 0) start[V::kMask] = const_cast<char*>(job.header.selections[slot.selection].indices);
  for_each_run<V>(start, begin, size_now<V>(job, slot), static_cast<const Axis<V>*>(batch.axes) + slot.first_axis,
                  slot.axes, job.header.selections + slot.selection, false,
                  [&](char* const* at, const int64* strides, int64 first, int64 count) {
    const char* grad = at[kGrad];
    if (strides[kGrad] == sizeof(Grad))
      Lanes::deal(first, count, [&](int lane, int64 i) OG_INLINED { lanes.add(lane, read(grad + i * sizeof(Grad))); });
    else
      for (int64 i = 0; i < count; ++i) lanes.add((first + i) % Lanes::kCount, read(grad + i * strides[kGrad]));
  });
  return lanes.total();
}

template <class V>
void prepare_batch(const Job& job, const Batch& batch, void* tasks) {
  for (int64 i = 0; i < batch.count; ++i)
    prepare(batch.slots[i], job.addresses, static_cast<const Group<V>*>(job.groups), job.header,
            static_cast<Task<V>*>(tasks)[i]);
}

template <class V>
INLINE const Axis<V>* axes_of(const Batch& batch, const Task<V>& task) {
  return static_cast<const Axis<V>*>(batch.axes) + task.first_axis;
}

template <class V>
void sum_margins_part(const Batch& batch, const void* prepared, int64 begin) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  if (task.size && task.extras.stepped && !sums_as_it_applies(task))
    sum_margins(task, axes_of(batch, task), patch_of_part(task, begin));
}

template <class V>
void finish_margins_of(const Batch& batch, const void* prepared) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  if (task.size && task.extras.stepped) finish_margins(task, axes_of(batch, task));
}

template <class V>
void sum_terms_part(const Batch& batch, const void* prepared, int64 begin, Squares* sums) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  for (int n = 0; n < V::kTerms; ++n) sums[n] = {};
  if (!task.size || !task.extras.stepped) return;
  const Axis<V>* axes = axes_of(batch, task);
  Lanes lanes[V::kTerms];
  if constexpr (kHasMargins<V>) {
    with_margins(task, axes, patch_of_part(task, begin), 0,
                 [&](char* const* at, int64 first, int64 count, unsigned, const auto& margins) {
      add_adjacent(task.step, at, first, count, lanes, margins);
    });
  } else if constexpr (V::kScaled) {
    const Step<V> step = task.step;
    in_scaled_pieces(task, axes, begin, 0, [&](char* const (&at)[V::kOperands], int64 first, int count) OG_INLINED {
      Terms<typename V::T, V::kTerms> terms[kPiece];
      step.template find_terms<kPiece, Unaligned>(at, terms, count);
      Lanes::deal(first, count, [&](int lane, int64 i) OG_INLINED {
        UNROLL for (int n = 0; n < V::kTerms; ++n) add_term<V>(lanes[n], lane, terms[i].term[n]);
      });
    });
  } else {
    for_each_run<V>(task.address, begin, task.size, axes, task.axes, nullptr, false,
                    [&](char* const* run, const int64* strides, int64 first, int64 count) OG_INLINED {
      in_pieces<V>(run, strides, count, 0, [&](char* const* at, int64 offset, int64 length) OG_INLINED {
        add_adjacent(task.step, at, first + offset, length, lanes);
      });
    });
  }
  for (int n = 0; n < V::kTerms; ++n) sums[n] = lanes[n].total();
}

template <class V>
void adapt(const Job& job, void* prepared, const Squares* sums) {
  static_cast<Task<V>*>(prepared)->adapt(sums, static_cast<const Group<V>*>(job.groups)->options, job.header.globals);
}

template <class V>
INLINE void apply_run(const Step<V>& step, char* const* run, const int64* strides, int64 count) {
  in_pieces<V>(run, strides, count, V::kWritten, [&](char* const* at, int64, int64 length) {
    apply_adjacent(step, at, length, strides[V::kOperands - 1]);
  });
}

template <class V>
INLINE void apply_short_rows(const Task<V>& task, const Axis<V>* axes, int64 begin) {
  const int64 width = row_width(axes, task.axes);
  if constexpr (V::kIndex < 0) {  // Noise needs evenly spaced indices, which gathered rows do not have.
    const auto step = [&](char* const* at, int64 count) { apply_adjacent(task.step, at, count, 0); };
    if (!V::kModulus && width == 1)
      return in_gathered_rows(task, axes, begin, 1, step);  // As a constant, it takes the loops away.
    if (width < kNarrow) return in_gathered_rows(task, axes, begin, width, step);
  }
  for_each_row(task, axes, begin, width, [&](char* const* at) { apply_run(task.step, at, axes[0].stride, width); });
}

// The step passes over what a mask hides, and zero_grad is for the whole gradient.
template <class V>
void zero_hidden(const Task<V>& task, const Axis<V>* axes, int64 begin) {
  for (int64 first = begin, end = part_end(begin, task.size), count; first < end; first += count) {
    count = minimum(end - first, axes[0].extent - first % axes[0].extent);
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k];
    if (seek<V, uint64>(at, first, axes, task.axes, task.rows)) continue;
    for (int64 i = 0; i < count; ++i) __builtin_memset(at[kGrad] + i * axes[0].stride[kGrad], 0, item_size<V>(kGrad));
  }
}

template <class V>
void apply_part(const Batch& batch, const void* prepared, int64 begin) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  if (begin >= task.size) return;
  const Axis<V>* axes = axes_of(batch, task);
  if constexpr (V::kMask >= 0 && V::kZeroGrad) zero_hidden(task, axes, begin);
  if constexpr (V::kAddressing == kRows && !V::kScaled)
    if (has_short_rows(axes, task.axes)) return apply_short_rows(task, axes, begin);
  const auto each_run = [&](auto visit) {
    for_each_run<V>(task.address, begin, task.size, axes, task.axes, task.rows, true, visit);
  };
  if (V::kAddressing == kRows)  // Scattered rows then miss the cache side by side, and not one after another.
    each_run([](char* const* at, const int64* strides, int64, int64 count) {
      for (int k = kParam; k < V::kOperands; ++k)
        if (V::has(k)) __builtin_prefetch(at[k], 1, 2), __builtin_prefetch(at[k] + (count - 1) * strides[k], 1, 2);
    });
  if constexpr (V::kScaled) {
    const Step<V> step = task.step;
    in_scaled_pieces(task, axes, begin, V::kWritten, [&](char* const (&at)[V::kOperands], int64, int count) OG_INLINED {
      step.template apply<kPiece, Unaligned>(at, count);
    });
  } else {
    const auto step_run = [&](char* const* run, const int64* strides, int64, int64 count) {
      apply_run(task.step, run, strides, count);
    };
    if constexpr (V::has(kGrad))
      if (transposed(axes, task.axes)) return for_each_tile_row(task, axes, begin, step_run);
    each_run(step_run);
  }
}

template <class V>
void apply_and_tally_part(const Batch& batch, const void* prepared, int64 begin, double* tally) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  TallyLanes<V> lanes;
  const auto step_run = [&](char* const* run, const int64* strides, int64, int64 count) {
    in_pieces<V>(run, strides, count, V::kWritten, [&](char* const* at, int64, int64 length) {
      lanes.apply(task.step, at, length, strides[V::kOperands - 1]);
    });
  };
  if (begin < task.size) {
    const Axis<V>* axes = axes_of(batch, task);
    if (transposed(axes, task.axes)) for_each_tile_row(task, axes, begin, step_run);
    else for_each_run<V>(task.address, begin, task.size, axes, task.axes, nullptr, true, step_run);
  }
  lanes.total(tally);
}

template <class V>
void adapt_to_total(const Job& job, double* tally) {
  adapt_to_tally(tally, static_cast<const Group<V>*>(job.groups), job.header);
}

template <class V>
void apply_patch(const Batch& batch, const void* prepared, int64 begin) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  if (!task.size) return;
  const Axis<V>* axes = axes_of(batch, task);
  const Patch patch = patch_of_part(task, begin);
  if constexpr (V::kMask >= 0 && V::kZeroGrad) zero_hidden(task, axes, begin);
  if (task.extras.stepped && sums_as_it_applies(task)) sum_margins(task, axes, patch);
  with_margins(task, axes, patch, V::kWritten,
               [&](char* const* at, int64, int64 count, unsigned index_stride, const auto& margins) {
    apply_adjacent(task.step, at, count, index_stride, margins);
  });
}

template <class V>
constexpr Loops loops() {
  Loops all = {sizeof(Task<V>), work<V>, nullptr, prepare_batch<V>, nullptr, V::kStage == kFollowing};
  if constexpr (V::has(kGrad)) all.measure = measure_part<V>;
  if constexpr (V::kTallied > 0 && V::has(kParam))
    all.apply_and_tally = apply_and_tally_part<V>, all.adapt_to_tally = adapt_to_total<V>;
  else if constexpr (kHasMargins<V>) all.apply = apply_patch<V>;
  else all.apply = apply_part<V>;
  if constexpr (kHasMargins<V>) all.sum_margins = sum_margins_part<V>, all.finish_margins = finish_margins_of<V>;
  if constexpr (V::kTerms > 0) all.sum_terms = sum_terms_part<V>, all.adapt = adapt<V>;
  return all;
}

}  // namespace og
