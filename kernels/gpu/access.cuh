// The three ways in which a GPU thread moves adjacent values between memory and its registers.
#pragma once
#include "../step.cuh"

namespace og {

// Addresses come out of a table, so the compiler cannot see that they are in global memory.
template <class Word>
INLINE Word* global(const char* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<Word*>(const_cast<char*>(address));
}

template <class V>
INLINE bool misaligned(char* const (&at)[V::kOperands]) {
  unsigned low_bits = 0;
  for (int k = 0; k < V::kOperands; ++k)
    if (V::has(k)) low_bits |= reinterpret_cast<int64>(at[k]) & (item_size<V>(k) - 1);
  return low_bits;
}

INLINE void copy(volatile char* to, const volatile char* from, int size) {
  for (int i = 0; i < size; ++i) to[i] = from[i];
}

// Aligned to 16 bytes. optim_gpu/backends/cuda/kernels.py sets OG_STREAMING.
struct Wide {
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) {
    float4 words[sizeof values / 16];
    for (int i = 0; i < sizeof values / 16; ++i)
      words[i] = OG_STREAMING & 1 ? __ldcs(global<float4>(address) + i) : global<float4>(address)[i];
    memcpy(values, words, sizeof values);
  }
  template <class S, int N>
  static INLINE void write(char* address, const S (&values)[N]) {
    float4 words[sizeof values / 16];
    memcpy(words, values, sizeof values);
    for (int i = 0; i < sizeof values / 16; ++i)
      if (OG_STREAMING & 2) __stcs(global<float4>(address) + i, words[i]);
      else global<float4>(address)[i] = words[i];
  }
};

struct Narrow {  // aligned to its type
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) {
    for (int i = 0; i < N; ++i) values[i] = global<S>(address)[i];
  }
  template <class S>
  static INLINE void write(char* address, const S (&value)[1]) { *global<S>(address) = value[0]; }
};

// Not aligned at all, such as a field of packed records. Without `volatile`, the compiler may merge
// these accesses with the aligned ones in the other arm of the caller's branch.
struct Bytewise {
  template <class S>
  static INLINE void read(const volatile char* address, S (&value)[1]) {
    char bytes[sizeof(S)];
    for (int i = 0; i < sizeof(S); ++i) bytes[i] = address[i];
    memcpy(value, bytes, sizeof(S));
  }
  template <class S>
  static INLINE void write(volatile char* address, const S (&value)[1]) {
    char bytes[sizeof(S)];
    memcpy(bytes, value, sizeof(S));
    for (int i = 0; i < sizeof(S); ++i) address[i] = bytes[i];
  }
};

}  // namespace og
