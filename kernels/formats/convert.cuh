// Converts adjacent numbers on their way from memory and back, as each processor does it best.
//
// `Access` is the driver's way to move bytes, which depends on what it knows of their alignment.
#pragma once
#include "narrow.cuh"

namespace og {

template <int kBytes>
struct WordOf;
template <> struct WordOf<1> { using Type = unsigned char; };
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<8> { using Type = unsigned long long; };
template <int kBytes>
using Word = typename WordOf<kBytes>::Type;

// For a CPU, and for a GPU thread's own arrays.
struct Unaligned {
  template <class S, int N>
  static INLINE void read(const void* address, S (&values)[N]) { memcpy(values, address, sizeof values); }
  template <class S, int N>
  static INLINE void write(void* address, const S (&values)[N]) { memcpy(address, values, sizeof values); }
};

#ifdef __CUDACC__
template <class Stored, class Access, class T, int N>
INLINE void load(const char* address, T (&values)[N]) {
  Stored stored[N];
  Access::read(address, stored);
  if constexpr (kIs<Stored, BFloat16> && N > 1) {  // The compiler does not see that every other one is in place.
    unsigned pairs[N / 2];
    memcpy(pairs, stored, sizeof pairs);
    for (int i = 0; i < N; ++i) values[i] = float_of(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  } else {
    for (int i = 0; i < N; ++i) values[i] = T(stored[i]);
  }
}

template <class Stored, class Access, class T, int N>
INLINE void store(char* address, const T (&values)[N]) {
  Stored stored[N];
  for (int i = 0; i < N; ++i) stored[i] = Stored(values[i]);
  Access::write(address, stored);
}

// Stores the bits of each word(i) from kFrom on. One instruction gathers whole bytes from two words.
template <class Stored, int kFrom, class Access, int N, class Words>
INLINE void store_bits(char* address, Words word) {
  Word<sizeof(Stored)> stored[N];
  if constexpr (kFrom % 8 == 0 && sizeof stored >= 4) {
    unsigned pairs[N / 2];
    for (int i = 0; i < N / 2; ++i) pairs[i] = __byte_perm(word(2 * i), word(2 * i + 1), 0x5410 + kFrom / 8 * 0x1111);
    if constexpr (sizeof(Stored) == 1)
      for (int i = 0; i < N / 4; ++i) pairs[i] = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x6420);
    memcpy(stored, pairs, sizeof stored);
  } else {
    for (int i = 0; i < N; ++i) stored[i] = word(i) >> kFrom;
  }
  Access::write(address, stored);
}

#else
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Float16s = short __attribute__((vector_size(kVectorBytes / 2)));

#ifdef __F16C__  // No compiler vectorises a loop with these instructions by itself.
constexpr int kConverted = kVectorBytes / 4;

INLINE void convert(const char* narrow, float* wide) {
  Floats result;
  asm("vcvtph2ps %1, %0" : "=v"(result) : "v"(read_unaligned<Float16s>(narrow)));
  write_unaligned(wide, result);
}

INLINE void convert(const float* wide, char* narrow) {
  Float16s result;
  asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(read_unaligned<Floats>(wide)));
  write_unaligned(narrow, result);
}
#else
constexpr int kConverted = 0;

void convert(const void* from, void* to);  // never called
#endif

template <class Stored, class T, int N>
constexpr bool kInHardware = kIs<Stored, Float16> && kIs<T, float> && kConverted > 0 && N >= kConverted;

template <class Stored, class, class T, int N>
INLINE void load(const char* address, T (&values)[N]) {
  if constexpr (kInHardware<Stored, T, N>) {
    for (int i = 0; i < N; i += kConverted) convert(address + 2 * i, values + i);
  } else if constexpr (kIs<Stored, BFloat16> && N == 2) {  // A loop over pairs needs no shuffles.
    const unsigned pair = read_unaligned<unsigned>(address);
    values[0] = float_of(pair << 16), values[1] = float_of(pair & 0xffff0000);
  } else {
    for (int i = 0; i < N; ++i) values[i] = T(read_unaligned<Stored>(address + i * sizeof(Stored)));
  }
}

template <class Stored, class, class T, int N>
INLINE void store(char* address, const T (&values)[N]) {
  if constexpr (kInHardware<Stored, T, N>) {
    for (int i = 0; i < N; i += kConverted) convert(values + i, address + 2 * i);
  } else {
    for (int i = 0; i < N; ++i) write_unaligned(address + i * sizeof(Stored), Stored(values[i]));
  }
}

template <class Stored, int kFrom, class, int N, class Words>
INLINE void store_bits(char* address, Words word) {
  if constexpr (N == 2 && kFrom == 16)
    write_unaligned(address, word(0) >> 16 | (word(1) & 0xffff0000));
  else
    for (int i = 0; i < N; ++i) write_unaligned<Word<sizeof(Stored)>>(address + i * sizeof(Stored), word(i) >> kFrom);
}
#endif

// Each word(i) is a float's bits, rounded already. For a bfloat16, its lower half is dropped.
template <class Narrow, class Access, int N, class Words>
INLINE void store_rounded(char* address, Words word) {
  if constexpr (kIs<Narrow, BFloat16>) {
    store_bits<Narrow, 16, Access, N>(address, word);
  } else {
    float values[N];
    for (int i = 0; i < N; ++i) values[i] = float_of(word(i));
    store<Narrow, Access>(address, values);
  }
}

}  // namespace og
