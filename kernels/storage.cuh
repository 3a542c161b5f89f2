// How the values in memory become the type T that a rule computes in, and back. formats/ has the arithmetic.
// `Access` is the driver's way to move bytes, which depends on what it knows of their alignment.
#pragma once
#include "formats/coded.cuh"
#include "formats/noise.cuh"

namespace og {

// For a CPU, and for a GPU thread's own buffers.
struct Unaligned {
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) { memcpy(values, address, sizeof values); }
  template <class S, int N>
  static INLINE void write(char* address, const S (&values)[N]) { memcpy(address, values, sizeof values); }
};

// The noise of one operand's adjacent elements.
struct Dither {
  Noise noise;
  unsigned index;
  int operand;

  INLINE unsigned operator[](int i) const { return noise.at(index + i, operand); }
};

template <class Stored, class Access, class T, int N>
INLINE void load(const char* address, T (&values)[N]) {
  Stored stored[N];
  Access::read(address, stored);
  for (int i = 0; i < N; ++i) values[i] = T(stored[i]);
}

template <class Stored, class Access, class T, int N>
INLINE void store(char* address, const T (&values)[N]) {
  Stored stored[N];
  for (int i = 0; i < N; ++i) stored[i] = Stored(values[i]);
  Access::write(address, stored);
}

template <class Narrow, class Access, int N>
INLINE void store_stochastic(char* address, const float (&values)[N], Dither dither) {
  Narrow stored[N];
  for (int i = 0; i < N; ++i) stored[i] = stochastic<Narrow>(values[i], dither[i]);
  Access::write(address, stored);
}

template <class Narrow, class Remainder, class Access, int N>
INLINE void load_compensated(const char* address, const char* beside, float (&values)[N]) {
  Narrow weights[N];
  Remainder remainders[N];
  Access::read(address, weights), Access::read(beside, remainders);
  for (int i = 0; i < N; ++i) values[i] = join(weights[i], remainders[i]);
}

template <class Narrow, class Remainder, class Access, int N>
INLINE void store_compensated(char* address, char* beside, const float (&values)[N], Dither dither) {
  Narrow weights[N];
  Remainder remainders[N];
  for (int i = 0; i < N; ++i) split(values[i], dither[i], weights[i], remainders[i]);
  Access::write(address, weights), Access::write(beside, remainders);
}

// N is 1, or else whole blocks, of which only the first `count` elements exist.
template <class Access, int N>
INLINE void load_coded(const char* address, const unsigned short* scales, float (&values)[N], int count) {
  constexpr int kEach = N < Code::kBlock ? N : Code::kBlock;
  Code codes[N];
  Access::read(address, codes);
  Bits bits[N];
  for (int i = 0; i < N; ++i) bits[i] = codes[i].bits;
  for (int first = 0; first < N; first += kEach) {
    const Scale scale(first < count ? scales[first / kEach] : 0);
    ROLLED for (int i = 0; i < kEach; ++i) bits[first + i] = scale.decode(bits[first + i]);
  }
  for (int i = 0; i < N; ++i) values[i] = float_of(unsigned(bits[i]) << 16);
}

// The noise's upper half rounds a value to bfloat16, and its lower half from there to a level.
template <class Access, int N>
INLINE void store_coded(char* address, unsigned short* scales, const float (&values)[N], int count, Dither dither) {
  Bits bits[N], noise[N], chosen[N / Code::kBlock];
  for (int i = 0; i < N; ++i) bits[i] = stochastic<BFloat16>(values[i], dither[i]).bits, noise[i] = dither[i] & 0xffff;
  choose_scales(bits, count, chosen);
  for (int first = 0; first < N; first += Code::kBlock) {
    const Scale scale(chosen[first / Code::kBlock]);
    if (first < count) scales[first / Code::kBlock] = chosen[first / Code::kBlock];
    ROLLED for (int i = 0; i < Code::kBlock; ++i) bits[first + i] = scale.encode(bits[first + i], noise[first + i]);
  }
  Code codes[N];
  for (int i = 0; i < N; ++i) codes[i].bits = bits[i];
  Access::write(address, codes);
}

}  // namespace og
