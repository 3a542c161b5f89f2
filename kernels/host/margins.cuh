// How a CPU covers an array that has row or column state. A part is one patch, or many small matrices.
#pragma once
#include "../margins.cuh"
#include "adjacent.cuh"
#include "runs.cuh"

namespace og {

constexpr int kStrip = 8192;  // the most columns of a patch, as in optim_gpu/backends/tables.py
constexpr int kLongRow = 32;  // Shorter rows are taken many at a time, with their state spread out.

template <class V>
INLINE Patch patch_of_part(const Task<V>& task, int64 begin) {
  const Matrices& m = *task.extras.matrices;
  const int64 lines = lines_now(task, m);
  Patch patch = Patch::numbered(m, begin / kPart * m.turns, lines);
  if (m.turns > 1 && patch.height) patch.height = minimum(m.turns * m.height, lines - patch.top);
  return patch;
}

// Whether a patch needs nothing from the others. Its gradient then stays in the cache from its sums to its step.
template <class V>
INLINE bool sums_as_it_applies(const Task<V>& task) {
  return !V::kColumnStates && !V::kRowMean && !V::kTerms && task.extras.matrices->strips == 1;
}

// Calls visit(at, first, count, index_stride) with a patch's elements, as they are adjacent. `first` counts in the walk.
template <class V, class Visit>
INLINE void cover(const Task<V>& task, const Axis<V>* axes, Patch patch, unsigned written, Visit visit) {
  const int64 columns = task.extras.matrices->columns, lines = patch.width == columns ? kPart / columns : 1;
  for (int64 line = patch.top, bottom = line + patch.height; line < bottom; line += lines) {
    const int64 begin = line * columns + patch.left, end = begin + minimum(lines, bottom - line) * patch.width;
    for_each_run<V>(task.address, begin, end, axes, task.axes, task.rows, false,
                    [&](char* const* run, const int64* strides, int64 first, int64 count) OG_INLINED {
      in_pieces<V>(run, strides, count, written, [&](char* const* at, int64 offset, int64 length) OG_INLINED {
        visit(at, first + offset, length, unsigned(strides[V::kOperands - 1]));
      });
    });
  }
}

// Adjacent elements' state. Along one row, only the columns' varies.
template <class V, bool kAlongRow>
struct Margins {
  const typename V::T* each[V::kScalars];
  typename V::T same[V::kScalars];

  static INLINE constexpr bool varies(int k) { return kAlongRow ? is_column<V>(k) : is_margin<V>(k); }

  INLINE Margins from(int64 i) const {
    Margins later = *this;
    UNROLL for (int k = 0; k < V::kScalars; ++k)
      if (varies(k)) later.each[k] += i;
    return later;
  }

  template <class T, int kHeight, int N>
  INLINE void fill(T (&x)[kHeight][N]) const {
    UNROLL for (int k = 0; k < V::kScalars; ++k)
      if (is_margin<V>(k))
        for (int i = 0; i < N; ++i) x[k][i] = varies(k) ? each[k][i] : same[k];
  }
};

// Where the state is for each element of some short rows, counted from that of the first row and its matrix.
struct Pattern {
  int row_in_matrix = -1, count = 0;
  int row[kPiece + kLongRow], column[kPiece + kLongRow], matrix[kPiece + kLongRow];

