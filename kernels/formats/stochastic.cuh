// 16-bit floats that are rounded stochastically.
#pragma once
#include "plain.cuh"

namespace og {

// A float's bits for store_rounded(), which are rounded up with the probability that leaves no bias. A finite number
// stays finite.
template <class Narrow>
INLINE unsigned stochastic(float x, unsigned noise) {
  unsigned bits = bits_of(x);
  if constexpr (kIs<Narrow, BFloat16>) {
#if __CUDA_ARCH__ >= 610  // A dot product picks the noise's upper half and adds it, in one instruction for three.
    asm("{ .reg .pred p; setp.lt.ftz.f32 p, %1, %2; @p dp2a.lo.u32.u32 %0, %3, 0x100, %0; }"
        : "+r"(bits) : "f"(abs(x)), "f"(float_of(Narrow::kMost)), "r"(noise));
    return bits;
#else
    return bits + (noise >> 16 & -unsigned(abs(x) < float_of(Narrow::kMost)));
#endif
  } else {
    // Lifted into the lowest binade, float16's subnormals keep their spacing.
    const float lift = abs(x) < Narrow::kLeastNormal ? Narrow::kLeastNormal : 0;
    const unsigned size = (bits_of(abs(x) + lift) + (noise >> (32 - Narrow::kLost))) & ~0u << Narrow::kLost;
    const float lowered = float_of(size < Narrow::kMost ? size : Narrow::kMost) - lift;
    return is_finite(bits) ? (bits & kSign) | bits_of(lowered) : bits;
  }
}

template <class Narrow>
struct Stochastic : Plain<Narrow> {
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    const auto rounded = [&](int i) OG_INLINED { return stochastic<Narrow>(values[i], dither[i]); };
    store_rounded<Narrow, Access, N>(place.address, rounded);
  }
};

}  // namespace og
