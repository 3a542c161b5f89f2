// Sums the rows of a sparse gradient that have one index, in the order in which they were given.
#pragma once
#include "../arithmetic.cuh"

namespace og {

// One thread for each real number of the result. `order` is a stable sort of the indices, and `sorted`
// their values in that order. A run's first row takes its sum. The others keep the index -1, which
// every step passes over, so the host need not learn how many rows are left.
template <class Grad, class T>
INLINE void coalesce(int64 element, int64 rows, int64 width, const int64* sorted, const int64* order,
                     const Grad* values, int64* indices, T* sums) {
  const int64 row = element / width, column = element % width, index = sorted[row];
  if (row > 0 && sorted[row - 1] == index) return;
  if (column == 0) indices[row] = index;

  // With the run's end known beforehand, the loads of a long run can overlap.
  int64 last = row, stride = 1;
  for (; last + stride < rows && sorted[last + stride] == index; stride *= 2) last += stride;
  for (; stride; stride /= 2)
    if (last + stride < rows && sorted[last + stride] == index) last += stride;

  double sum = 0;
#pragma unroll 8
  for (int64 r = row; r <= last; ++r) sum += values[order[r] * width + column];
  sums[element] = T(sum);
}

}  // namespace og
