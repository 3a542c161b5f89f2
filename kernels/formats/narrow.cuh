// The two 16-bit floats.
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

// A constructor rounds to nearest, with ties to even.
struct BFloat16 {
  static constexpr int kLost = 16;               // of a float's bits
  static constexpr unsigned kMost = 0x7f7f0000;  // the greatest finite one, as a float
  unsigned short bits;

  BFloat16() = default;
  INLINE explicit BFloat16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const unsigned wide = bits_of(x);
    bits = (x != x ? wide | kQuiet : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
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
    bits = (bits_of(x) & kSign) >> 16 | (x != x ? 0x7e00 | (size >> 13 & 0x3ff) : finite);
#endif
  }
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

}  // namespace og
