// The trial pass on a GPU, between prepare and apply: it takes the step without storing it, and tells the rule
// the norms of the weights and of that step. Blocks share an array and add up their sums as in measure.cuh.
#pragma once
#include "measure.cuh"
#include "route.cuh"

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
  const Route route = task.route;
  axes += task.first_axis;
  int i = threadIdx.x * kRun<V>;
  if (!route.head && !route.staged && route.in_runs) {
#pragma unroll 1
    for (; i + kRun<V> <= count; i += kBlock * kRun<V>) {
      locate(at, task, axes, begin + i, route.gapped);
      try_out<kRun<V>, Wide>(step, at, weights, steps);
    }
  }
#pragma unroll 1
  for (; i < count; i += (i + 1) % kRun<V> ? 1 : (kBlock - 1) * kRun<V> + 1) {
    locate(at, task, axes, begin + i, true);
    if (route.bytewise) try_out<1, Bytewise>(step, at, weights, steps);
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
