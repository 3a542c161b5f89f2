// Sums the rows of a sparse gradient that have one index, in parallel and in a fixed order.
//
// The rows are taken in sorted order, and cut into segments of `radix`. Where a segment begins amid an index's rows,
// its *carry* is the sum of those that it has. A second level of carries does the same for `radix` segments. The
// first row of an index then adds at most `radix` terms of each level, however often the index repeats.
#pragma once
#include "../formats/narrow.cuh"

namespace og {

template <class Index, class Grad>
struct Repeats {
  static constexpr int kColumns = 4;  // that one thread sums. optim_gpu/backends/cuda/__init__.py counts on it
  int64 rows, width, radix;
  const int64* order;   // a stable sort of the indices
  const Index* sorted;  // their values in that order
  const Grad* values;
  double* carries;  // a row for each segment, and then for each `radix` of them

  INLINE int64 threads_in_row() const { return (width + kColumns - 1) / kColumns; }
  INLINE int64 span(int level) const { return level == 0 ? 1 : level == 1 ? radix : radix * radix; }
  INLINE bool continues(int64 row) const { return row > 0 && sorted[row - 1] == sorted[row]; }
  INLINE double* carry(int level, int64 number) const {
    return carries + (number + (level - 1) * ((rows + radix - 1) / radix)) * width;
  }

  // Adds a level's terms for the rows from `row` to `end`, as far as they have this index.
  template <int kLevel>
  INLINE void add(double (&sums)[kColumns], int64 column, Index index, int64 row, int64 end) const {
    const auto has = [&](int term) {
      const int64 own = row + term * span(kLevel);
      return own < min(end, rows) && sorted[own] == index;
    };
    if (!has(0)) return;
    // With their number known beforehand, the terms' loads can overlap.
    int last = 0, leap = 1;
    for (; has(last + leap); leap *= 2) last += leap;
    for (; leap /= 2;) last += has(last + leap) ? leap : 0;
    const int64 first = row / span(kLevel);
#pragma unroll 4
    for (int term = 0; term <= last; ++term)
      for (int j = 0; j < kColumns; ++j) {
        const int64 own = min(column + j * threads_in_row(), width - 1);
        sums[j] += kLevel ? carry(kLevel, first + term)[own] : double(values[order[row + term] * width + own]);
      }
  }

  template <class T>
  INLINE void put(T* row, int64 column, const double (&sums)[kColumns]) const {
    for (int j = 0; j < kColumns; ++j)
      if (column + j * threads_in_row() < width) row[column + j * threads_in_row()] = T(sums[j]);
  }

  template <int kLevel>
  INLINE void find_carry(int64 thread) const {
    const int64 number = thread / threads_in_row(), column = thread % threads_in_row(), row = number * span(kLevel);
    if (!continues(row)) return;
    double sums[kColumns] = {};
    add<kLevel - 1>(sums, column, sorted[row], row, row + span(kLevel));
    put(carry(kLevel, number), column, sums);
  }

  // An index's first row takes its sum. The others get the index -1, which every step passes over, so the host need
  // not learn how many rows are left. The least and the greatest index follow.
  template <class T>
  INLINE void find_sum(int64 thread, int64* indices, T* result) const {
    const int64 threads = max(threads_in_row(), int64(1)), row = thread / threads, column = thread % threads;
    const Index index = sorted[row];
    if (thread == 0) indices[rows] = index, indices[rows + 1] = sorted[rows - 1];
    if (column == 0) indices[row] = continues(row) ? -1 : index;
    if (continues(row) || width == 0) return;
    const int64 first_carry = (row / radix + 1) * radix, second_carry = (row / span(2) + 1) * span(2);
    double sums[kColumns] = {};
    add<0>(sums, column, index, row, first_carry);
    add<1>(sums, column, index, first_carry, second_carry);
    add<2>(sums, column, index, second_carry, rows);
    put(result + row * width, column, sums);
  }
};

}  // namespace og
