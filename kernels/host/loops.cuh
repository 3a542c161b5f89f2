// A variant's loops on a CPU. Each covers one part of one array.
#pragma once
#include "../prepare.cuh"
#include "rows.cuh"
#include "runs.cuh"
#include "tiles.cuh"

namespace og {

// Element i joins sum i % kCount, which vectorises, and gives the same bits for any strides.
struct Lanes {
  static constexpr int kCount = 32;
  double tiny[kCount] = {}, usual[kCount] = {}, huge[kCount] = {};

  // Calls visit(lane, i) for element first + i.
  template <class Visit>
  static INLINE void deal(int64 first, int64 count, Visit visit) {
    for (int64 i = 0; i < count; ++i) {
      if ((first + i) % kCount == 0)
        for (; i + kCount <= count; i += kCount)
          for (int lane = 0; lane < kCount; ++lane) visit(lane, i + lane);
      if (i < count) visit((first + i) % kCount, i);
    }
  }

  template <class T>
  INLINE void add(int lane, T x) {
    Squares sum = {tiny[lane], usual[lane], huge[lane]};
    sum.add(x);
    tiny[lane] = sum.tiny, usual[lane] = sum.usual, huge[lane] = sum.huge;
  }

  INLINE Squares total() const {
    Squares sum = {};
    for (int lane = 0; lane < kCount; ++lane) sum.add(Squares{tiny[lane], usual[lane], huge[lane]});
    return sum;
  }
};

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
    return or_infinite(x[0], greatest);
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

// Element i of adjacent operands. Only 32 bits of its index in C order count, and a loop is quicker with no more.
template <class V>
INLINE void locate(char* (&at)[V::kOperands], char* const* start, int64 i, unsigned index) {
  for (int k = 0; k < V::kOperands; ++k) at[k] = start[k] + i * item_size<V>(k);
  if constexpr (V::kIndex >= 0) at[V::kIndex] = reinterpret_cast<char*>(uint64(index));
}

template <class V>
void trial_part(const Batch& batch, const void* prepared, int64 begin, Squares* sums) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  sums[0] = sums[1] = {};
  if (begin >= task.size) return;
  const Axis<V>* axes = static_cast<const Axis<V>*>(batch.axes) + task.first_axis;
  const Step<V> step = task.step;
  Lanes weights, steps;
  if constexpr (V::kScaled) {
    in_scaled_pieces(task, axes, begin, 0, [&](char* const (&at)[V::kOperands], int64 first, int count) OG_INLINED {
      typename V::T weight[kPiece], update[kPiece];
      step.template try_out<kPiece, Unaligned>(at, weight, update, count);
      Lanes::deal(first, count, [&](int lane, int64 i) OG_INLINED {
        weights.add(lane, weight[i]), steps.add(lane, update[i]);
      });
    });
  } else {
    for_each_run<V>(task.address, begin, task.size, axes, task.axes, nullptr, false,
                    [&](char* const* run, const int64* strides, int64 first, int64 count) OG_INLINED {
      in_pieces<V>(run, strides, count, 0, [&](char* const* start, int64 offset, int64 length) OG_INLINED {
        Lanes::deal(first + offset, length, [&](int lane, int64 i) OG_INLINED {
          char* at[V::kOperands];
          locate<V>(at, start, i, 0);
          typename V::T weight, update;
          step.template try_out<1, Unaligned>(at, &weight, &update);
          weights.add(lane, weight), steps.add(lane, update);
        });
      });
    });
  }
  sums[0] = weights.total(), sums[1] = steps.total();
}

template <class V>
void adapt(void* prepared, const Squares* sums) {
  static_cast<Task<V>*>(prepared)->adapt(sums[0], sums[1]);
}

// Steps N elements at a time, from `first` on while so many are left. Operands are disjoint, or else the update is
// exactly the gradient, so no element depends on another.
template <int N, class V>
INLINE void apply_by(const Step<V>& step, char* const* start, int64 first, int64 count, unsigned index_stride) {
  unsigned index = uint64(start[V::kOperands - 1]) + first * index_stride;
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64 i = first; i <= count - N; i += N, index += N * index_stride) {
    char* at[V::kOperands];
    locate<V>(at, start, i, index);
    step.template apply<N, Unaligned>(at, N, index_stride);
  }
}

// Fewer leave a compiler's loops too short, and with more, GCC's AVX-512 code is slower.
#if defined(__AVX512F__) && !defined(__clang__)
constexpr int kFloat16sAtOnce = 64;
#else
constexpr int kFloat16sAtOnce = 128;
#endif

// Every layout comes to this one function, which keeps a build short.
template <class V>
__attribute__((noinline)) void apply_adjacent(const Step<V>& scalars, char* const* from, int64 count,
                                              unsigned index_stride) {
  const Step<V> step = scalars;
  char* start[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = from[k];
  if (V::kConditioned && V::kZeroGrad && step.skipped) {
    __builtin_memset(start[kGrad], 0, count * item_size<V>(kGrad));
    return;
  }
  // formats/convert.cuh is quickest on many float16s, and on pairs of bfloat16s.
  constexpr int N = V::kHasFloat16 && kConverted ? kFloat16sAtOnce : V::kAllBFloat16 ? 2 : kParts<V>;
  apply_by<N>(step, start, 0, count, index_stride);
  if constexpr (N > kParts<V>) apply_by<kParts<V>>(step, start, count - count % N, count, index_stride);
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
  const Axis<V>* axes = static_cast<const Axis<V>*>(batch.axes) + task.first_axis;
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
    if (transposed(axes, task.axes)) for_each_tile_row(task, axes, begin, step_run);
    else each_run(step_run);
  }
}

template <class V>
constexpr Loops loops() {
  Loops all = {sizeof(Task<V>), work<V>, measure_part<V>, prepare_batch<V>, nullptr, nullptr, apply_part<V>};
  if constexpr (V::kTrial) all.trial = trial_part<V>, all.adapt = adapt<V>;
  return all;
}

}  // namespace og
