// Finds an element of strided arrays, or of the rows that a sparse gradient selects.
#pragma once
#include "tables.cuh"

namespace og {

// Moves `at` from the arrays' starts to an element. Returns false if its row is not in the table.
template <class V, class Index>
INLINE bool seek(char* (&at)[V::kOperands], Index element, const Axis<V>* axes, int count, const Selection* rows) {
#pragma unroll 1
  for (int a = 0; a < count; ++a) {
    const bool last = a + 1 == count;
    const Index extent = axes[a].extent;
    const Index outer = last ? 0 : element / extent;
    const int64 position = element - outer * extent;
    int64 target = position;
    if (V::kAddressing == kRows && last) {
      target = rows->index(position);
      if (target < 0 || target >= axes[a].extent) return false;
    }
    for (int k = 0; k < V::kOperands; ++k) at[k] += (k == kGrad ? position : target) * axes[a].stride[k];
    element = outer;
  }
  return true;
}

}  // namespace og
