// 16-bit floats that are rounded stochastically.
#pragma once
#include "plain.cuh"

namespace og {

// Rounds up with the probability that leaves no bias. A finite number stays finite.
template <class Narrow>
INLINE Narrow stochastic(float x, unsigned noise) {
  constexpr unsigned kKept = ~0u << Narrow::kLost;
  // Lifted into the lowest binade, float16's subnormals keep their spacing.
  const float lift = Narrow::kLost == Float16::kLost && abs(x) < Float16::kLeastNormal ? Float16::kLeastNormal : 0;
  unsigned size = Narrow::kLost == Float16::kLost ? bits_of(abs(x) + lift) : bits_of(x) & ~kSign;
  size = (size + (noise >> (32 - Narrow::kLost))) & kKept;
  size = size < Narrow::kMost ? size : Narrow::kMost;
  if (Narrow::kLost == Float16::kLost) size = bits_of(float_of(size) - lift);
  return Narrow::exact(is_finite(bits_of(x)) ? float_of((bits_of(x) & kSign) | size) : x);
}

template <class Narrow>
struct Stochastic : Plain<Narrow> {
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    Narrow stored[N];
    for (int i = 0; i < N; ++i) stored[i] = stochastic<Narrow>(values[i], dither[i]);
    Access::write(place.address, stored);
  }
};

}  // namespace og
