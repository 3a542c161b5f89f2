// *Margins* are state with one number for each row or for each column. They are in C order, aligned, and of type T.
//
// A pass of their own advances them by the means of the rule's margin_term(). The later passes only read them.
#pragma once
#include "walk.cuh"

namespace og {

template <class V>
constexpr bool kHasMargins = V::kRowStates || V::kColumnStates;

template <class V>
INLINE constexpr bool is_margin(int k) {
  return (V::kRowStates | V::kColumnStates | V::kRowMean << kMean) >> k & 1;
}

template <class V>
INLINE constexpr bool is_column(int k) { return V::kColumnStates >> k & 1; }

// The numbers of the state in row k, or with kMean those of each matrix. Null if this parameter has none.
template <class V>
INLINE typename V::T* margin(const Task<V>& task, const Matrices& m, int k) {
  char* address = task.address[k == kMean ? V::kMeanOf : k];
  if (reinterpret_cast<int64>(address) == kAbsent) return nullptr;
  return k == kMean && m.rows > 1 ? task.extras.work + m.means : reinterpret_cast<typename V::T*>(address);
}

template <class V>
INLINE int64 lines_now(const Task<V>& task, const Matrices& m) {
  return V::kAddressing == kRows ? task.size / m.columns : m.count * m.height;
}

// Where a line's row state is, or -1 if the line is hidden or not in the table.
template <class V>
INLINE int64 state_row(const Task<V>& task, const Axis<V>* axes, const Matrices& m, int64 line) {
  if constexpr (V::kAddressing != kRows) {
    return line;
  } else if constexpr (V::kMask >= 0) {
    return task.address[V::kMask][line * axes[task.axes - 1].stride[V::kMask]] ? line : -1;
  } else {
    const int64 row = task.rows->index(line);
    return row >= 0 && row < m.rows ? row : -1;
  }
}

// Advances one row's or one column's state, which is in `x`.
template <unsigned kStates, class V, class Values>
INLINE void update_margin(const Step<V>& step, typename V::T mean, Values& x, int i = 0) {
  // NVRTC 12.0 compiles both branches of an `if constexpr` inside the lambda.
  if constexpr (kStates == V::kRowStates)
    call_with<kStates>([&](auto&... state) OG_INLINED { step.rule.update_row(mean, state...); }, x, i);
  else call_with<kStates>([&](auto&... state) OG_INLINED { step.rule.update_column(mean, state...); }, x, i);
}

// The same, where it is number n in memory.
template <unsigned kStates, class V>
INLINE void update_margin_at(const Task<V>& task, const Matrices& m, int64 n, typename V::T mean) {
  typename V::T x[V::kScalars][1] = {};
  UNROLL for (int k = kState; k < V::kScalars; ++k)
    if (kStates >> k & 1 && margin(task, m, k)) x[k][0] = margin(task, m, k)[n];
  update_margin<kStates>(task.step, mean, x);
  UNROLL for (int k = kState; k < V::kScalars; ++k)
    if (kStates >> k & 1 && margin(task, m, k)) margin(task, m, k)[n] = x[k][0];
}

}  // namespace og
