// The apply pass on a GPU. Each block of kBlock threads steps one chunk of one array.
//
// Threads that share scales exchange values, so an idle one in a busy warp steps its own slots. The rule then sees
// whatever those hold, and its result is dropped.
#pragma once
#include "gather.cuh"
#include "tiles.cuh"

namespace og {

// With scales, a thread goes on while the first in its warp has work. That one is so many elements before it.
template <class V>
INLINE int lag() { return V::kScaled ? threadIdx.x % 32 * kRun<V> : 0; }

template <class V, int kBlock>
INLINE void step_dense(const Task<V> task, Line line, unsigned staged, TallyOf<V>& tally) {
  char* at[V::kOperands];
  locate<V>(at, task, nullptr, line.begin + threadIdx.x * kRun<V>, false);
  Stage<V, kBlock>::redirect(at, staged, threadIdx.x * kRun<V>);
#pragma unroll 1
  for (int left = line.count - threadIdx.x * kRun<V>; left > -lag<V>(); left -= kBlock * kRun<V>) {
    tally.join(task.step.template apply<kRun<V>, Wide>(at, V::kScaled ? left : kRun<V>));
    for (int k = 0; k < V::kOperands; ++k) at[k] += kBlock * kRun<V> * item_size<V>(k);
  }
}

template <class V, int kBlock>
INLINE void step_rows(const Task<V> task, const Axis<V>* axes, Line line, unsigned staged) {
  const Selection rows = *task.rows;
#pragma unroll 1
  for (int i = threadIdx.x * kRun<V>; i - lag<V>() < line.count; i += kBlock * kRun<V>) {
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k];
    const bool active = i < line.count && seek<V, uint64>(at, line.begin + i, axes, V::kScaled ? task.axes : 2, &rows);
    if (!V::kScaled && !active) continue;
    Stage<V, kBlock>::redirect(at, active ? staged : ~0u, i);
    task.step.template apply<kRun<V>, Wide>(at, active ? kRun<V> : 0, index_stride(axes));
  }
}

// Steps `count` elements of a dense array, or of rows, as many at a time as there are slots.
template <class V, int kBlock, int kChunk>
INLINE void apply_lines(const Task<V>& task, const Axis<V>* axes, int64 begin, int count, TallyOf<V>& tally) {
  constexpr int kMost = Stage<V, kBlock>::kSlots;
#pragma unroll 1
  for (int done = 0; done == 0 || (kMost < kChunk && done < count); done += kMost) {
    const int length = kMost < kChunk ? min(count - done, kMost) : count;
    const Line line = {begin + done, 0, length, length};
    const bool ragged = V::kAddressing == kDense && V::kScaled && length % (32 * kRun<V>);
    const unsigned staged = !is_stageable<V>(kGrad) ? 0 : ragged ? ~0u : task.route.staged;
    if (staged) {
      copy_line<V, kBlock, false>(task, axes, staged, line, threadIdx.x, kBlock);
      __syncthreads();
    }
    if constexpr (V::kAddressing == kDense) step_dense<V, kBlock>(task, line, staged, tally);
    else step_rows<V, kBlock>(task, axes, line, staged);
    if (staged) {
      __syncthreads();
      copy_line<V, kBlock, true>(task, axes, staged, line, threadIdx.x, kBlock);
    }
  }
}

// Steps `count` of the elements that are in no run, from the one with the number `begin` among them.
template <class V, int kBlock>
INLINE void apply_singly(const Task<V> task, const Axis<V>* axes, int64 begin, int count, TallyOf<V>& tally) {
#pragma unroll 1
  for (int i = threadIdx.x * kParts<V>; i < count; i += kBlock * kParts<V>) {
    char* at[V::kOperands];
    if (!locate(at, task, axes, begin + i + (i < task.route.head ? 0 : task.route.in_runs), true)) continue;
    if (task.route.bytewise) tally.join(task.step.template apply<kParts<V>, Bytewise>(at));
    else tally.join(task.step.template apply<kParts<V>, Narrow>(at));
  }
}

// Returns this thread's tally. A rule that has one takes no rows.
template <class V, int kBlock, int kChunk>
INLINE TallyOf<V> apply(const Task<V>& task, const Axis<V>* all_axes) {
  TallyOf<V> tally = {};
  const Axis<V>* axes = V::kAddressing == kDense ? nullptr : all_axes + task.first_axis;
  const unsigned chunk = blockIdx.x - task.first_chunk;
  const int64 begin = int64(chunk) * kChunk, in_runs = task.route.in_runs, singles = task.size - in_runs;
  const bool gathers = task.route.staged & gatherable<V>();
  if (gathers) {
    if constexpr (gatherable<V>() != 0)
      apply_gathering<V, kBlock>(task, axes, begin, max(min(in_runs - begin, int64(kChunk)), int64(0)), tally);
  } else if constexpr (V::kAddressing == kStrided) {
    if (in_runs) apply_tiles<V, kBlock, kChunk>(task, axes, chunk, in_runs, tally);
  } else if (begin < in_runs) {
    apply_lines<V, kBlock, kChunk>(task, axes, begin + task.route.head, min(in_runs - begin, int64(kChunk)), tally);
  }
  if constexpr (!V::kScaled)
    if (begin < singles) apply_singly<V, kBlock>(task, axes, begin, min(singles - begin, int64(kChunk)), tally);
  if constexpr (V::kMask >= 0 && V::kZeroGrad)
#pragma unroll 1
    for (int64 i = max(begin, gathers ? in_runs : 0) + threadIdx.x; i < min(begin + kChunk, task.size); i += kBlock)
      zero_if_hidden(task, axes, i);
  return tally;
}

}  // namespace og
