// The passes of a rule with row or column state on a GPU. No sum depends on the order in which blocks run.
#pragma once
#include "measure.cuh"
#include "patches.cuh"

namespace og {

// Every thread of a team of `lanes` neighbours gets their sum.
template <class T>
INLINE T team_sum(T own, int lanes) {
  const unsigned team = (~0u >> (32 - lanes)) << (threadIdx.x % 32 & -lanes);
  UNROLL for (int other = 16; other; other /= 2)
    if (other < lanes) own += __shfl_xor_sync(team, own, other);
  return own;
}

// The terms of a run that is not one word in each operand. Those from `count` on are 0.
template <class V>
INLINE void find_terms_singly(const Task<V>& task, const Axis<V>* axes, int64 element, int count,
                              typename V::T (&terms)[kRun<V>]) {
  for (int i = 0; i < kRun<V>; ++i) terms[i] = 0;
#pragma unroll 1
  for (int j = 0; j < min(count, kRun<V>); ++j) {
    const auto term = margin_term_at(task, axes, element + j);
    UNROLL for (int i = 0; i < kRun<V>; ++i) terms[i] = i == j ? term : terms[i];  // An index would need local memory.
  }
}

// A patch that has all of a row or a column advances its state. Otherwise it leaves its part of the mean.
template <bool kWhole, class V>
INLINE void sum_patch(const Task<V>& task, const Axis<V>* axes, const Matrices& m, Patch patch, int first) {
  using T = typename V::T;
  const T per_column = T(1) / T(m.columns), per_row = T(1) / T(m.rows);
  const int lanes = m.lanes;
  T columns[kRun<V>] = {};
#pragma unroll 1
  for (int64 line = patch.top; line < patch.top + patch.height; ++line) {
    const int64 row = state_row(task, axes, m, line);
    if (V::kAddressing == kRows && row < 0) continue;
    T sum = 0;
#pragma unroll 1
    for (int i = first; i < patch.width; i += lanes * kRun<V>) {
      const int64 element = line * m.columns + patch.left + i;
      T terms[kRun<V>], run = 0;
      if constexpr (kWhole) {
        char* at[V::kOperands];
        locate(at, task, axes, element, task.route.gapped);
        task.step.template find_margin_terms<kRun<V>, Wide>(at, terms);
      } else {
        find_terms_singly(task, axes, element, patch.width - i, terms);
      }
      for (int j = 0; j < kRun<V>; ++j) run = j ? run + terms[j] : terms[j], columns[j] += terms[j];
      sum += run;
      if (V::kColumnStates) break;
    }
    if constexpr (V::kRowStates != 0) {
      if (!m.has_rows) continue;
      const T mean = team_sum(sum, lanes) * per_column;
      if (first == 0 && m.strips > 1) task.extras.work[m.row_part(line, patch.strip)] = mean;
      else if (first == 0) update_margin_at<V::kRowStates>(task, m, row, mean);
    }
  }
  if constexpr (V::kColumnStates != 0)
    UNROLL for (int j = 0; j < kRun<V>; ++j) {
      const int64 column = patch.left + first + j;
      if (!m.has_columns || first + j >= patch.width) break;
      if (m.bands > 1) task.extras.work[m.column_part(patch.matrix, patch.band) + column] = columns[j] * per_row;
      else update_margin_at<V::kColumnStates>(task, m, patch.matrix * m.columns + column, columns[j] * per_row);
    }
}

template <class V, int kBlock>
INLINE void sum_margins(const Task<V>& prepared, const Axis<V>* axes, unsigned block) {
  if (!prepared.size || !prepared.extras.stepped) return;
  const Task<V> task = prepared;
  const Matrices m = *task.extras.matrices;
  axes += task.first_axis;
  if constexpr (V::kColumnStates != 0)
    if (m.small) return advance_small_matrices<kBlock>(task, axes, m, block);
  if (has_whole_runs(task, m))
    for_each_patch<kBlock>(task, m, block, [&](Patch patch, int first) { sum_patch<true>(task, axes, m, patch, first); });
  else
    for_each_patch<kBlock>(task, m, block, [&](Patch patch, int first) { sum_patch<false>(task, axes, m, patch, first); });
}

// A team, which may be the whole block, adds up `count` numbers. Only its first thread is sure to get the sum.
template <int kBlock, class T>
INLINE double add_up(const T* numbers, int64 stride, int64 count, int team) {
  double own = 0;
#pragma unroll 8
  for (int64 i = threadIdx.x % team; i < count; i += team) own += numbers[i * stride];
  return team == kBlock ? block_sum<kBlock>(own) : team_sum(own, team);
}

// The first blocks of an array advance the rows that several patches share, and the others do so for the columns.
template <class V, int kBlock>
INLINE void finish_margins(const Task<V>& task, const Axis<V>* axes, unsigned block) {
  if (!task.size || !task.extras.stepped) return;
  const Matrices& m = *task.extras.matrices;
  const bool of_rows = block < m.row_blocks;
  const int team = of_rows ? m.row_team : m.column_team;
  const int64 n = ((block - (of_rows ? 0 : m.row_blocks)) * kBlock + threadIdx.x) / team;
  if constexpr (V::kRowStates != 0)
    if (of_rows && n < lines_now(task, m)) {
      const int64 row = state_row(task, axes + task.first_axis, m, n);
      if (row < 0) return;
      const double mean = add_up<kBlock>(task.extras.work + m.row_part(n, 0), m.count * m.height, m.strips, team);
      if (threadIdx.x % team == 0) update_margin_at<V::kRowStates>(task, m, row, mean);
    }
  if constexpr (V::kColumnStates != 0)
    if (!of_rows && n < m.count * m.columns) {
      const auto* parts = task.extras.work + m.column_part(n / m.columns, 0) + n % m.columns;
      const double mean = add_up<kBlock>(parts, m.columns, m.bands, team);
      if (threadIdx.x % team == 0) update_margin_at<V::kColumnStates>(task, m, n, mean);
    }
}

template <class V, int kBlock>
INLINE void find_row_means(const Task<V>& task, const Axis<V>*, unsigned block) {
  if (!task.size || !task.extras.stepped) return;
  const Matrices& m = *task.extras.matrices;
  const int team = m.mean_team;
  if (const int64 matrix = (int64(block) * kBlock + threadIdx.x) / team; matrix < m.count) {
    const double sum = add_up<kBlock>(margin(task, m, V::kMeanOf) + matrix * m.rows, 1, m.rows, team);
    if (threadIdx.x % team == 0) margin(task, m, kMean)[matrix] = sum / m.rows;
  }
}

template <class V, int kBlock>
INLINE void apply_with_margins(const Task<V>& prepared, const Axis<V>* axes, unsigned block) {
  if (!prepared.size) return;
  const Task<V> task = prepared;
  axes += task.first_axis;
  with_margins<kBlock>(task, axes, block, [&](auto run, auto& at, const auto& margins) {
    task.step.template apply<run.kLength, typename decltype(run)::Access>(at, run.kLength, index_stride(axes), margins);
  });
  if constexpr (V::kMask >= 0 && V::kZeroGrad) {
    const Matrices& m = *task.extras.matrices;
    for_each_patch<kBlock>(task, m, block, [&](Patch patch, int first) {
      for_each_element<V>(m, patch, first, [&](int64 line, int64 column) {
        zero_if_hidden(task, axes, line * m.columns + column);
      });
    });
  }
}

}  // namespace og
