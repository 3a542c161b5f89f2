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
    Remainder remainders[N];
    load<Narrow, Access>(place.address, values), Access::read(place.companion, remainders);
    for (int i = 0; i < N; ++i)
      values[i] = takes_offset(values[i]) ? float_of(bits_of(values[i]) + remainders[i] * (1 << kDropped)) : values[i];
  }

  // Ties go away from zero, which makes the remainder fit.
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    unsigned full[N], rounded[N];
    for (int i = 0; i < N; ++i) {
      full[i] = bits_of(values[i]);
      if constexpr (kDropped > 0) full[i] += dither[i] >> (32 - kDropped);
      full[i] = values[i] == values[i] ? full[i] : kInfinity | kQuiet;
      rounded[i] = (full[i] + kHalf) & ~0u << (kIsBFloat16<Narrow> ? 0 : Narrow::kLost);
    }
    Narrow weights[N];
    store_rounded<Narrow, Unaligned>(reinterpret_cast<char*>(weights), rounded);
    // A bfloat16's remainder is the lower bits as they are. A float16 may have lost more, to its range.
    if constexpr (!kIsBFloat16<Narrow>) {
      float stored[N];
      load<Narrow, Unaligned>(reinterpret_cast<char*>(weights), stored);
      for (int i = 0; i < N; ++i)
        full[i] = takes_offset(stored[i]) ? clamp(int(full[i] - bits_of(stored[i])), -kHalf, kHalf - 1) : 0;
    }
    Access::write(place.address, weights), store_bits<Remainder, kDropped, Access>(place.companion, full);
  }
};

}  // namespace og
