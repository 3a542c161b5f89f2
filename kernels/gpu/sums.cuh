// The sums that a rule declares, on a GPU. They come between prepare and apply, and store nothing of the step.
// Blocks share an array and add up their sums as in measure.cuh.
#pragma once
#include "measure.cuh"
#include "patches.cuh"

namespace og {

// A thread's share of the rule's sums.
template <class V>
struct ThreadSums {
  using T = typename V::T;
  ThreadSquares<T> squares[V::kTerms];  // if they are norms
  double sums[V::kTerms] = {};          // otherwise

  template <int N, class Access, class Margins = NoMargins>
  INLINE void add(const Step<V>& step, char* const (&at)[V::kOperands], const Margins& margins = {}) {
    Terms<T, V::kTerms> terms[N];
    step.template find_terms<N, Access>(at, terms, N, margins);
    for (int n = 0; n < V::kTerms; ++n) {
      T run[N];
      for (int j = 0; j < N; ++j) run[j] = terms[j].term[n];
      if (V::kNorms) squares[n].add(run);
      else for (int j = 0; j < N; ++j) sums[n] += run[j];
    }
  }

  template <int kBlock>
  INLINE Squares of_block(int n) const {
    return V::kNorms ? squares[n].template of_block<kBlock>() : Squares{0, block_sum<kBlock>(sums[n]), 0};
  }
};

// Both loops deal the elements out in the same runs, so alignment does not change the sums.
template <int kBlock, int kPart, class V>
INLINE void add_part(const Task<V>& task, const Axis<V>* axes, int64 begin, ThreadSums<V>& sums) {
  const Step<V> step = task.step;
  const Route route = task.route;
  const int count = min(task.size - begin, int64(kPart));
  char* at[V::kOperands];
  int i = threadIdx.x * kRun<V>;
  if (is_in_runs(route)) {
#pragma unroll 1
    for (; i + kRun<V> <= count; i += kBlock * kRun<V>) {
      locate(at, task, axes, begin + i, route.gapped);
      sums.template add<kRun<V>, Wide>(step, at);
    }
  }
#pragma unroll 1
  for (; i < count; i += (i + 1) % kRun<V> ? 1 : (kBlock - 1) * kRun<V> + 1) {
    locate(at, task, axes, begin + i, true);
    if (route.bytewise) sums.template add<1, Bytewise>(step, at);
    else sums.template add<1, Narrow>(step, at);
  }
}

// This block is the array's `number`. `parts` holds each sum for each block of the launch.
template <class V, int kBlock, int kPart>
INLINE void sum_terms(const Slot& slot, Task<V>& task, unsigned number, const Group<V>* groups, const Axis<V>* axes,
                      Squares* parts, const Header& header) {
  Squares sums[V::kTerms] = {};
  if (task.size && task.extras.stepped) {
    ThreadSums<V> share;
    int64 blocks = slot.parts;
    if constexpr (kHasMargins<V>) {
      const Task<V> own = task;
      blocks = own.extras.matrices->parts;
      with_margins<kBlock>(own, axes + own.first_axis, number, [&](auto run, auto& at, const auto& margins) {
        share.template add<run.kLength, typename decltype(run)::Access>(own.step, at, margins);
      });
    } else {
      add_part<kBlock, kPart>(task, axes + task.first_axis, int64(number) * kPart, share);
    }
    UNROLL for (int n = 0; n < V::kTerms; ++n) sums[n] = share.template of_block<kBlock>(n);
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
