// What every format provides, and the plain one. Each has a NumPy counterpart in optim_gpu/formats.py.
//
// A format is a struct that turns N adjacent values in memory into the type that a rule computes in, and back.
#pragma once
#include "convert.cuh"
#include "noise.cuh"

namespace og {

constexpr int kPerScale = 16;  // the elements that share a scale, in a format that has scales

// Where the values lie. With scales, only the first `count` elements exist.
struct Place {
  char* address;
  char* companion;  // the format's second array: at the same element, or else the start of the scales
  uint64 index;     // of the first value in C order, if the variant has noise
  int count;
};

template <class Stored>
struct Plain {
  using Type = Stored;

  template <class Access, class T, int N>
  static INLINE void decode(Place place, T (&values)[N]) { load<Stored, Access>(place.address, values); }

  template <class Access, class T, int N>
  static INLINE void encode(Place place, const T (&values)[N], Dither) { store<Stored, Access>(place.address, values); }
};

}  // namespace og
