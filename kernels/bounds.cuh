// Reads bounds that have a number for each weight.
#pragma once
#include "formats/convert.cuh"

namespace og {

// The nearest number of the type Weight on the inner side of a bound, so that storing a weight cannot cross it.
template <class Weight, bool kLower, class Bound>
INLINE float inward(Bound bound) {
  char bytes[sizeof(Weight)];
  float near[1] = {float(bound)};
  store<Weight, Unaligned>(bytes, near), load<Weight, Unaligned>(bytes, near);
  const auto bits = read_unaligned<Word<sizeof(Weight)>>(bytes);
  const bool outside = kLower ? near[0] < bound : near[0] > bound, negative = bits >> (8 * sizeof bits - 1);
  write_unaligned<Word<sizeof(Weight)>>(bytes, bits + (!outside ? 0 : negative == kLower ? -1 : 1));
  load<Weight, Unaligned>(bytes, near);
  return near[0];
}

template <class Stored> struct Exact { using Type = float; };
template <> struct Exact<double> { using Type = double; };

template <class Stored, class Weight, bool kLower, class Access, class T, int N>
INLINE void load_bounds(const char* address, T (&bounds)[N]) {
  if constexpr (kIs<Stored, Weight> || sizeof(Stored) < sizeof(Weight)) {
    load<Stored, Access>(address, bounds);
  } else {
    typename Exact<Stored>::Type given[N];
    load<Stored, Access>(address, given);
    for (int i = 0; i < N; ++i) bounds[i] = inward<Weight, kLower>(given[i]);
  }
}

}  // namespace og
