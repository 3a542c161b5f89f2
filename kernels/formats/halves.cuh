// Unsigned 16-bit integers that one instruction works on side by side: two on a GPU, and 16 or 32 on a CPU.
//
// A GPU adds and multiplies both as one 32-bit number, so the result of + and * must fit in 16 bits. plus() wraps.
#pragma once
#include "plain.cuh"

namespace og {

template <class T>
INLINE char* bytes_of(T* array) { return reinterpret_cast<char*>(array); }

#ifdef __CUDACC__
using Halves = unsigned;
using Factor = unsigned;  // multiplies each of them

INLINE Halves all(int x) { return x * 0x10001u; }

// Each half gets the term of its scale. `terms` begins with the first one's.
INLINE Halves spread(const int* terms) { return all(*terms); }
INLINE Factor as_factor(const int* terms) { return *terms; }

#if __CUDA_ARCH__ >= 900
#define OG_BOTH(name, instruction, Half, formula)                       \
  INLINE Halves name(Halves a, Halves b) {                              \
    asm(instruction " %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));         \
    return a;                                                           \
  }
#else
#define OG_BOTH(name, instruction, Half, formula)                       \
  INLINE Halves name(Halves a, Halves b) {                              \
    const auto one = [](Half x, Half y) { return unsigned(formula); };  \
    return __byte_perm(one(a, b), one(a >> 16, b >> 16), 0x5410);       \
  }
#endif
OG_BOTH(plus, "add.u16x2", unsigned short, x + y)
OG_BOTH(lesser, "min.u16x2", unsigned short, x < y ? x : y)
OG_BOTH(greater, "max.u16x2", unsigned short, x > y ? x : y)
OG_BOTH(greater_signed, "max.s16x2", short, x > y ? x : y)
OG_BOTH(from_zero_to, "min.relu.s16x2", short, x < 0 ? 0 : x < y ? x : y)

INLINE Halves only_first(int count, Halves x) { return count > 1 ? x : count == 1 ? x & 0xffff : 0; }

// Finds the least for each scale, which kThreads adjacent threads share. The whole warp must call it.
template <int kThreads>
INLINE void find_least(Halves x, int* least) {
  for (int lanes = 1; lanes < kThreads; lanes *= 2) x = lesser(x, __shfl_xor_sync(~0u, x, lanes));
  *least = min(x << 16, x) >> 16;
}

// Each of N bytes becomes a half.
template <class Access, int N>
INLINE void load_bytes(const char* address, Halves (&halves)[(N + 1) / 2]) {
  unsigned char bytes[N];
  unsigned words[(N + 3) / 4] = {};
  Access::read(address, bytes), memcpy(words, bytes, N);
  for (int i = 0; i < (N + 1) / 2; ++i) halves[i] = __byte_perm(words[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
}

template <class Access, int N>
INLINE void store_upper_bytes(char* address, const Halves (&halves)[N]) {
  unsigned words[(N + 1) / 2];
  unsigned char bytes[2 * N];
  for (int i = 0; i < N; i += 2) words[i / 2] = __byte_perm(halves[i], halves[(i + 1) % N], 0x7531);
  memcpy(bytes, words, sizeof bytes), Access::write(address, bytes);
}

#else
using Halves = unsigned short __attribute__((vector_size(kVectorBytes)));
using SignedHalves = short __attribute__((vector_size(kVectorBytes)));
using Factor = unsigned short;

INLINE Halves all(int x) { return Halves{} + Factor(x); }
INLINE Halves plus(Halves a, Halves b) { return a + b; }
INLINE Halves lesser(Halves a, Halves b) { return a < b ? a : b; }
INLINE Halves greater(Halves a, Halves b) { return a > b ? a : b; }
INLINE Halves greater_signed(Halves a, Halves b) { return SignedHalves(a) > SignedHalves(b) ? a : b; }
INLINE Halves from_zero_to(Halves a, Halves b) { return lesser(greater_signed(a, all(0)), b); }

INLINE SignedHalves positions() {
  static constexpr short kAll[32] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                     16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  return read_unaligned<SignedHalves>(kAll);
}

INLINE Halves spread(const int* terms) {
  return positions() < short(kPerScale) ? all(terms[0]) : all(terms[kVectorBytes / 64]);
}
INLINE Halves as_factor(const int* terms) { return spread(terms); }

INLINE Halves only_first(int count, Halves x) { return positions() < short(count) ? x : all(0); }

template <int kThreads>
INLINE void find_least(Halves x, int* least) {
  using Eight = unsigned short __attribute__((vector_size(16)));
  Eight parts[sizeof x / 16];
  memcpy(parts, &x, sizeof x);
  for (int s = 0; s < kVectorBytes / 32; ++s) {
    const Eight both = parts[2 * s] < parts[2 * s + 1] ? parts[2 * s] : parts[2 * s + 1];
#ifdef __AVX2__
    using Signed = short __attribute__((vector_size(16)));
    least[s] = Factor(__builtin_ia32_phminposuw128(Signed(both))[0]);
#else
    least[s] = both[0];
    for (int i = 1; i < 8; ++i) least[s] = minimum(least[s], int(both[i]));
#endif
  }
}

template <class, int N>
INLINE void load_bytes(const char* address, Halves (&halves)[2 * N / kVectorBytes]) {
  store_bits<short, 0, Unaligned, N>(bytes_of(halves), [&](int i) OG_INLINED { return Word<1>(address[i]); });
}

template <class, int N>
INLINE void store_upper_bytes(char* address, Halves (&halves)[N]) {
  const auto half = [&](int i) OG_INLINED { return read_unaligned<Factor>(bytes_of(halves) + 2 * i); };
  store_bits<char, 8, Unaligned, kVectorBytes / 2 * N>(address, half);
}
#endif

constexpr int kHalves = sizeof(Halves) / 2;

// By how much x exceeds the limit, from 0 to `most`. All are below 2^15.
INLINE Halves excess(Halves x, int limit, int most) { return from_zero_to(plus(x, all(0x10000 - limit)), all(most)); }

}  // namespace og
