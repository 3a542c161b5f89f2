// int8 state. docs/precision.md gives the code and the reasons for it.
//
// A level is the leading bits of a float, so every block's levels lie on one grid. A block's scale picks a
// window of that grid, as fine as the block's range allows, and a code counts levels from the window's start.
#pragma once
#include "narrow.cuh"

namespace og {

struct Code {
  static constexpr int kBlock = 16;
  unsigned char bits;
};

// Sizes here are a float's upper 16 bits, without the sign.
struct Scale {
  unsigned bits;  // 1: whether codes have a sign; 3: coarseness; 12: the least size, over 8

  INLINE int all_ones() const { return 0xff >> (bits >> 15); }  // That code is NaN, and the one before it inf.
  INLINE int coarseness() const { return bits >> 12 & 7; }
  INLINE int offset() const { return int((bits & 0xfff) << 3 >> coarseness()) - 1; }

  static INLINE Scale of(int least, int most, int has_sign) {
    constexpr int kCoarsest = 5;  // which keeps two bits of the mantissa
    const int steps = (0xff >> has_sign) - 3, top = most + 1;
    int start = (least < most ? least : most) & ~7, coarseness = 0;
    for (int finer = 0; finer < kCoarsest; ++finer) coarseness += top - start > (steps - 2) << finer;
    const int lowest = (((top + 31) >> kCoarsest) - steps) * 32;
    if (start < lowest) start = lowest;
    return {unsigned(has_sign << 15 | coarseness << 12 | start >> 3)};
  }

  INLINE float decode(Code code) const {
    const int number = code.bits & all_ones();
    const unsigned finite = number ? unsigned(number + offset()) << (16 + coarseness()) : 0;
    const unsigned size = number < all_ones() - 1 ? finite : number < all_ones() ? kInfinity : kInfinity | kQuiet;
    return float_of(unsigned(code.bits ^ number) << 24 | size);
  }

  // Below the window a step must not grow: so a signed value becomes 0, and a second moment the least level.
  INLINE Code encode(float x, unsigned noise) const {
    const int size = bits_of(x) & ~kSign, has_sign = bits >> 15, most = 0x7f7f >> coarseness();
    const int level = (size + (noise >> (16 - coarseness()))) >> (16 + coarseness());
    const int number = (level < most ? level : most) - offset(), least = 1 - has_sign;
    const int finite = size < 0x800000 ? 0 : number < least ? least : number;
    const int code = size < int(kInfinity) ? finite : all_ones() - (size == kInfinity);
    return {static_cast<unsigned char>(code | (bits_of(x) >> 31 & has_sign) << 7)};
  }
};

// Halves the arrays until each block has one entry. Unlike a loop over each block, that vectorises well.
template <int kBlocks, int N>
INLINE void fold(const int (&least)[N], const int (&most)[N], const int (&negative)[N], Scale (&scales)[kBlocks]) {
  if constexpr (N == kBlocks) {
    for (int i = 0; i < N; ++i) scales[i] = Scale::of(least[i], most[i], negative[i]);
  } else {
    int low[N / 2], high[N / 2], any[N / 2];
    for (int i = 0; i < N / 2; ++i) {
      low[i] = least[2 * i] < least[2 * i + 1] ? least[2 * i] : least[2 * i + 1];
      high[i] = most[2 * i] > most[2 * i + 1] ? most[2 * i] : most[2 * i + 1];
      any[i] = negative[2 * i] | negative[2 * i + 1];
    }
    fold(low, high, any, scales);
  }
}

// Only the first `count` values exist. Zero, inf and NaN have codes of their own, and no say in a scale.
template <int N>
INLINE void choose_scales(const float (&values)[N], int count, Scale (&scales)[N / Code::kBlock]) {
  int least[N], most[N], negative[N];
  for (int i = 0; i < N; ++i) {
    const int upper = i < count ? bits_of(values[i]) >> 16 : 0, size = upper & 0x7fff;
    const bool normal = unsigned(size - 0x80) < 0x7f00;
    least[i] = normal ? size : 0x7fff, most[i] = normal ? size : 0, negative[i] = upper >= 0x8080;
  }
  fold(least, most, negative, scales);
}

}  // namespace og
