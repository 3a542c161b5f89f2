// Finds an element of strided arrays, or of the rows that a sparse gradient selects.
#pragma once
#include "tables.cuh"

namespace og {

// Moves `at` from the arrays' starts to an element. Returns false if its row is not in the table, or is hidden.
// A mask is walked like the other arrays, and is the same all along the first axis.
template <class V, class Index>
INLINE bool seek(char* (&at)[V::kOperands], Index element, const Axis<V>* axes, int count, const Selection* rows) {
  if (count == 0) return true;
#pragma unroll 1
  for (; count > 1; --count, ++axes) {
    const Index extent = axes->extent, outer = element / extent;
    for (int k = 0; k < V::kOperands; ++k) at[k] += int64(element - outer * extent) * axes->stride[k];
    element = outer;
  }
  constexpr bool kIndexed = V::kAddressing == kRows && V::kMask < 0;
  const int64 target = kIndexed ? rows->index(element) : element;
  if (kIndexed && (target < 0 || target >= axes->extent)) return false;
  for (int k = 0; k < V::kOperands; ++k) at[k] += (k == kGrad ? int64(element) : target) * axes->stride[k];
  if constexpr (V::kMask >= 0) return *at[V::kMask];
  return true;
}

}  // namespace og
