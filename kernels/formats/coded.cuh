// int8 state: a code for each element, and a scale for every kPerScale of them.
#pragma once
#include "scale.cuh"
#include "stochastic.cuh"

namespace og {

// On a GPU, N is less than kPerScale, and adjacent threads share a scale.
template <class, class Bits>
struct Coded {
  static INLINE Bits* scales_at(Place place) {
    return reinterpret_cast<Bits*>(place.companion) + place.index / kPerScale;
  }

  template <int kScales>
  static INLINE int existing(Place place) {
    return kScales > 1 ? (place.count + kPerScale - 1) / kPerScale : place.count > 0;
  }

  template <class Access, int N>
  static INLINE void decode(Place place, float (&values)[N]) {
    constexpr int kPacks = (N + kHalves - 1) / kHalves, kScales = (N + kPerScale - 1) / kPerScale;
    int scales[kScales] = {};
    for (int s = 0; s < existing<kScales>(place); ++s) scales[s] = scales_at(place)[s];
    Decoder<kScales> decoder;
    ROLLED for (int s = 0; s < kScales; ++s) decoder.set(s, Scale::of(scales[s]));
    Halves packs[kPacks];
    load_bytes<Access, N>(place.address, packs);
    ROLLED for (int i = 0; i < kPacks; ++i) packs[i] = decoder.decode(i * kHalves / kPerScale, packs[i]);
    load<BFloat16, Unaligned>(bytes_of(packs), values);
  }

  // The noise's upper half rounds a value to bfloat16, and its next byte from there to a level.
  template <class Access, int N>
  static INLINE void encode(Place place, const float (&values)[N], Dither dither) {
    constexpr int kPacks = N / kHalves, kScales = (N + kPerScale - 1) / kPerScale;
    constexpr int kEach = kScales == 1 ? kPacks : 1, kThreads = kScales * kPerScale / N;
    Halves packs[kPacks], noise[kPacks];
    Stochastic<BFloat16>::encode<Unaligned>({bytes_of(packs)}, values, dither);
    store_bits<short, 8, Unaligned, N>(bytes_of(noise), [&](int i) OG_INLINED { return dither[i]; });
    if (place.count < N)
      for (int i = 0; i < kPacks; ++i) packs[i] = only_first(place.count - i * kHalves, packs[i]);

    int above_least[kScales], below_most[kScales], negative[kScales], scales[kScales];
    ROLLED for (int i = 0; i < kPacks; i += kEach) {
      Range range = Range::of(packs[i]);
      for (int j = 1; j < kEach; ++j) range.add(Range::of(packs[i + j]));
      const int s = i * kHalves / kPerScale;
      find_least<kThreads>(range.above_least, above_least + s), find_least<kThreads>(range.below_most, below_most + s);
      find_least<kThreads>(range.negative, negative + s);
    }
    Encoder<kScales> encoder;
    ROLLED for (int s = 0; s < kScales; ++s) {
      const Scale scale = Range::scale(above_least[s], below_most[s], negative[s]);
      scales[s] = scale.bits(), encoder.set(s, scale);
    }
    if (place.index % kPerScale == 0)
      for (int s = 0; s < existing<kScales>(place); ++s) scales_at(place)[s] = scales[s];
    ROLLED for (int i = 0; i < kPacks; ++i) packs[i] = encoder.encode(i * kHalves / kPerScale, packs[i], noise[i]);
    store_upper_bytes<Access>(place.address, packs);
  }
};

}  // namespace og
