// The noise of stochastic rounding: a function of the seed, the parameter, the step, the operand and the element.
#pragma once
#include "../arithmetic.cuh"

namespace og {

using uint64 = unsigned long long;

// One step of SplitMix64 (Steele et al., 2014).
INLINE constexpr uint64 mix(uint64 x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The key makes an element's noise uniform and new at every step, so a cheap hash suffices to part the elements.
struct Noise {
  static constexpr unsigned kStride = 0x9e3779b1;
  uint64 key;

  static INLINE Noise of(uint64 seed, uint64 parameter, uint64 step) {
    return {mix(mix(mix(seed) ^ parameter) ^ step)};
  }

  // The same noise, for indices that are counted from element `first`.
  INLINE Noise from(unsigned first) const { return {key >> 32 << 32 | unsigned(key + first * kStride)}; }

  // `index` is the element's in C order, modulo 2^32. All operands share the hash.
  INLINE unsigned hash(unsigned index) const {
    unsigned x = index * kStride + unsigned(key);
    x = (x ^ x >> 16) * 0x85ebca6b + unsigned(key >> 32);
    return x ^ x >> 15;
  }
};

// The noise of one operand's adjacent elements.
struct Dither {
  const unsigned* hashes;
  int operand;

  INLINE unsigned operator[](int i) const { return hashes[i] * (unsigned(mix(operand)) | 1); }
};

}  // namespace og
