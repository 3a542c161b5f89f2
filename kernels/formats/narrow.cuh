// The two 16-bit floats, and the three ways to round to them. optim_gpu/formats/arithmetic.py is the twin.
//
// On a CPU all of it is integer work and selects, which vectorise.
#pragma once
#include "../arithmetic.cuh"

namespace og {

constexpr unsigned kSign = 0x80000000, kInfinity = 0x7f800000, kQuiet = 0x400000;

INLINE unsigned bits_of(float x) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  return bits;
}

INLINE float float_of(unsigned bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

INLINE bool is_finite(unsigned bits) { return int(bits & ~kSign) < int(kInfinity); }

// A constructor rounds to nearest, with ties to even. exact() is for a value that needs no rounding.
struct BFloat16 {
  static constexpr int kLost = 16;               // of a float's bits
  static constexpr unsigned kMost = 0x7f7f0000;  // the greatest finite one, as a float
  unsigned short bits;

  BFloat16() = default;
  INLINE explicit BFloat16(float x) {
    const unsigned wide = bits_of(x);
    bits = (x != x ? wide | kQuiet : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  static INLINE BFloat16 exact(float x) {
    BFloat16 narrow;
    narrow.bits = bits_of(x) >> 16;
    return narrow;
  }
  INLINE operator float() const { return float_of(unsigned(bits) << 16); }
};

struct Float16 {
  static constexpr int kLost = 13;
  static constexpr unsigned kMost = 0x477fe000, kRebias = 112 << 23;
  static constexpr float kLeastNormal = 0x1p-14f;
  unsigned short bits;

  Float16() = default;
  INLINE explicit Float16(float x) {
#ifdef __CUDACC__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const int size = bits_of(x) & ~kSign;
    const int normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const int subnormal = bits_of(abs(x) + 0.5f) - bits_of(0.5f);  // The sum has float16's least unit.
    const int finite = abs(x) < kLeastNormal ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    bits = (bits_of(x) & kSign) >> 16 | (x != x ? 0x7e00 : finite);
#endif
  }
  static INLINE Float16 exact(float x) { return Float16(x); }
  INLINE operator float() const {
#ifdef __CUDACC__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    const int size = bits & 0x7fff;
    const unsigned normal = (size << 13) + (size < 0x7c00 ? kRebias : 2 * kRebias);
    return float_of(unsigned(bits & 0x8000) << 16 | (size < 0x400 ? bits_of(size * 0x1p-24f) : normal));
#endif
  }
};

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

}  // namespace og
