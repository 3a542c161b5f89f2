// Number formats: how the values in memory become the type T that a rule computes in, and back.
// `Access` is the driver's way to move bytes, which depends on what it knows of their alignment.
#pragma once
#include "arithmetic.cuh"

namespace og {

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

}  // namespace og
