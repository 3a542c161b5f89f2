// How a GPU covers a stack of small matrices with column state, such as a convolution's 3 × 3 filters. A block takes
// many whole matrices. Its threads step them in runs, which may span rows and matrices.
#pragma once
#include "factors.cuh"

namespace og {

// Divides by a multiplication, which is exact while the dividend times the divisor is below 2^31.
struct Divisor {
  unsigned value, reciprocal;

  INLINE Divisor(unsigned divisor) : value(divisor), reciprocal((0x7fffffff + divisor) / divisor) {}
  friend INLINE unsigned operator/(unsigned n, Divisor by) { return __umulhi(2 * n, by.reciprocal); }
};

// One block's matrices. Its elements, rows and columns are numbered from the first of them.
struct Pile {
  int64 first;
  unsigned count, rows;
  Divisor columns, area;

  INLINE Pile(const Matrices& m, unsigned block, int threads)
      : first(block * m.turns * threads), count(min(m.count - first, m.turns * threads)), rows(m.rows),
        columns(m.columns), area(m.rows * m.columns) {}

  template <int N, class V>
  INLINE Margins<V, N> margins(const Task<V>& task, const Matrices& m, unsigned element) const {
    Margins<V, N> found;
    if (area.value == 1) {
      constexpr unsigned kAll = V::kRowStates | V::kColumnStates | V::kRowMean << kMean;
      found.template take<kAll>(task, m, first + element, [](int i) { return i; });
      return found;
    }
    const auto matrix = [&](int i) { return (element + i) / area; };
    const auto row = [&](int i) { return (element + i) / columns; };
    const auto column = [&](int i) { return element + i + (matrix(i) - row(i)) * columns.value; };
    found.template take<V::kRowMean << kMean>(task, m, first, matrix);
    found.template take<V::kRowStates>(task, m, first * rows, row);
    found.template take<V::kColumnStates>(task, m, first * columns.value, column);
    return found;
  }

  // Calls visit(run, at, element). Both loops deal the elements out in the same runs, so alignment changes no sum.
  template <int kBlock, class V, class Visit>
  INLINE void for_each_run(const Task<V>& task, const Axis<V>* axes, Visit visit) const {
    const int64 begin = first * area.value;
    const unsigned size = count * area.value;
    char* at[V::kOperands];
    unsigned i = threadIdx.x * kRun<V>;
    if (is_in_runs(task.route) && !task.route.gapped) {
#pragma unroll 1
      for (; i + kRun<V> <= size; i += kBlock * kRun<V>) {
        locate(at, task, axes, begin + i, false);
        visit(Run<kRun<V>, Wide>{}, at, i);
      }
    }
#pragma unroll 1
    for (; i < size; i += (i + 1) % kRun<V> ? 1 : (kBlock - 1) * kRun<V> + 1) {
      locate(at, task, axes, begin + i, true);
      if (task.route.bytewise) visit(Run<1, Bytewise>{}, at, i);
      else visit(Run<1, Narrow>{}, at, i);
    }
  }
};

// In matrices of 1 × 1, each element is a row and a column by itself.
template <int N, class Access, class V>
INLINE void advance_elements(const Task<V>& task, const Matrices& m, char* const (&at)[V::kOperands], int64 element) {
  Margins<V, N> state;
  state.template take<V::kRowStates | V::kColumnStates>(task, m, element, [](int i) { return i; });
  typename V::T terms[N];
  task.step.template find_margin_terms<N, Access>(at, terms);
  for (int i = 0; i < N; ++i) {
    if constexpr (V::kRowStates != 0) update_margin<V::kRowStates>(task.step, terms[i], state.values, i);
    update_margin<V::kColumnStates>(task.step, terms[i], state.values, i);
  }
  UNROLL for (int k = kState; k < V::kScalars; ++k)
    if (is_margin<V>(k) && margin(task, m, k))
      for (int i = 0; i < N; ++i) margin(task, m, k)[element + i] = state.values[k][i];
}

// Advances the state of the block's rows, or of its columns, with a thread for each.
template <unsigned kStates, int kBlock, class V>
INLINE void advance_lines(const Task<V>& task, const Axis<V>* axes, const Matrices& m, const Pile& pile) {
  using T = typename V::T;
  constexpr bool kOfRows = kStates == V::kRowStates;
  const unsigned rows = pile.rows, columns = pile.columns.value;
  const unsigned lines = kOfRows ? rows : columns, length = kOfRows ? columns : rows, pitch = kOfRows ? 1 : columns;
  const T share = T(1) / T(length);
#pragma unroll 1
  for (unsigned n = threadIdx.x; n < pile.count * lines; n += kBlock) {
    int64 element = pile.first * pile.area.value + (kOfRows ? n * columns : n + n / pile.columns * (rows - 1) * columns);
    T sum = 0;
#pragma unroll 1
    for (unsigned left = length; left; --left, element += pitch) sum += margin_term_at(task, axes, element);
    update_margin_at<kStates>(task, m, pile.first * lines + n, sum * share);
  }
}

template <int kBlock, class V>
INLINE void advance_small_matrices(const Task<V>& task, const Axis<V>* axes, const Matrices& m, unsigned block) {
  using T = typename V::T;
  const Pile pile(m, block, kBlock);
  if (pile.area.value == 1)
    return pile.for_each_run<kBlock>(task, axes, [&](auto run, auto& at, unsigned element) {
      advance_elements<run.kLength, typename decltype(run)::Access>(task, m, at, pile.first + element);
    });
  if (m.has_columns) advance_lines<V::kColumnStates, kBlock>(task, axes, m, pile);
  if constexpr (V::kRowStates != 0)
    if (m.has_rows) advance_lines<V::kRowStates, kBlock>(task, axes, m, pile);
  if constexpr (V::kRowMean) {
    const T* states = margin(task, m, V::kMeanOf);
    if (!states || pile.rows == 1) return;
    __syncthreads();
    const T share = T(1) / T(pile.rows);
#pragma unroll 1
    for (int64 matrix = pile.first + threadIdx.x; matrix < pile.first + pile.count; matrix += kBlock) {
      T mean = 0;
#pragma unroll 1
      for (unsigned row = 0; row < pile.rows; ++row) mean = fma(share, states[matrix * pile.rows + row], mean);
      margin(task, m, kMean)[matrix] = mean;
    }
  }
}

}  // namespace og
