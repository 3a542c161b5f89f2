// The apply pass on a GPU. Each block of kBlock threads steps one chunk of one array.
#pragma once
#include "access.cuh"
#include "../walk.cuh"

namespace og {

// Which elements of its array this block has. The count is 0 or less if it has none.
struct Span {
  int64 begin, count;
};

template <int kChunk, class V>
INLINE Span own_span(const Task<V>& task) {
  const int64 begin = int64(blockIdx.x - task.first_chunk) * kChunk;
  return {begin, min(task.size - begin, int64(kChunk))};
}

template <class V>
INLINE void apply_one(const Step<V>& step, char* const (&at)[V::kOperands]) {
  if (misaligned<V>(at)) step.template apply<1, Bytewise>(at);
  else step.template apply<1, Narrow>(at);
}

// Elements that share a scale must be stepped at once. Unless they lie in 16-byte words, they pass through a buffer.
template <class V>
INLINE void apply_gathered(const Task<V>& task, const Axis<V>* axes, int64 first, int count) {
  const auto find = [&](char* (&at)[V::kOperands], int64 element) {
    for (int k = 0; k < V::kOperands; ++k)
      at[k] = task.address[k] + (V::kAddressing == kDense) * element * item_size<V>(k);
    return V::kAddressing == kDense || seek<V, uint64>(at, element, axes, task.axes, task.rows);
  };
  alignas(16) char buffer[V::kWalked][kPerScale * 8];
  char *staged[V::kOperands], *at[V::kOperands];
  if (!find(staged, first)) return;
  UNROLL for (int k = 0; k < V::kWalked; ++k)
    if (V::has(k)) staged[k] = buffer[k];
#pragma unroll 1
  for (int i = 0; i < kPerScale; ++i) {
    find(at, first + min(i, count - 1));
    UNROLL for (int k = 0; k < V::kOperands; ++k)
      if (V::has(k)) copy(staged[k] + i * item_size<V>(k), at[k], item_size<V>(k));
  }
  task.step.template apply<kPerScale, Unaligned>(staged, count);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    find(at, first + i);
    UNROLL for (int k = 0; k < V::kOperands; ++k)
      if (V::has(k) && V::kWritten >> k & 1) copy(at[k], staged[k] + i * item_size<V>(k), item_size<V>(k));
  }
}

// From element `done` of a span on.
template <class V, int kBlock>
INLINE void apply_scaled(const Task<V>& task, const Axis<V>* axes, Span span, int done) {
#pragma unroll 1
  for (int i = done + threadIdx.x * kPerScale; i < span.count; i += kBlock * kPerScale)
    apply_gathered(task, axes, span.begin + i, min(int(span.count) - i, kPerScale));
}

// The operands fill their memory in one order, so an element has the same offset in each.
template <class V, int kBlock, int kChunk>
INLINE void apply_dense(const Task<V>& source) {
  constexpr int kWidth = Task<V>::kWidth;
  const Task<V> task = source;
  const Span span = own_span<kChunk>(task);
  if (span.count <= 0) return;
  const int count = span.count;
  const int wide = max(count - task.head, 0) & -kWidth;

  int i = threadIdx.x * kWidth;
  char* at[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k] + (span.begin + (task.head + i)) * item_size<V>(k);
#pragma unroll 1
  for (; i < wide; i += kBlock * kWidth) {
    task.step.template apply<kWidth, Wide>(at);
    for (int k = 0; k < V::kOperands; ++k) at[k] += kBlock * kWidth * item_size<V>(k);
  }
  // The head and the tail read the addresses again, so that the loop above need not keep them in registers.
  if constexpr (V::kScaled) {
    apply_scaled<V, kBlock>(source, nullptr, span, wide);
  } else {
#pragma unroll 1
    for (i = threadIdx.x; i < count - wide; i += kBlock) {
      const int64 element = span.begin + (i < task.head ? i : i + wide);
      for (int k = 0; k < V::kOperands; ++k) at[k] = source.address[k] + element * item_size<V>(k);
      apply_one(task.step, at);
    }
  }
}

template <class V, int kBlock, class Index>
INLINE void walk_axes(const Task<V>& task, const Axis<V>* axes, Span span) {
#pragma unroll 1
  for (int i = threadIdx.x; i < int(span.count); i += kBlock) {
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k];
    if (seek<V, Index>(at, span.begin + i, axes, task.axes, task.rows)) apply_one(task.step, at);
  }
}

// Any other layout, and rows. Threads follow the memory order of the weights.
template <class V, int kBlock, int kChunk>
INLINE void apply_strided(const Task<V> task, const Axis<V>* axes) {
  const Span span = own_span<kChunk>(task);
  if (span.count <= 0) return;
  if constexpr (V::kScaled) apply_scaled<V, kBlock>(task, axes + task.first_axis, span, 0);
  // A 64-bit division takes several times as long.
  else if (task.size >> 32) walk_axes<V, kBlock, unsigned long long>(task, axes + task.first_axis, span);
  else walk_axes<V, kBlock, unsigned>(task, axes + task.first_axis, span);
}

}  // namespace og
