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
    const float inverse = has_sign ? 1.f / 122 : 1.f / 250, ratio = fma(float(most - start), inverse, 1.f / 1024);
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

  INLINE Halves decode(Halves code) const {
    const Halves number = code & all(last() + 2), special = excess(number, last(), 2);
    const Halves finite = number * Factor(unit()) + lesser(number, all(1)) * Factor(base());
    const Halves size = lesser(greater(finite, special * Factor(kMost + 1)), plus(special, all(kMost)));
    return size + (code - number) * Factor(0x100);
  }

  // Each code comes in the upper byte. The lower one is its fraction, to which a byte of noise is added.
  INLINE Halves encode(Halves value, Halves noise) const {
    const int end = base() + last() * unit(), top = lesser_int(end, kMost + 1 - unit()), stretch = 0x100 >> coarseness;
    const Halves size = value & all(0x7fff), capped = lesser(size, all(top));
    const Halves above = greater_signed(plus(capped, all(-base() & 0xffff)), all((1 - has_sign) * unit()));
    const Halves special = excess(size, kMost, 2), normal = excess(size, kNormal - 1, 1);
    const Halves number = (above + lesser(special, all(1)) * Factor(end - top)) * Factor(stretch) +
                          (noise & all(0xff)) + special * Factor(0x100);
    return (number & normal * Factor(0xffff)) | (value & all(has_sign * 0x8000));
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
template <class, class Word>
struct Coded {
  static INLINE Word* scales_at(Place place) { return reinterpret_cast<Word*>(place.companion) + place.index / kPerScale; }

  template <class Access, int N>
  static INLINE void decode(Place place, float (&values)[N]) {
    constexpr int kPacks = (N + kHalves - 1) / kHalves, kScales = (N + kPerScale - 1) / kPerScale;
    unsigned char codes[N];
    Halves packs[kPacks];
    Access::read(place.address, codes);
    from_bytes(codes, packs);
    for (int s = 0; s < kScales; ++s) {
      const Scale scale = Scale::of(s * kPerScale < place.count ? scales_at(place)[s] : 0);
      for (int i = s * kPacks / kScales; i < (s + 1) * kPacks / kScales; ++i) packs[i] = scale.decode(packs[i]);
    }
    load<BFloat16, Unaligned>(reinterpret_cast<char*>(packs), values);
  }

  // The noise's upper half rounds a value to bfloat16, and its next byte from there to a level.
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    constexpr int kPacks = N / kHalves, kScales = (N + kPerScale - 1) / kPerScale, kThreads = kScales * kPerScale / N;
    unsigned rounded[N], noise[N];
    for (int i = 0; i < N; ++i) noise[i] = dither[i], rounded[i] = stochastic<BFloat16>(values[i], noise[i]);
    if (place.count < N)
      for (int i = 0; i < N; ++i) rounded[i] = i < place.count ? rounded[i] : 0;
    Halves packs[kPacks], fractions[kPacks];
    store_bits<short, 16, Unaligned>(reinterpret_cast<char*>(packs), rounded);
    store_bits<short, 8, Unaligned>(reinterpret_cast<char*>(fractions), noise);

    int least[kScales], most[kScales], negative[kScales];
    Scale chosen[kScales];
    for (int s = 0; s < kScales; ++s) {
      Range range = Range::of(packs[s]);
      for (int i = 1; i < kPacks / kScales; ++i) range.add(Range::of(packs[i]));
      least[s] = least_of<kThreads>(range.above_least), most[s] = least_of<kThreads>(range.below_most);
      negative[s] = least_of<kThreads>(range.negative);
    }
    constexpr int kNormals = Scale::kMost + 1 - Scale::kNormal;
    ROLLED for (int s = 0; s < kScales; ++s)
      chosen[s] = Scale::choose(least[s] + Scale::kNormal, most[s] < kNormals ? Scale::kMost - most[s] : 0,
                                negative[s] <= kNormals);
    for (int s = 0; s < kScales; ++s)
      if (s * kPerScale < place.count && place.index % kPerScale == 0) scales_at(place)[s] = chosen[s].bits();
    for (int i = 0; i < kPacks; ++i) packs[i] = chosen[i * kScales / kPacks].encode(packs[i], fractions[i]);
    unsigned char codes[N];
    upper_bytes(packs, codes);
    Access::write(place.address, codes);
  }
};

}  // namespace og