  // It is kept while the rows fall alike among the matrices.
  INLINE void begin_at(const Matrices& m, int64 line) {
    const int64 before = line % m.height, lines = (kPiece + kLongRow) / m.columns;
    const int key = before + lines <= m.height ? 0 : m.height - before;
    if (key == row_in_matrix) return;
    row_in_matrix = key, count = 0;
    for (int n = 0, own = 0, left = key ? key : lines; n < lines; ++n, --left) {
      if (left == 0) ++own, left = minimum(m.height, lines);
      for (int c = 0; c < m.columns; ++c, ++count) row[count] = n, column[count] = own * m.columns + c, matrix[count] = own;
    }
  }
};

// As `cover`, and with the elements' margins as a last argument.
template <class V, class Visit>
INLINE void with_margins(const Task<V>& task, const Axis<V>* axes, Patch patch, unsigned written, Visit visit) {
  using T = typename V::T;
  static constexpr T kZeros[kStrip] = {};  // stand for a state that this parameter lacks
  const Matrices m = *task.extras.matrices;
  const bool along_rows = V::kAddressing == kRows || m.columns >= kLongRow, single = m.rows * m.columns == 1;
  // Whole small matrices, so that the pattern repeats.
  const int64 size = m.rows * m.columns, most = single ? kStrip : size <= kPiece ? kPiece / size * size : kPiece;
  Pattern pattern;
  T spread[V::kScalars][kPiece];
  cover(task, axes, patch, written, [&](char* const* start, int64 first, int64 count, unsigned index_stride) {
    for (int64 done = 0, length; done < count; done += length) {
      const int64 line = (first + done) / m.columns, column = first + done - line * m.columns;
      const int64 matrix = m.matrix_of(line), row = state_row(task, axes, m, line);
      char* at[V::kOperands];
      for (int k = 0; k < V::kOperands; ++k) at[k] = start[k] + done * (k == V::kIndex ? index_stride : item_size<V>(k));
      const auto origin = [&](int k) OG_INLINED -> const T* {
        const T* numbers = margin(task, m, k);
        return !numbers ? kZeros : numbers + (k == kMean ? matrix : is_column<V>(k) ? matrix * m.columns : row);
      };
      if (along_rows) {
        Margins<V, true> margins = {};
        UNROLL for (int k = 0; k < V::kScalars; ++k)
          if (is_column<V>(k)) margins.each[k] = origin(k) + (origin(k) == kZeros ? 0 : column);
          else if (is_margin<V>(k)) margins.same[k] = *origin(k);
        visit(at, first + done, length = minimum(count - done, m.columns - column), index_stride, margins);
      } else if constexpr (V::kAddressing != kRows) {
        Margins<V, false> margins = {};
        length = minimum(count - done, most);
        if (!single) pattern.begin_at(m, line), length = minimum(length, pattern.count - column);
        UNROLL for (int k = 0; k < V::kScalars; ++k) {
          if (!is_margin<V>(k)) continue;
          const T* numbers = margins.each[k] = origin(k);
          if (single || numbers == kZeros) continue;
          const int* places = (k == kMean ? pattern.matrix : is_column<V>(k) ? pattern.column : pattern.row) + column;
          for (int64 i = 0; i < length; ++i) spread[k][i] = numbers[places[i]];
          margins.each[k] = spread[k];
        }
        visit(at, first + done, length, index_stride, margins);
      }
    }
  });
}

// Advances the state of `count` adjacent rows or columns.
template <unsigned kStates, class V>
void update_margins(const Task<V>& task, int64 first, int64 count, const typename V::T* means) {
  using T = typename V::T;
  const Step<V> step = task.step;
  T unused[V::kScalars][kPiece], *numbers[V::kScalars];
  for (int64 done = 0; done < count; done += kPiece) {
    const int length = minimum(count - done, int64(kPiece));
    UNROLL for (int k = kState; k < V::kScalars; ++k) {
      if (!(kStates >> k & 1)) continue;
      T* kept = margin(task, *task.extras.matrices, k);
      numbers[k] = kept ? kept + first + done : unused[k];
      for (int i = 0; !kept && i < length; ++i) unused[k][i] = 0;
    }
    for (int i = 0; i < length; ++i) {
      T x[V::kScalars][1];
      UNROLL for (int k = kState; k < V::kScalars; ++k)
        if (kStates >> k & 1) x[k][0] = numbers[k][i];
      update_margin<kStates>(step, means[done + i], x);
      UNROLL for (int k = kState; k < V::kScalars; ++k)
        if (kStates >> k & 1) numbers[k][i] = x[k][0];
    }
  }
}

// Calls visit(width), with a constant for the widths of convolutions' filters, whose loops then unroll.
template <class Visit>
INLINE void with_width(int width, Visit visit) {
  if (width == 1) visit(1);
  else if (width == 3) visit(3);
  else visit(width);
}

template <class T>
INLINE T sum_of(const T* terms, int count) {
  constexpr int kLanes = 32;
  T sum = 0;
  if (count >= kLanes) {
    T lanes[kLanes] = {};
    for (; count >= kLanes; count -= kLanes, terms += kLanes)
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += terms[lane];
    UNROLL for (int half = kLanes / 2; half; half /= 2)
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[half + lane];
    sum = lanes[0];
  }
  for (int i = 0; i < count; ++i) sum += terms[i];
  return sum;
}

template <class V>
__attribute__((noinline)) void find_margin_terms(const Step<V>& scalars, char* const* from, int64 count,
                                                 typename V::T* __restrict terms) {
  const Step<V> step = scalars;
  char* start[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = from[k];
  for (int64 i = 0; i < count; ++i) {
    char* at[V::kOperands];
    locate<V>(at, start, i, 0);
    step.template find_margin_terms<1, Unaligned>(at, terms + i);
  }
}

// `terms` has those of some lines of a patch. Whole rows advance their state, and others leave their part of the mean.
template <class V>
INLINE void sum_rows(const Task<V>& task, const Axis<V>* axes, Patch some, const typename V::T* terms,
                     typename V::T* means) {
  const Matrices& m = *task.extras.matrices;
  const typename V::T per_column = 1.0 / m.columns;
  if (m.strips > 1) means = task.extras.work + m.row_part(some.top, some.strip);
  if constexpr (V::kAddressing == kRows) {
    for (int n = 0; n < some.height; ++n) {
      const int64 row = state_row(task, axes, m, some.top + n);
      if (row < 0) continue;
      means[n] = sum_of(terms + n * some.width, some.width) * per_column;
      if (m.strips == 1) update_margin_at<V::kRowStates>(task, m, row, means[n]);
    }
  } else {
    with_width(some.width, [&](int width) OG_INLINED {
      for (int n = 0; n < some.height; ++n) means[n] = sum_of(terms + n * width, width) * per_column;
    });
    if (m.strips == 1) update_margins<V::kRowStates>(task, some.top, some.height, means);
  }
}

// For lines that are whole small matrices.
template <class V>
INLINE void sum_whole_columns(const Task<V>& task, Patch some, const typename V::T* terms, typename V::T* means) {
  const Matrices& m = *task.extras.matrices;
  const int count = some.height / m.rows;
  const typename V::T per_row = 1.0 / m.rows;
  with_width(m.rows, [&](int rows) OG_INLINED {
    with_width(some.width, [&](int width) OG_INLINED {
      for (int n = 0; n < count; ++n)
        for (int column = 0; column < width; ++column) {
          decltype(+*terms) sum = 0;
          for (int row = 0; row < rows; ++row) sum += terms[(n * rows + row) * width + column];
          means[n * width + column] = sum * per_row;
        }
    });
  });
  update_margins<V::kColumnStates>(task, m.matrix_of(some.top) * m.columns, count * some.width, means);
}

template <class V>
void sum_margins(const Task<V>& task, const Axis<V>* axes, Patch patch) {
  using T = typename V::T;
  const Matrices m = *task.extras.matrices;
  const bool small = m.turns > 1;  // Then a matrix's rows in the walk fit the buffers, though a table's may not.
  const int most = m.strips > 1 ? 1 : small ? kStrip / (m.height * m.columns) * m.height : kStrip / patch.width;
  T terms[kStrip], means[kStrip];
  double columns[V::kColumnStates ? kStrip : 1];
  for (int i = 0; V::kColumnStates && i < patch.width; ++i) columns[i] = 0;
  for (Patch some = patch; (some.height = minimum(int64(most), patch.top + patch.height - some.top)) > 0;
       some.top += some.height) {
    cover(task, axes, some, 0, [&](char* const* at, int64 first, int64 count, unsigned) {
      find_margin_terms(task.step, at, count, terms + (first - some.top * m.columns - some.left));
    });
    if constexpr (V::kRowStates != 0)
      if (m.has_rows) sum_rows(task, axes, some, terms, means);
    if constexpr (V::kColumnStates != 0) {
      if (m.has_columns && small) sum_whole_columns(task, some, terms, means);
      for (int n = 0; m.has_columns && !small && n < some.height; ++n)
        for (int i = 0; i < patch.width; ++i) columns[i] += terms[n * patch.width + i];
    }
  }
  if constexpr (V::kColumnStates != 0) {
    if (!m.has_columns || small || !patch.height) return;
    T* parts = m.bands > 1 ? task.extras.work + m.column_part(patch.matrix, patch.band) + patch.left : means;
    for (int i = 0; i < patch.width; ++i) parts[i] = columns[i] * (1.0 / m.rows);
    if (m.bands == 1) update_margins<V::kColumnStates>(task, patch.matrix * m.columns + patch.left, patch.width, means);
  }
}

// Advances the rows and columns that several patches share, and then finds each matrix's mean.
template <class V>
void finish_margins(const Task<V>& task, const Axis<V>* axes) {
  using T = typename V::T;
  const Matrices m = *task.extras.matrices;
  if constexpr (V::kRowStates != 0)
    for (int64 line = 0, lines = m.has_rows && m.strips > 1 ? lines_now(task, m) : 0; line < lines; ++line) {
      const int64 row = state_row(task, axes, m, line);
      double mean = 0;
      for (int64 strip = 0; row >= 0 && strip < m.strips; ++strip) mean += task.extras.work[m.row_part(line, strip)];
      if (row >= 0) update_margin_at<V::kRowStates>(task, m, row, mean);
    }
  if constexpr (V::kColumnStates != 0)
    for (int64 matrix = 0; m.has_columns && m.bands > 1 && matrix < m.count; ++matrix)
      for (int64 left = 0; left < m.columns; left += kPiece) {
        const int width = minimum(m.columns - left, int64(kPiece));
        double sums[kPiece] = {};
        T means[kPiece];
        for (int64 band = 0; band < m.bands; ++band)
          for (int i = 0; i < width; ++i) sums[i] += task.extras.work[m.column_part(matrix, band) + left + i];
        for (int i = 0; i < width; ++i) means[i] = sums[i];
        update_margins<V::kColumnStates>(task, matrix * m.columns + left, width, means);
      }
  if (!V::kRowMean || m.rows == 1 || !margin(task, m, kMean)) return;
  const T* rows = margin(task, m, V::kMeanOf);
  T* means = margin(task, m, kMean);
  const double per_row = 1.0 / m.rows;
  for (int64 matrix = 0; matrix < m.count; ++matrix) {
    double sum = 0;
    for (int64 row = 0; row < m.rows; ++row) sum += rows[matrix * m.rows + row];
    means[matrix] = sum * per_row;
  }
}

}  // namespace og
