// The ways in which a GPU thread moves adjacent values between memory and its registers.
#pragma once
#include "../step.cuh"

namespace og {

// Addresses come out of a table, so the compiler cannot see that they are in global memory.
template <class Word>
INLINE Word* global(const char* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<Word*>(const_cast<char*>(address));
}

INLINE void copy(volatile char* to, const volatile char* from, int size) {
  for (int i = 0; i < size; ++i) to[i] = from[i];
}

// One aligned word, in global or in shared memory. The compiler would split some of the wider ones if they were C++.
struct Wide {
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) {
    static_assert(sizeof values >= 2 && 16 % sizeof values == 0);
    float w[4];
    if constexpr (sizeof values == 16)
      asm volatile("ld.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(w[0]), "=f"(w[1]), "=f"(w[2]), "=f"(w[3]) : "l"(address));
    else if constexpr (sizeof values == 8)
      asm volatile("ld.v2.f32 {%0, %1}, [%2];" : "=f"(w[0]), "=f"(w[1]) : "l"(address));
    else
      write_unaligned(w, *reinterpret_cast<const Word<sizeof values>*>(address));
    memcpy(values, w, sizeof values);
  }
  template <class S, int N>
  static INLINE void write(char* address, const S (&values)[N]) {
    static_assert(sizeof values >= 2 && 16 % sizeof values == 0);
    float w[4];
    memcpy(w, values, sizeof values);
    if constexpr (sizeof values == 16)
      asm volatile("st.v4.f32 [%4], {%0, %1, %2, %3};" ::"f"(w[0]), "f"(w[1]), "f"(w[2]), "f"(w[3]), "l"(address));
    else if constexpr (sizeof values == 8)
      asm volatile("st.v2.f32 [%2], {%0, %1};" ::"f"(w[0]), "f"(w[1]), "l"(address));
    else
      *reinterpret_cast<Word<sizeof values>*>(address) = read_unaligned<Word<sizeof values>>(w);
  }
};

struct Narrow {  // aligned to its type
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) {
    for (int i = 0; i < N; ++i) values[i] = global<S>(address)[i];
  }
  template <class S, int N>
  static INLINE void write(char* address, const S (&values)[N]) {
    for (int i = 0; i < N; ++i) global<S>(address)[i] = values[i];
  }
};

// Not aligned at all, such as a field of packed records. Without `volatile`, the compiler may merge
// these accesses with the aligned ones in the other arm of the caller's branch.
struct Bytewise {
  template <class S, int N>
  static INLINE void read(const volatile char* address, S (&values)[N]) {
    char bytes[sizeof values];
    for (int i = 0; i < sizeof values; ++i) bytes[i] = address[i];
    memcpy(values, bytes, sizeof values);
  }
  template <class S, int N>
  static INLINE void write(volatile char* address, const S (&values)[N]) {
    char bytes[sizeof values];
    memcpy(bytes, values, sizeof values);
    for (int i = 0; i < sizeof values; ++i) address[i] = bytes[i];
  }
};

}  // namespace og
