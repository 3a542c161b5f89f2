// The sums that a rule declares, on a GPU. They come between prepare and apply, and store nothing of the step.
// Blocks share an array and add up their sums as in measure.cuh.
#pragma once
#include "measure.cuh"
#include "patches.cuh"

namespace og {

template <int N, class Access, class V, class Margins = NoMargins>
INLINE void add_terms(const Step<V>& step, char* const (&at)[V::kOperands], Squares (&sums)[V::kTerms],
                      const Margins& margins = {}) {
  Terms<typename V::T, V::kTerms> terms[N];
  step.template find_terms<N, Access>(at, terms, N, margins);
  for (int j = 0; j < N; ++j)
    for (int n = 0; n < V::kTerms; ++n)
      if (V::kNorms) sums[n].add(terms[j].term[n]);
      else sums[n].usual += terms[j].term[n];
}

// Both loops deal the elements out in the same runs, so alignment does not change the sums.
template <int kBlock, int kPart, class V>
INLINE void add_part(const Task<V>& task, const Axis<V>* axes, int64 begin, Squares (&sums)[V::kTerms]) {
  const Step<V> step = task.step;
  const Route route = task.route;
  const int count = min(task.size - begin, int64(kPart));
  char* at[V::kOperands];
  int i = threadIdx.x * kRun<V>;
  if (is_in_runs(route)) {
#pragma unroll 1
    for (; i + kRun<V> <= count; i += kBlock * kRun<V>) {
      locate(at, task, axes, begin + i, route.gapped);
      add_terms<kRun<V>, Wide>(step, at, sums);
    }
  }
#pragma unroll 1
  for (; i < count; i += (i + 1) % kRun<V> ? 1 : (kBlock - 1) * kRun<V> + 1) {
    locate(at, task, axes, begin + i, true);
    if (route.bytewise) add_terms<1, Bytewise>(step, at, sums);
    else add_terms<1, Narrow>(step, at, sums);
  }
}

// This block is the array's `number`. `parts` holds each sum for each block of the launch.
template <class V, int kBlock, int kPart>
INLINE void sum_terms(const Slot& slot, Task<V>& task, unsigned number, const Group<V>* groups, const Axis<V>* axes,
                      Squares* parts, const Header& header) {
  Squares sums[V::kTerms] = {};
  if (task.size && task.extras.stepped) {
    int64 blocks = slot.parts;
    if constexpr (kHasMargins<V>) {
      const Task<V> own = task;
      blocks = own.extras.matrices->parts;
      with_margins<kBlock>(own, axes + own.first_axis, number, [&](auto run, auto& at, const auto& margins) {
        add_terms<run.kLength, typename decltype(run)::Access>(own.step, at, sums, margins);
      });
    } else {
      add_part<kBlock, kPart>(task, axes + task.first_axis, int64(number) * kPart, sums);
    }
    for (int n = 0; n < V::kTerms; ++n) sums[n] = block_sum<kBlock>(sums[n]);
    if (blocks > 1) {
      for (int n = 1; n < V::kTerms && threadIdx.x == 0; ++n) parts[int64(n) * gridDim.x + blockIdx.x] = sums[n];
      if (!arrive(sums[0], parts[blockIdx.x], header.parts_arrived[slot.index], blocks)) return;
      for (int n = 0; n < V::kTerms; ++n)
        sums[n] = gather<kBlock>(parts + int64(n) * gridDim.x + (blockIdx.x - number), blocks);
    }
  }
  if (threadIdx.x != 0) return;
  if (V::kOverAll || header.combined)
    for (int n = 0; n < V::kTerms; ++n) header.own_sums[V::kTerms * slot.index + n] = sums[n];
  else
    task.adapt(sums, groups[0].options, header.globals);
}

// For sums that were combined, or are over all arrays. It takes a thread for each of `count` arrays, in whole blocks.
template <class V, int kBlock>
INLINE void finish_sums(const Slot* slots, Task<V>* tasks, int count, const Group<V>* groups, const Header& header) {
  __shared__ Squares totals[V::kTerms];
  for (int n = 0; V::kOverAll && n < V::kTerms; ++n) {
    const Squares total = gather<kBlock>(header.own_sums + n, header.params, V::kTerms);
    if (threadIdx.x == 0) totals[n] = total;
    __syncthreads();
  }
  if (const int i = blockIdx.x * kBlock + threadIdx.x; i < count)
    tasks[i].adapt(V::kOverAll ? totals : header.own_sums + V::kTerms * slots[i].index, groups[0].options,
                   header.globals);
}

}  // namespace og
