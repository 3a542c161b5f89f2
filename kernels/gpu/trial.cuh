// The trial pass on a GPU, between prepare and apply: it takes the step without storing it, and tells the rule
// the norms of the weights and of that step. Blocks share an array and add up their sums as in measure.cuh.
#pragma once
#include "measure.cuh"

namespace og {

template <int N, class Access, class V>
INLINE void try_out(const Step<V>& step, char* const (&at)[V::kOperands], Squares& weights, Squares& steps) {
  typename V::T weight[N], update[N];
  step.template try_out<N, Access>(at, weight, update);
  for (int j = 0; j < N; ++j) weights.add(weight[j]), steps.add(update[j]);
}

// `parts` holds two sums for each block of the launch.
template <class V, int kBlock, int kPart>
INLINE void trial(const Slot& slot, Task<V>& task, const Axis<V>* axes, Squares* parts, const Header& header) {
  if (task.size == 0) return;
  const Step<V> step = task.step;
  const int64 begin = (blockIdx.x - slot.first_part) * kPart;
  const int count = min(task.size - begin, int64(kPart));
  Squares weights = {}, steps = {};
  char* at[V::kOperands];

  // Both loops deal the elements out in the same runs, so alignment does not change the sums.
  constexpr int kRun = Task<V>::kWidth < 4 ? 4 : Task<V>::kWidth;
  int i = threadIdx.x * kRun;
  if (V::kAddressing == kDense && task.head == 0) {
    for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k] + (begin + i) * item_size<V>(k);
#pragma unroll 1
    for (; i + kRun <= count; i += kBlock * kRun) {
      try_out<kRun, Wide>(step, at, weights, steps);
      for (int k = 0; k < V::kOperands; ++k) at[k] += kBlock * kRun * item_size<V>(k);
    }
  }
#pragma unroll 1
  for (; i < count; i += (i + 1) % kRun ? 1 : (kBlock - 1) * kRun + 1) {
    for (int k = 0; k < V::kOperands; ++k)
      at[k] = task.address[k] + (V::kAddressing == kDense) * (begin + i) * item_size<V>(k);
    if (V::kAddressing != kDense) seek<V, uint64>(at, begin + i, axes + task.first_axis, task.axes, nullptr);
    if (misaligned<V>(at)) try_out<1, Bytewise>(step, at, weights, steps);
    else try_out<1, Narrow>(step, at, weights, steps);
  }

  weights = block_sum<kBlock>(weights), steps = block_sum<kBlock>(steps);
  if (slot.parts > 1) {
    if (threadIdx.x == 0) parts[gridDim.x + blockIdx.x] = steps;
    if (!arrive(weights, parts[blockIdx.x], header.parts_arrived[slot.index], slot.parts)) return;
    weights = gather<kBlock>(parts + slot.first_part, slot.parts);
    steps = gather<kBlock>(parts + gridDim.x + slot.first_part, slot.parts);
  }
  if (threadIdx.x != 0) return;
  if (header.combined) header.tried[2 * slot.index] = weights, header.tried[2 * slot.index + 1] = steps;
  else task.adapt(weights, steps);
}

}  // namespace og
