// A variant's loops on a CPU. Each covers one part of one array, in runs along the innermost axis.
#pragma once
#include "../prepare.cuh"
#include "../walk.cuh"
#include "job.cuh"

namespace og {

struct Unaligned {
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) { memcpy(values, address, sizeof values); }
  template <class S, int N>
  static INLINE void write(char* address, const S (&values)[N]) { memcpy(address, values, sizeof values); }
};

// Calls visit(at, strides, first, count) for each run of a part. An array without axes is one run.
// With `any_order`, runs go along the second axis where the innermost is too short to pay for them.
template <class V, class Visit>
INLINE void for_each_run(char* const (&start)[V::kOperands], int64 begin, int64 size, const Axis<V>* axes, int rank,
                         const Selection* rows, bool any_order, Visit visit) {
  const int64 end = size < begin + kPart ? size : begin + kPart;
  const int straight = rank - (V::kAddressing == kRows);  // the axes that have a stride
  const bool across = any_order && straight > 1 && axes[0].extent < 16 && axes[0].extent < axes[1].extent;
  const int64 pitch = across ? axes[0].extent : 1, extent = straight ? axes[across].extent : 1;
  int64 strides[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) strides[k] = rank ? axes[across].stride[k] : V::has(k) * item_size<V>(k);
  for (int64 line = begin; line < begin + pitch; ++line) {
    int64 count = rank ? extent - line / pitch % extent : kPart;
    for (int64 first = line, left = (end - line + pitch - 1) / pitch; left > 0; count = extent) {
      if (count > left) count = left;
      char* at[V::kOperands];
      for (int k = 0; k < V::kOperands; ++k) at[k] = start[k] + (rank ? 0 : first * strides[k]);
      if (seek<V, unsigned long long>(at, first, axes, rank, rows)) visit(at, strides, first, count);
      first += count * pitch, left -= count;
    }
  }
}

template <class V>
int64 size_now(const Job& job, const Slot& slot) {
  return job.addresses[slot.index] == kAbsent ? 0 : slot.size_now<V>(job.header);
}

// Element i joins sum i % kLanes, which vectorises, and gives the same bits for any strides.
template <class V>
Squares measure_part(const Job& job, const Batch& batch, const Slot& slot, int64 begin) {
  using T = typename V::T;
  using Grad = typename V::Grad;
  constexpr int kLanes = 32;
  const T greatest = job.header.guard.greatest<T>(job.grad_scale());
  double tiny[kLanes] = {}, usual[kLanes] = {}, huge[kLanes] = {};
  const auto add = [&](int lane, const char* address) __attribute__((always_inline)) {
    T x[1];
    load<Grad, Unaligned>(address, x);
    Squares sum = {tiny[lane], usual[lane], huge[lane]};
    sum.add(or_infinite(x[0], greatest));
    tiny[lane] = sum.tiny, usual[lane] = sum.usual, huge[lane] = sum.huge;
  };
  char* start[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = reinterpret_cast<char*>(job.addresses[slot.index]);
  for_each_run<V>(start, begin, size_now<V>(job, slot), static_cast<const Axis<V>*>(batch.axes) + slot.first_axis,
                  slot.axes, job.header.selections + slot.selection, false,
                  [&](char* const* at, const int64* strides, int64 first, int64 count) {
    for (int64 i = 0; i < count; ++i) {
      if (strides[kGrad] == sizeof(Grad) && (first + i) % kLanes == 0)
        for (; i + kLanes <= count; i += kLanes)
          for (int lane = 0; lane < kLanes; ++lane) add(lane, at[kGrad] + (i + lane) * sizeof(Grad));
      if (i < count) add((first + i) % kLanes, at[kGrad] + i * strides[kGrad]);
    }
  });
  Squares sum = {};
  for (int lane = 0; lane < kLanes; ++lane) sum.add(Squares{tiny[lane], usual[lane], huge[lane]});
  return sum;
}

template <class V>
void prepare_batch(const Job& job, const Batch& batch, void* tasks) {
  for (int64 i = 0; i < batch.count; ++i)
    prepare(batch.slots[i], job.addresses, static_cast<const Group<V>*>(job.groups), job.header,
            static_cast<Task<V>*>(tasks)[i]);
}

// The library's only copy of the step, which keeps a build short. Operands are disjoint, or else the
// update is exactly the gradient, so no element depends on another.
template <class V>
__attribute__((noinline)) void apply_adjacent(const Step<V>& scalars, char* const* from, int64 count) {
  const Step<V> step = scalars;
  char* start[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = from[k];
  if (V::kConditioned && V::kZeroGrad && step.skipped) {
    __builtin_memset(start[kGrad], 0, count * item_size<V>(kGrad));
    return;
  }
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64 i = 0; i < count; ++i) {
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) at[k] = V::has(k) ? start[k] + i * item_size<V>(k) : nullptr;
    step.template apply<1, Unaligned>(at);
  }
}

