// 16-bit weights with a remainder for what rounding lost.
#pragma once
#include "plain.cuh"

namespace og {

// A compensated weight has a remainder, which offsets its float32 bits by what rounding lost. An 8-bit one lacks the
// lowest of those bits. An offset to zero, inf or NaN would mean nothing.
template <class Narrow, class Remainder>
constexpr int kDropped = sizeof(Remainder) == 1 ? Narrow::kLost - 8 : 0;

INLINE bool takes_offset(unsigned bits) { return (bits & ~kSign) - 1 < kInfinity - 1; }

// Ties go away from zero, which makes the remainder fit. The dropped bits are rounded stochastically.
template <class Narrow, class Remainder>
INLINE void split(float x, unsigned noise, Narrow& weight, Remainder& remainder) {
  constexpr int kLow = kDropped<Narrow, Remainder>, kHalf = 1 << (Narrow::kLost - 1);
  unsigned full = bits_of(x);
  if constexpr (kLow > 0) full = (full + (noise >> (32 - kLow))) & ~0u << kLow;
  const float rounded = is_finite(bits_of(x)) ? float_of((full + kHalf) & ~0u << Narrow::kLost) : x;
  weight.bits = Narrow::exact(rounded).bits;
  const unsigned stored = bits_of(Narrow::kLost == Float16::kLost ? float(weight) : rounded);
  int lost = full - stored;
  if (Narrow::kLost == Float16::kLost) lost = clamp(lost, -kHalf, kHalf - 1);  // for its subnormals
  remainder = takes_offset(stored) ? lost >> kLow : 0;
}

template <class Narrow, class Remainder>
INLINE float join(const Narrow& weight, Remainder remainder) {
  const unsigned bits = bits_of(weight);
  return float_of(takes_offset(bits) ? bits + remainder * (1 << kDropped<Narrow, Remainder>) : bits);
}

template <class Narrow, class Remainder>
struct Compensated {
  template <class Access, int N>
  static INLINE void decode(Place place, float (&values)[N]) {
    Narrow weights[N];
    Remainder remainders[N];
    Access::read(place.address, weights), Access::read(place.companion, remainders);
    for (int i = 0; i < N; ++i) values[i] = join(weights[i], remainders[i]);
  }

  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    Narrow weights[N];
    Remainder remainders[N];
    for (int i = 0; i < N; ++i) split(values[i], dither[i], weights[i], remainders[i]);
    Access::write(place.address, weights), Access::write(place.companion, remainders);
  }
};

}  // namespace og
