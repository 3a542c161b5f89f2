// A proximal rule's tally on a GPU. Each block of the apply pass leaves its own in a table, and one more launch joins
// those in the table's order. So no block of the apply pass waits for an atomic.
#pragma once
#include "apply.cuh"

namespace og {

// Only thread 0 gets the result.
template <int kBlock, class T, int N>
INLINE Tally<T, N> block_tally(Tally<T, N> own) {
  __shared__ Tally<T, N> warps[kBlock / 32];
  UNROLL for (int lanes = 16; lanes; lanes /= 2)
    UNROLL for (int n = 0; n < N; ++n)
      own.number[n] = joined(n, own.number[n], __shfl_xor_sync(~0u, own.number[n], lanes));
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kBlock / 32; ++warp) own.join(warps[warp]);
  return own;
}

// Writes the block's tally into its row of a table.
template <int kBlock, class T, int N>
INLINE void leave_tally(Tally<T, N> own, double* table) {
  own = block_tally<kBlock>(own);
  if (threadIdx.x == 0)
    UNROLL for (int n = 0; n < N; ++n) table[int64(blockIdx.x) * N + n] = own.number[n];
}

// Joins every `stride`th row from `first` on. Other multiprocessors wrote them, so they are read past the L1 cache.
template <int N>
INLINE Tally<double, N> join_rows(const double* table, int64 first, int64 stride, int64 rows) {
  Tally<double, N> own = {};
#pragma unroll 4
  for (int64 row = first; row < rows; row += stride)
    UNROLL for (int n = 0; n < N; ++n) own.number[n] = joined(n, own.number[n], __ldcg(table + row * N + n));
  return own;
}

// Each block joins its share of the rows into one of `shares`. The last to arrive joins those, and tells the rule.
template <class V, int kBlock>
INLINE void finish_tally(const double* table, int64 rows, double* shares, unsigned* arrived, const Group<V>* groups,
                         const Header& header) {
  constexpr int N = V::kTallied;
  leave_tally<kBlock>(join_rows<N>(table, blockIdx.x * kBlock + threadIdx.x, gridDim.x * kBlock, rows), shares);
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;
  Tally<double, N> total = block_tally<kBlock>(join_rows<N>(shares, threadIdx.x, kBlock, gridDim.x));
  if (threadIdx.x == 0) adapt_to_tally(total.number, groups, header);
}

}  // namespace og
