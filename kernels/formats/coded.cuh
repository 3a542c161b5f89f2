// int8 state. docs/precision.md gives the code and the reasons for it.
//
// A level is the leading bits of a bfloat16, so every block's levels lie on one grid. A block's scale picks a
// window of that grid, as fine as the block's range allows, and a code counts levels from the window's start.
//
// The arithmetic stays within 16 bits, and multiplies where it would shift. A CPU's vectors then hold twice as many.
#pragma once
#include "stochastic.cuh"

namespace og {

#ifdef __CUDACC__  // A GPU's registers have 32 bits, and it would only convert back and forth.
using Bits = unsigned;
using Size = int;
#else
using Bits = unsigned short;
using Size = short;
#endif

struct Code {
  unsigned char bits;
};

template <class X>
INLINE X least_of(X a, X b) { return a < b ? a : b; }
template <class X>
INLINE X most_of(X a, X b) { return a > b ? a : b; }
INLINE Bits high_product(Bits a, Bits b) { return unsigned(a) * b >> 16; }

// A size is a bfloat16's bits without the sign. The code all_ones is NaN, and the one before it inf.
struct Scale {
  static constexpr Size kNormal = 0x80, kInfinite = 0x7f80, kNaN = 0x7fc0;
  Size all_ones, offset, lowest, highest;
  Bits unit, reciprocal;

  // 1 bit: whether codes have a sign. 3: the coarseness. 12: the least size, over 8.
  static INLINE Bits choose(int least, int most, int has_sign) {
    // With a sign, the least values are given up for two bits of mantissa. Without, they may be second moments,
    // whose loss would blow up a step, and the coarsest window spans all of float's range.
    const int coarsest = has_sign ? 5 : 7, steps = (has_sign ? 0x7f : 0xff) - 3;
    const int top = most + 1, start = least_of(least, most) & ~7;
    int coarseness = 0;
    for (int finer = 0; finer < 7; ++finer) coarseness += top - start > (steps - 2) << finer;
    const int lowest = ((most >> coarsest) + 1 - steps) * (1 << coarsest);
    return has_sign << 15 | least_of(coarseness, coarsest) << 12 | most_of(start, lowest) >> 3;
  }

  INLINE explicit Scale(unsigned bits) {
    const int has_sign = bits >> 15, coarseness = bits >> 12 & 7;
    all_ones = 0xff >> has_sign, offset = ((bits & 0xfff) << 3 >> coarseness) - 1;
    lowest = 1 - has_sign, highest = (kInfinite - 1) >> coarseness;
    unit = 1 << coarseness, reciprocal = 0x8000 >> coarseness;
  }

  INLINE Bits decode(Bits code) const {
    const Size number = code & all_ones, finite = number ? Size((number + offset) * unit) : Size(0);
    const Size special = number < all_ones ? kInfinite : kNaN;
    return (code ^ number) << 8 | (number < Size(all_ones - 1) ? finite : special);
  }

  INLINE Bits encode(Bits value, Bits noise) const {
    const Size size = value & 0x7fff, level = high_product((size + high_product(noise, unit)) * 2, reciprocal);
    const Size number = most_of(Size(least_of(level, highest) - offset), lowest);
    const Size finite = size < kNormal ? Size(0) : number, special = size == kInfinite ? Size(all_ones - 1) : all_ones;
    return (size < kInfinite ? finite : special) | (value >> 8 & Bits(all_ones ^ 0xff));
  }
};

// Halves the arrays until each block has one entry. Unlike a loop over each block, that vectorises well.
template <int kScales, int N>
INLINE void fold(const Size (&least)[N], const Size (&most)[N], const Size (&negative)[N], Bits (&scales)[kScales]) {
  if constexpr (N == kScales) {
    ROLLED for (int i = 0; i < N; ++i) scales[i] = Scale::choose(least[i], most[i], negative[i]);
  } else {
    Size low[N / 2], high[N / 2], any[N / 2];
    ROLLED for (int i = 0; i < N / 2; ++i) {
      low[i] = least_of(least[2 * i], least[2 * i + 1]);
      high[i] = most_of(most[2 * i], most[2 * i + 1]);
      any[i] = negative[2 * i] | negative[2 * i + 1];
    }
    fold(low, high, any, scales);
  }
}

// Only the first `count` values exist. Zero, inf and NaN have codes of their own, and no say in a scale.
template <int N>
INLINE void choose_scales(const Bits (&values)[N], Size count, Bits (&scales)[N / kPerScale]) {
  Size least[N], most[N], negative[N];
  for (Size i = 0; i < N; ++i) {
    const Bits value = i < count ? values[i] : 0;
    const Size size = value & 0x7fff;
    const bool normal = Bits(size - Scale::kNormal) < Scale::kInfinite - Scale::kNormal;
    least[i] = normal ? size : 0x7fff, most[i] = normal ? size : 0;
    negative[i] = Bits(value - 0x8000 - Scale::kNormal) <= Scale::kInfinite - Scale::kNormal;
  }
  fold(least, most, negative, scales);
}

template <class, class Word>
struct Coded {
  static INLINE Word* scales_at(Place place) { return reinterpret_cast<Word*>(place.companion) + place.index / kPerScale; }

  template <class Access, int N>
  static INLINE void decode(Place place, float (&values)[N]) {
    constexpr int kEach = N < kPerScale ? N : kPerScale;
    const Word* scales = scales_at(place);
    Code codes[N];
    Access::read(place.address, codes);
    Bits bits[N];
    for (int i = 0; i < N; ++i) bits[i] = codes[i].bits;
    for (int first = 0; first < N; first += kEach) {
      const Scale scale(first < place.count ? scales[first / kEach] : 0);
      ROLLED for (int i = 0; i < kEach; ++i) bits[first + i] = scale.decode(bits[first + i]);
    }
    for (int i = 0; i < N; ++i) values[i] = float_of(unsigned(bits[i]) << 16);
  }

  // The noise's upper half rounds a value to bfloat16, and its lower half from there to a level.
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    Word* scales = scales_at(place);
    Bits bits[N], noise[N], chosen[N / kPerScale];
    for (int i = 0; i < N; ++i) bits[i] = stochastic<BFloat16>(values[i], dither[i]).bits, noise[i] = dither[i] & 0xffff;
    choose_scales(bits, place.count, chosen);
    for (int first = 0; first < N; first += kPerScale) {
      const Scale scale(chosen[first / kPerScale]);
      if (first < place.count) scales[first / kPerScale] = chosen[first / kPerScale];
      ROLLED for (int i = 0; i < kPerScale; ++i) bits[first + i] = scale.encode(bits[first + i], noise[first + i]);
    }
    Code codes[N];
    for (int i = 0; i < N; ++i) codes[i].bits = bits[i];
    Access::write(place.address, codes);
  }
};

}  // namespace og
