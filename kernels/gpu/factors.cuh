// How a GPU's thread reads row and column state, and the terms that advance it.
#pragma once
#include "../margins.cuh"
#include "route.cuh"

namespace og {

// The state of N adjacent elements' rows and columns.
template <class V, int N>
struct Margins {
  typename V::T values[V::kScalars][N];

  // For the operands with a bit in kWanted, element i takes the number `first + offset(i)`.
  template <unsigned kWanted, class Offset>
  INLINE void take(const Task<V>& task, const Matrices& m, int64 first, Offset offset) {
    UNROLL for (int k = 0; k < V::kScalars; ++k) {
      if (!(kWanted >> k & 1)) continue;
      for (int i = 0; i < N; ++i) values[k][i] = 0;
      if (const auto* numbers = margin(task, m, k))
        for (int i = 0; i < N; ++i) values[k][i] = (numbers + first)[offset(i)];
    }
  }

  INLINE void take_columns(const Task<V>& task, const Matrices& m, int64 matrix, int64 column) {
    take<V::kColumnStates>(task, m, matrix * m.columns + column, [](int i) { return i; });
  }

  INLINE void take_mean(const Task<V>& task, const Matrices& m, int64 matrix) {
    take<V::kRowMean << kMean>(task, m, matrix, [](int) { return 0; });
  }

  INLINE void take_row(const Task<V>& task, const Matrices& m, int64 row) {
    take<V::kRowStates>(task, m, row, [](int) { return 0; });
  }

  template <class Values>
  INLINE void fill(Values& x) const {
    UNROLL for (int k = 0; k < V::kScalars; ++k)
      for (int i = 0; i < N && is_margin<V>(k); ++i) x[k][i] = values[k][i];
  }
};

// Tells a generic lambda how many elements it gets, and how they are reached.
template <int N, class How>
struct Run {
  static constexpr int kLength = N;
  using Access = How;
};

template <class V>
INLINE typename V::T margin_term_at(const Task<V>& task, const Axis<V>* axes, int64 element) {
  char* at[V::kOperands];
  typename V::T term;
  locate(at, task, axes, element, true);
  if (task.route.bytewise) task.step.template find_margin_terms<1, Bytewise>(at, &term);
  else task.step.template find_margin_terms<1, Narrow>(at, &term);
  return term;
}

}  // namespace og
