// A GPU thread's sum of squares, and its block's.
#pragma once
#include "../norm.cuh"

namespace og {

// Only thread 0 gets the sum.
template <int kBlock>
INLINE double block_sum(double own) {
  __shared__ double warps[kBlock / 32];
  for (int lanes = 16; lanes; lanes /= 2) own += __shfl_xor_sync(~0u, own, lanes);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kBlock / 32; ++warp) own += warps[warp];
  __syncthreads();
  return own;
}

template <int kBlock>
INLINE Squares block_sum(Squares own) {
  return {block_sum<kBlock>(own.tiny), block_sum<kBlock>(own.usual), block_sum<kBlock>(own.huge)};
}

template <class T>
struct ThreadSquares {
  Squares sum = {};
  T most = 0;  // the greatest magnitude so far

  template <int N>
  INLINE void add(const T (&x)[N]) {
    for (int i = 0; i < N; ++i) sum.add(x[i]), most = fmax(most, abs(x[i]));
  }

  template <int kBlock>
  INLINE Squares of_block() const { return block_sum<kBlock>(sum); }
};

// A consumer card takes 64 times as long for a float64 operation, so floats are summed in a pair of floats, to about
// 13 digits. They are first scaled by a power of two that follows the greatest of them, so nothing overflows, and only
// what is negligible underflows. Such scaling is exact: the sum does not depend on how many are added at a time.
template <>
struct ThreadSquares<float> {
  float most = 0, unit = 0x1p-126f;
  float high = 0, low = 0;  // the sum is (high + low)·unit²

  template <int N>
  INLINE void add(const float (&x)[N]) {
    for (int i = 0; i < N; ++i) most = fmaxf(most, abs(x[i]));
    // Between 2^-126 and 2^126, so that its reciprocal is a normal number too.
    const int exponent = min(max(__float_as_int(most) & 0x7f800000, 0x00800000), 0x7e800000);
    const float scale = __int_as_float(0x7f000000 - exponent), shrink = unit * scale;
    unit = __int_as_float(exponent);
    high *= shrink * shrink, low *= shrink * shrink;
    for (int i = 0; i < N; ++i) {
      float scaled;  // CuPy compiles with -ftz, under which a product in C++ would lose a subnormal.
      asm("mul.rn.f32 %0, %1, %2;" : "=f"(scaled) : "f"(x[i]), "f"(scale));
      // Knuth's two-sum, with the square inside the fma.
      const float sum = fma(scaled, scaled, high), added = sum - high;
      low += fma(scaled, scaled, -added) + (high - (sum - added));
      high = sum;
    }
  }

  template <int kBlock>
  INLINE Squares of_block() const {
    const double sum = widen(high) + widen(isinf(high) ? 0 : low);
    return {0, block_sum<kBlock>(sum * widen(unit) * widen(unit)), 0};
  }
};

}  // namespace og