__attribute__((noinline)) static void move(char* to, int64 to_stride, const char* from, int64 from_stride, int64 count,
                                           int size) {
  if (size == 4) for (int64 i = 0; i < count; ++i) memcpy(to + i * to_stride, from + i * from_stride, 4);
  else if (size == 8) for (int64 i = 0; i < count; ++i) memcpy(to + i * to_stride, from + i * from_stride, 8);
  else __builtin_trap();
}

// Operands with gaps pass through a buffer.
template <class V>
INLINE void apply_run(const Step<V>& step, char* const* start, const int64* strides, int64 count) {
  constexpr int kStaged = 256;
  unsigned gapped = 0;
  for (int k = 0; k < V::kOperands; ++k) gapped |= (V::has(k) && strides[k] != item_size<V>(k)) << k;
  if (!gapped || count == 1) return apply_adjacent(step, start, count);

  alignas(64) char buffer[V::kOperands][kStaged * sizeof(double)];
  for (int64 first = 0; first < count; first += kStaged) {
    const int64 length = count - first < kStaged ? count - first : kStaged;
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) {
      const int size = item_size<V>(k);
      at[k] = gapped >> k & 1 ? buffer[k] : start[k] + first * strides[k];
      if (gapped >> k & 1) move(at[k], size, start[k] + first * strides[k], strides[k], length, size);
    }
    apply_adjacent(step, at, length);
    for (int k = V::kZeroGrad ? kGrad : kParam; k < V::kOperands; ++k) {
      const int size = item_size<V>(k);
      if (gapped >> k & 1) move(start[k] + first * strides[k], strides[k], at[k], size, length, size);
    }
  }
}

template <class V>
void apply_part(const Batch& batch, const void* prepared, int64 begin) {
  const Task<V>& task = *static_cast<const Task<V>*>(prepared);
  if (begin >= task.size) return;
  const auto each_run = [&](auto visit) {
    const Axis<V>* axes = static_cast<const Axis<V>*>(batch.axes) + task.first_axis;
    for_each_run<V>(task.address, begin, task.size, axes, task.axes, task.rows, true, visit);
  };
  if (V::kAddressing == kRows)  // Scattered rows then miss the cache side by side, and not one after another.
    each_run([](char* const* at, const int64* strides, int64, int64 count) {
      for (int k = kParam; k < V::kOperands; ++k)
        if (V::has(k)) __builtin_prefetch(at[k], 1, 2), __builtin_prefetch(at[k] + (count - 1) * strides[k], 1, 2);
    });
  each_run([&](char* const* at, const int64* strides, int64, int64 count) { apply_run(task.step, at, strides, count); });
}

template <class V>
constexpr Loops kLoops = {sizeof(Task<V>), size_now<V>, measure_part<V>, prepare_batch<V>, apply_part<V>};

}  // namespace og
