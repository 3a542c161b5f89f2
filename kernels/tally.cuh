// What a proximal rule is handed for each weight, and what its step adds up on the way.
#pragma once
#include "arithmetic.cuh"

namespace og {

// l1·|p| between the bounds, and infinite outside them.
template <class T>
struct Penalty {
  T l1, low, high;
};

// A tally's first number is a sum. Each of the others is the greatest of its terms, which are at least 0. It
// passes over a NaN, which saves an instruction or two for each term.
template <class T>
INLINE T joined(int n, T a, T b) {
  return n == 0 ? a + b : b > a ? b : a;
}

template <class T, int N>
struct Tally {
  T number[N + !N];

  template <class Other>
  INLINE void join(const Tally<Other, N>& other) {
    UNROLL for (int n = 0; n < N; ++n) number[n] = joined(n, number[n], T(other.number[n]));
  }
};

// It has no numbers unless the rule is proximal.
template <class V>
using TallyOf = Tally<typename V::T, V::kTallied>;

}  // namespace og
