// The apply phase on a GPU. Each block of kBlock threads steps one chunk of one array.
#pragma once
#include "access.cuh"
#include "tables.cuh"

namespace og {

// Which elements of its array this block has. The count is 0 or less if it has none.
struct Span {
  int64 begin, count;
};

template <class V>
INLINE Span own_span(const Task<V>& task, int chunk) {
  const int64 begin = (blockIdx.x - task.first_chunk) * chunk;
  return {begin, min(task.size - begin, int64(chunk))};
}

template <class V>
INLINE void apply_one(const Step<V>& step, char* const (&at)[V::kOperands]) {
  unsigned misaligned = 0;
  for (int k = 0; k < V::kOperands; ++k)
    if (V::has(k)) misaligned |= reinterpret_cast<int64>(at[k]) & (item_size<V>(k) - 1);
  if (misaligned) step.template apply<1, Bytewise>(at);
  else step.template apply<1, Narrow>(at);
}

// The operands fill their memory in one order, so an element has the same offset in each.
template <class V, int kBlock>
INLINE void apply_dense(const Task<V>& source, int chunk) {
  const Task<V> task = source;
  // As many elements as make 16 bytes of the narrowest operand.
  constexpr int kWidth = (item_size<V>(kGrad) | item_size<V>(kParam) | item_size<V>(kUpdate)) & 4 ? 4 : 2;
  const Span span = own_span(task, chunk);
  if (span.count <= 0) return;
  const int count = span.count;

  // Alignment is tested here, not planned for, because it may change with each new gradient.
  unsigned low_bits = 0;
  for (int k = 0; k < V::kOperands; ++k)
    if (V::has(k)) low_bits |= reinterpret_cast<int64>(task.address[k]);
  const int wide = low_bits % 16 ? 0 : count & -kWidth;

  int i = threadIdx.x * kWidth;
  char* at[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k] + (span.begin + i) * item_size<V>(k);
#pragma unroll 1
  for (; i < wide; i += kBlock * kWidth) {
    task.step.template apply<kWidth, Wide>(at);
    for (int k = 0; k < V::kOperands; ++k) at[k] += kBlock * kWidth * item_size<V>(k);
  }
  // The tail reads the addresses again, so that the loop above need not keep them in registers.
#pragma unroll 1
  for (i = wide + threadIdx.x; i < count; i += kBlock) {
    for (int k = 0; k < V::kOperands; ++k) at[k] = source.address[k] + (span.begin + i) * item_size<V>(k);
    apply_one(task.step, at);
  }
}

template <class V, int kBlock, class Index>
INLINE void walk_axes(const Task<V>& task, const Axis<V>* axes, Span span) {
#pragma unroll 1
  for (int i = threadIdx.x; i < int(span.count); i += kBlock) {
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k];
    Index rest = span.begin + i;
#pragma unroll 1
    for (int a = 0; a < task.axes; ++a) {
      const Index extent = axes[a].extent;
      const Index outer = a + 1 < task.axes ? rest / extent : 0;
      const int64 position = rest - outer * extent;
      for (int k = 0; k < V::kOperands; ++k) at[k] += position * axes[a].stride[k];
      rest = outer;
    }
    apply_one(task.step, at);
  }
}

// Any other layout. Threads follow the memory order of the weights.
template <class V, int kBlock>
INLINE void apply_strided(const Task<V> task, const Axis<V>* axes, int chunk) {
  const Span span = own_span(task, chunk);
  if (span.count <= 0) return;
  // A 64-bit division takes several times as long.
  if (task.size >> 32) walk_axes<V, kBlock, unsigned long long>(task, axes + task.first_axis, span);
  else walk_axes<V, kBlock, unsigned>(task, axes + task.first_axis, span);
}

}  // namespace og
