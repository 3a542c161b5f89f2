// The arithmetic of int8 codes and their scales. docs/reference.md gives the code and the reasons for it.
//
// A level is the leading bits of a bfloat16, so all levels lie on one grid. A scale picks a window of that grid, as
// fine as the range of its values allows, and a code counts levels from the window's start.
//
// Halves have no comparison, and no shift by a variable, so this is written with minima, maxima and products.
#pragma once
#include "halves.cuh"

namespace og {

// A size is a bfloat16's bits without the sign. Code 0 is zero, the one after `last` is inf, and the next is NaN.
struct Scale {
  static constexpr int kNormal = 0x80, kMost = 0x7f7f;
  int has_sign, coarseness, start;  // `start` is the least size, and a multiple of 8

  // It has no branch, so that a CPU's loop over it vectorises.
  static INLINE Scale choose(int least, int most, int has_sign) {
    // With a sign, the least values are given up for two bits of mantissa. Without, they may be second moments,
    // whose loss would blow up a step, and the coarsest window spans all of float's range.
    const int coarsest = 7 - 2 * has_sign, start = minimum(least, most) & ~7;
    const int lowest = ((most >> coarsest) + 2 - Scale{has_sign}.last()) * (1 << coarsest);
    // At coarseness c, a window holds a range below (last - 3) << c, which leaves codes for rounding at its ends. So c
    // is one more than the exponent of (range + 1/2) / (last - 3). Multiplying by the other kind's `last - 3` gives
    // both kinds one divisor.
    constexpr int kSigned = 0x7d - 3, kUnsigned = 0xfd - 3, kBias = 127;
    const int range = (2 * (most - start) + 1) * (kSigned + (kUnsigned - kSigned) * has_sign);
    const int doublings = (bits_of(range * (0.5f / (kSigned * kUnsigned))) >> 23) - kBias + 1;
    return {has_sign, minimum(maximum(doublings, 0), coarsest), maximum(start, lowest)};
  }

  // 1 bit: whether codes have a sign. 3: the coarseness. 12: the start, over 8.
  static INLINE Scale of(int bits) { return {bits >> 15, bits >> 12 & 7, bits * 8 & 0x7ff8}; }
  INLINE int bits() const { return has_sign * 0x8000 + coarseness * 0x1000 + (start >> 3); }

  INLINE int last() const { return 0xfd - 0x80 * has_sign; }
  INLINE int unit() const { return 0x80 >> (7 - coarseness); }
  INLINE int base() const { return (start & -unit()) - unit(); }  // one level below that of code 1
};

// What decoding needs of each scale. With an array for each term, a CPU works them out side by side.
template <int kScales>
struct Decoder {
  int mask[kScales], minus_last[kScales], unit[kScales], base[kScales];

  INLINE void set(int s, Scale scale) {
    mask[s] = scale.last() + 2, minus_last[s] = 0x10000 - scale.last(), unit[s] = scale.unit(), base[s] = scale.base();
  }

  INLINE Halves decode(int s, Halves code) const {
    const Halves number = code & spread(mask + s), special = from_zero_to(plus(number, spread(minus_last + s)), all(2));
    const Halves finite = number * as_factor(unit + s) + lesser(number, all(1)) * as_factor(base + s);
    const Halves size = lesser(greater(finite, special * Factor(Scale::kMost + 1)), plus(special, all(Scale::kMost)));
    return size + (code - number) * Factor(0x100);
  }
};

template <int kScales>
struct Encoder {
  int top[kScales], gap[kScales];  // the greatest finite level, and how far the last code is above it
  int minus_base[kScales], floor[kScales], stretch[kScales], sign[kScales];

  INLINE void set(int s, Scale scale) {
    const int end = scale.base() + scale.last() * scale.unit();
    top[s] = minimum(end, Scale::kMost + 1 - scale.unit()), gap[s] = end - top[s];
    minus_base[s] = -scale.base() & 0xffff, floor[s] = (1 - scale.has_sign) * scale.unit();
    stretch[s] = 0x100 >> scale.coarseness, sign[s] = scale.has_sign * 0x8000;
  }

  // Each code comes in the upper byte. The lower one is its fraction, to which a byte of noise is added.
  INLINE Halves encode(int s, Halves value, Halves noise) const {
    const Halves size = value & all(0x7fff), special = excess(size, Scale::kMost, 2);
    const Halves capped = lesser(size, spread(top + s));
    const Halves above = greater_signed(plus(capped, spread(minus_base + s)), spread(floor + s));
    const Halves number = (above + lesser(special, all(1)) * as_factor(gap + s)) * as_factor(stretch + s);
    const Halves normal = excess(size, Scale::kNormal - 1, 1) * Factor(0xffff);
    return ((number + (noise & all(0xff)) + special * Factor(0x100)) & normal) | (value & spread(sign + s));
  }
};

// Zero, inf and NaN have codes of their own, and no say in a scale. They wrap around in these differences.
struct Range {
  Halves above_least, below_most, negative;

  static INLINE Range of(Halves value) {
    const Halves size = value & all(0x7fff);
    return {plus(size, all(0x10000 - Scale::kNormal)), plus(~value | all(0x8000), all(Scale::kMost + 1)),
            plus(value, all(0x8000 - Scale::kNormal))};
  }
  INLINE void add(Range other) {
    above_least = lesser(above_least, other.above_least), below_most = lesser(below_most, other.below_most);
    negative = lesser(negative, other.negative);
  }

  // From the least of each.
  static INLINE Scale scale(int above_least, int below_most, int negative) {
    constexpr int kNormals = Scale::kMost + 1 - Scale::kNormal;
    const int has_normal = (below_most - kNormals) >> 31, has_sign = unsigned(negative - kNormals - 1) >> 31;
    return Scale::choose(above_least + Scale::kNormal, (Scale::kMost - below_most) & has_normal, has_sign);
  }
};

}  // namespace og
