// 16-bit weights with a remainder for what rounding lost.
#pragma once
#include "plain.cuh"

namespace og {

// An offset to zero, inf or NaN would mean nothing.
INLINE bool takes_offset(float x) { return abs(x) * 0.5f < abs(x); }

// The remainder offsets the weight's float32 bits by what rounding lost.
template <class Narrow, class Remainder>
struct Compensated {
  // An 8-bit remainder lacks the lowest of those bits, which are rounded stochastically.
  static constexpr int kDropped = sizeof(Remainder) == 1 ? Narrow::kLost - 8 : 0, kHalf = 1 << (Narrow::kLost - 1);

  template <class Access, int N>
  static INLINE void decode(Place place, float (&values)[N]) {
    int remainders[N];
    load<Narrow, Access>(place.address, values), load<Remainder, Access>(place.companion, remainders);
    for (int i = 0; i < N; ++i)
      values[i] = takes_offset(values[i]) ? float_of(bits_of(values[i]) + remainders[i] * (1 << kDropped)) : values[i];
  }

  // Ties go away from zero, which makes the remainder fit.
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    unsigned full[N];
    for (int i = 0; i < N; ++i) {
      full[i] = bits_of(values[i]);
      if constexpr (kDropped > 0) full[i] += dither[i] >> (32 - kDropped);
      full[i] = values[i] == values[i] ? full[i] : kInfinity | kQuiet;
    }
    if constexpr (kIs<Narrow, BFloat16>) {  // Its remainder is the lower bits as they are.
      store_rounded<Narrow, Access, N>(place.address, [&](int i) OG_INLINED { return full[i] + kHalf; });
      store_bits<Remainder, kDropped, Access, N>(place.companion, [&](int i) OG_INLINED { return full[i]; });
    } else {  // A float16 may lose more, at the ends of its range.
      char weights[2 * N];
      float stored[N];
      store_rounded<Narrow, Unaligned, N>(weights, [&](int i) OG_INLINED { return (full[i] + kHalf) & -2 * kHalf; });
      load<Narrow, Unaligned>(weights, stored), store<Narrow, Access>(place.address, stored);
      store_bits<Remainder, kDropped, Access, N>(place.companion, [&](int i) OG_INLINED {
        return takes_offset(stored[i]) ? clamp(int(full[i] - bits_of(stored[i])), -kHalf, kHalf - 1) : 0;
      });
    }
  }
};

}  // namespace og
