// int8 state. docs/precision.md gives the code and the reasons for it.
//
// A level is the leading bits of a bfloat16, so all levels lie on one grid. A scale picks a window of that grid, as
// fine as the range of its values allows, and a code counts levels from the window's start.
//
// Halves have no comparison, and no shift by a variable, so this is written with minima, maxima and products.
#pragma once
#include "halves.cuh"
#include "stochastic.cuh"

namespace og {

INLINE int lesser_int(int a, int b) { return a < b ? a : b; }
INLINE int greater_int(int a, int b) { return a > b ? a : b; }

// A size is a bfloat16's bits without the sign. Code 0 is zero, the one after `last` is inf, and the next is NaN.
struct Scale {
  static constexpr int kNormal = 0x80, kMost = 0x7f7f;
  int has_sign, coarseness, start;  // `start` is the least size, and a multiple of 8

  static INLINE Scale choose(int least, int most, int has_sign) {
    // With a sign, the least values are given up for two bits of mantissa. Without, they may be second moments,
    // whose loss would blow up a step, and the coarsest window spans all of float's range.
    const int coarsest = 7 - 2 * has_sign, start = lesser_int(least, most) & ~7;
    // The exponent of this ratio counts the doublings until the range fits, with three codes to spare.
    const float ratio = float((2 * (most - start) + 1) * (61 + 64 * has_sign)) * (1.f / (4 * 61 * 125));
    const int coarseness = lesser_int(greater_int(int(bits_of(ratio) >> 23) - 126, 0), coarsest);
    const int lowest = (most & (-128 + 96 * has_sign)) - (251 * 128 - (251 * 128 - 123 * 32) * has_sign);
    return {has_sign, coarseness, greater_int(start, lowest)};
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
    const Halves number = code & all(mask[s]), special = from_zero_to(plus(number, all(minus_last[s])), all(2));
    const Halves finite = number * Factor(unit[s]) + lesser(number, all(1)) * Factor(base[s]);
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
    top[s] = lesser_int(end, Scale::kMost + 1 - scale.unit()), gap[s] = end - top[s];
    minus_base[s] = -scale.base() & 0xffff, floor[s] = (1 - scale.has_sign) * scale.unit();
    stretch[s] = 0x100 >> scale.coarseness, sign[s] = scale.has_sign * 0x8000;
  }

  // Each code comes in the upper byte. The lower one is its fraction, to which a byte of noise is added.
  INLINE Halves encode(int s, Halves value, Halves noise) const {
    const Halves size = value & all(0x7fff), special = excess(size, Scale::kMost, 2);
    const Halves above = greater_signed(plus(lesser(size, all(top[s])), all(minus_base[s])), all(floor[s]));
    const Halves number = (above + lesser(special, all(1)) * Factor(gap[s])) * Factor(stretch[s]) + (noise & all(0xff));
    const Halves normal = excess(size, Scale::kNormal - 1, 1) * Factor(0xffff);
    return ((number + special * Factor(0x100)) & normal) | (value & all(sign[s]));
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
};

// On a GPU, N is less than kPerScale, and adjacent threads share a scale.
template <class, class Bits>
struct Coded {
  template <int N>
  static constexpr int kScales = (N + kPerScale - 1) / kPerScale;
  template <int N>
  static constexpr int kPacks = (N + kHalves - 1) / kHalves;

  static INLINE Bits* scales_at(Place place) { return reinterpret_cast<Bits*>(place.companion) + place.index / kPerScale; }

  template <int N>
  static INLINE int existing(Place place) { return N > kPerScale ? (place.count + kPerScale - 1) / kPerScale : place.count > 0; }

  template <class Access, int N>
  static INLINE void decode(Place place, float (&values)[N]) {
    int scales[kScales<N>] = {};
    for (int s = 0; s < existing<N>(place); ++s) scales[s] = scales_at(place)[s];
    Decoder<kScales<N>> decoder;
    ROLLED for (int s = 0; s < kScales<N>; ++s) decoder.set(s, Scale::of(scales[s]));
    Halves packs[kPacks<N>];
    load_bytes<Access, N>(place.address, packs);
    for (int i = 0; i < kPacks<N>; ++i) packs[i] = decoder.decode(i * kHalves / kPerScale, packs[i]);
    load<BFloat16, Unaligned>(bytes_of(packs), values);
  }

  // The noise's upper half rounds a value to bfloat16, and its next byte from there to a level.
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    Halves packs[kPacks<N>], noise[kPacks<N>];
    store_rounded<BFloat16, Unaligned, N>(bytes_of(packs), [&](int i) LAMBDA { return stochastic<BFloat16>(values[i], dither[i]); });
    store_bits<short, 8, Unaligned, N>(bytes_of(noise), [&](int i) LAMBDA { return dither[i]; });
    if (place.count < N)
      for (int i = 0; i < kPacks<N>; ++i) packs[i] = only_first(place.count - i * kHalves, packs[i]);

    constexpr int kEach = kPacks<N> / kScales<N>, kThreads = kScales<N> * kPerScale / N;
    int least[kScales<N>], most[kScales<N>], negative[kScales<N>];
    for (int s = 0; s < kScales<N>; ++s) {
      Range range = Range::of(packs[s * kEach]);
      for (int i = 1; i < kEach; ++i) range.add(Range::of(packs[s * kEach + i]));
      least[s] = least_of<kThreads>(range.above_least), most[s] = least_of<kThreads>(range.below_most);
      negative[s] = least_of<kThreads>(range.negative);
    }
    int scales[kScales<N>];
    Encoder<kScales<N>> encoder;
    ROLLED for (int s = 0; s < kScales<N>; ++s) {
      constexpr int kNormals = Scale::kMost + 1 - Scale::kNormal;
      const int greatest = (Scale::kMost - most[s]) & (most[s] - kNormals) >> 31;
      const Scale scale = Scale::choose(least[s] + Scale::kNormal, greatest, unsigned(negative[s] - kNormals - 1) >> 31);
      scales[s] = scale.bits(), encoder.set(s, scale);
    }
    for (int s = 0; s < existing<N>(place) && place.index % kPerScale == 0; ++s) scales_at(place)[s] = scales[s];
    for (int i = 0; i < kPacks<N>; ++i) packs[i] = encoder.encode(i / kEach, packs[i], noise[i]);
    store_upper_bytes<Access>(place.address, packs);
  }
};

}  // namespace og
