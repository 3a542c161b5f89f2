// How a GPU covers an array that has row or column state. A team of up to a warp takes one patch at a time.
//
// With column state, a patch is as wide as the team's runs. Each thread then goes down its own columns, and holds
// their state in registers. Otherwise a patch is one row, and the team goes along it.
#pragma once
#include "small.cuh"

namespace og {

// Calls visit(patch, column) for each patch of this thread's team, with the first of its columns there.
template <int kBlock, class V, class Visit>
INLINE void for_each_patch(const Task<V>& task, const Matrices& m, unsigned block, Visit visit) {
  const int shift = 31 - __clz(int(m.lanes)), turns = m.turns;
  const int64 lines = lines_now(task, m);
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    const int64 number = ((int64(block) * turns + turn) * kBlock + threadIdx.x) >> shift;
    const Patch patch = Patch::numbered(m, number, lines);
    if (patch.height == 0) return;
    visit(patch, int(threadIdx.x & (m.lanes - 1)) * kRun<V>);
  }
}

template <class V>
INLINE bool has_whole_runs(const Task<V>& task, const Matrices& m) {
  return is_in_runs(task.route) && m.columns % kRun<V> == 0;
}

template <class V, class Visit>
INLINE void in_whole_runs(const Task<V>& task, const Axis<V>* axes, const Matrices& m, Patch patch, int first,
                          Visit visit) {
  if (first >= patch.width) return;
  Margins<V, kRun<V>> margins;
  margins.take_mean(task, m, patch.matrix);
  margins.take_columns(task, m, patch.matrix, patch.left + first);
  const int count = V::kColumnStates ? patch.height : patch.width, stride = V::kColumnStates ? 1 : m.lanes * kRun<V>;
  if (!V::kColumnStates) {
    const int64 row = state_row(task, axes, m, patch.top);
    if (row < 0) return;
    margins.take_row(task, m, row);
  }
  int64 element = patch.top * m.columns + patch.left + first;
#pragma unroll 1
  for (int i = V::kColumnStates ? 0 : first; i < count; i += stride) {
    if (V::kColumnStates) margins.take_row(task, m, patch.top + i);
    char* at[V::kOperands];
    locate(at, task, axes, element, task.route.gapped);
    visit(Run<kRun<V>, Wide>{}, at, margins);
    element += V::kColumnStates ? m.columns : stride;
  }
}

// Calls visit(line, column) for this thread's elements of a patch, in the order of its runs.
template <class V, class Visit>
INLINE void for_each_element(const Matrices& m, Patch patch, int first, Visit visit) {
#pragma unroll 1
  for (int64 line = patch.top; line < patch.top + patch.height; ++line)
#pragma unroll 1
    for (int i = first; i < patch.width; i += (i + 1) % kRun<V> ? 1 : (m.lanes - 1) * kRun<V> + 1)
      visit(line, patch.left + i);
}

// Calls visit(run, at, margins) for this thread's elements of the array's `block`.
template <int kBlock, class V, class Visit>
INLINE void with_margins(const Task<V>& task, const Axis<V>* axes, unsigned block, Visit visit) {
  const Matrices m = *task.extras.matrices;
  if constexpr (V::kColumnStates != 0)
    if (m.small) {
      const Pile pile(m, block, kBlock);
      return pile.for_each_run<kBlock>(task, axes, [&](auto run, auto& at, unsigned element) {
        visit(run, at, pile.margins<run.kLength>(task, m, element));
      });
    }
  if (has_whole_runs(task, m))
    return for_each_patch<kBlock>(task, m, block, [&](Patch patch, int first) {
      in_whole_runs(task, axes, m, patch, first, visit);
    });
  for_each_patch<kBlock>(task, m, block, [&](Patch patch, int first) {
    Margins<V, 1> margins;
    margins.take_mean(task, m, patch.matrix);
    for_each_element<V>(m, patch, first, [&](int64 line, int64 column) {
      char* at[V::kOperands];
      if (!locate(at, task, axes, line * m.columns + column, true)) return;
      margins.take_row(task, m, state_row(task, axes, m, line));
      margins.take_columns(task, m, patch.matrix, column);
      if (task.route.bytewise) visit(Run<1, Bytewise>{}, at, margins);
      else visit(Run<1, Narrow>{}, at, margins);
    });
  });
}

}  // namespace og
