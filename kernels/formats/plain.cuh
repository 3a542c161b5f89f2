// What every format provides, and the plain one. Each has a NumPy counterpart in optim_gpu/formats/.
//
// A format is a struct that turns N adjacent values in memory into the type that a rule computes in, and back.
// `Access` is the driver's way to move bytes, which depends on what it knows of their alignment.
#pragma once
#include "narrow.cuh"
#include "noise.cuh"

namespace og {

constexpr int kPerScale = 16;  // the elements that share a scale, in a format that has scales

template <int kBytes>
struct WordOf;
template <> struct WordOf<1> { using Type = unsigned char; };
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<4> { using Type = unsigned; };
#ifdef __CUDACC__
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<16> { using Type = uint4; };
#endif

// What one instruction moves.
template <int kBytes>
using Word = typename WordOf<kBytes>::Type;

// For a CPU, and for a GPU thread's own buffers.
struct Unaligned {
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) { memcpy(values, address, sizeof values); }
  template <class S, int N>
  static INLINE void write(char* address, const S (&values)[N]) { memcpy(address, values, sizeof values); }
};

// Where the values lie. With scales, only the first `count` elements exist.
struct Place {
  char* address;
  char* companion;  // the format's second array: at the same element, or else the start of the scales
  uint64 index;     // of the first value in C order, if the variant has noise
  int count;
};

// Stores each word's bits from kFrom on. A GPU gathers whole bytes with one instruction for two words.
template <class Stored, int kFrom, class Access, int N>
INLINE void store_bits(char* address, const unsigned (&words)[N]) {
  Word<sizeof(Stored)> stored[N];
  for (int i = 0; i < N; ++i) stored[i] = words[i] >> kFrom;
#ifdef __CUDACC__
  if constexpr (kFrom % 8 == 0 && sizeof stored >= 4) {
    unsigned pairs[N / 2];
    for (int i = 0; i < N / 2; ++i) pairs[i] = __byte_perm(words[2 * i], words[2 * i + 1], 0x5410 + kFrom / 8 * 0x1111);
    for (int i = 0; sizeof(Stored) == 1 && i < N / 4; ++i) pairs[i] = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x6420);
    memcpy(stored, pairs, sizeof stored);
  }
#endif
  Access::write(address, stored);
}

template <class Stored, class Access, class T, int N>
INLINE void load(const char* address, T (&values)[N]) {
  Stored stored[N];
  Access::read(address, stored);
  for (int i = 0; i < N; ++i) values[i] = T(stored[i]);
#ifdef __CUDACC__  // The upper one of a pair is in its place already, which the compiler does not see.
  if constexpr (kIsBFloat16<Stored> && N > 1) {
    unsigned pairs[N / 2];
    memcpy(pairs, stored, sizeof pairs);
    for (int i = 0; i < N; ++i) values[i] = float_of(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
#endif
}

template <class Stored, class Access, class T, int N>
INLINE void store(char* address, const T (&values)[N]) {
  Stored stored[N];
  for (int i = 0; i < N; ++i) stored[i] = Stored(values[i]);
  Access::write(address, stored);
}

// For floats' bits that are rounded already. Those below a bfloat16's are dropped.
template <class Narrow, class Access, int N>
INLINE void store_rounded(char* address, const unsigned (&words)[N]) {
  float values[N];
  memcpy(values, words, sizeof values);
  if constexpr (kIsBFloat16<Narrow>) store_bits<Narrow, 16, Access>(address, words);
  else store<Narrow, Access>(address, values);
}

template <class Stored>
struct Plain {
  template <class Access, class T, int N>
  static INLINE void decode(Place place, T (&values)[N]) { load<Stored, Access>(place.address, values); }

  template <class Access, class T, int N>
  static INLINE void encode(Place place, const T (&values)[N], Dither) { store<Stored, Access>(place.address, values); }
};

}  // namespace og
