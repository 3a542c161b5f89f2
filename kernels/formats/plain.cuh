// What every format provides, and the plain one. Each has a NumPy counterpart in optim_gpu/formats/.
//
// A format is a struct that turns N adjacent values in memory into the type that a rule computes in, and back.
// `Access` is the driver's way to move bytes, which depends on what it knows of their alignment.
#pragma once
#include "narrow.cuh"
#include "noise.cuh"

namespace og {

constexpr int kPerScale = 16;  // the elements that share a scale, in a format that has scales

// For a CPU, and for a GPU thread's own buffers.
struct Unaligned {
  template <class S, int N>
  static INLINE void read(const char* address, S (&values)[N]) { memcpy(values, address, sizeof values); }
  template <class S, int N>
  static INLINE void write(char* address, const S (&values)[N]) { memcpy(address, values, sizeof values); }
};

// Where the values lie. With scales, N is 1 or a multiple of kPerScale, and only the first `count` elements exist.
struct Place {
  char* address;
  char* companion;  // the format's second array: at the same element, or else the start of the scales
  uint64 index;     // of the first value in C order, if the variant has noise
  int count;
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

template <class Stored>
struct Plain {
  template <class Access, class T, int N>
  static INLINE void decode(Place place, T (&values)[N]) { load<Stored, Access>(place.address, values); }

  template <class Access, class T, int N>
  static INLINE void encode(Place place, const T (&values)[N], Dither) { store<Stored, Access>(place.address, values); }
};

}  // namespace og
