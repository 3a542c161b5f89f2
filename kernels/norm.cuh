// A Euclidean norm that is right where squares would overflow or underflow (Blue, 1978).
#pragma once
#include "arithmetic.cuh"

namespace og {

// The norm is root * unit, a product that may itself be too large for a double.
struct Norm {
  double root, unit;

  INLINE double value() const { return root * unit; }

  // What a gradient of this norm is multiplied by, to unscale it and then hold it to `limit`.
  INLINE double clip_factor(double limit, double scale) const {
    const double ratio = limit * (scale / unit) / (root + 1e-6 * (scale / unit));
    return (ratio > 1 ? 1 : ratio) / scale;
  }
};

// Sums of squares in three ranges. None can overflow, so they are finite exactly if every term is.
struct Squares {
  static constexpr double kUp = 0x1p600, kDown = 0x1p-600;
  double tiny, usual, huge;

  INLINE void add(float x) { usual = fma(widen(x), widen(x), usual); }

  INLINE void add(double x) {
    const double size = x < 0 ? -x : x;
    if (size > 0x1p400) huge = fma(x * kDown, x * kDown, huge);
    else if (size < 0x1p-400) tiny = fma(x * kUp, x * kUp, tiny);
    else usual = fma(x, x, usual);
  }

  INLINE void add(Squares other) {
    tiny += other.tiny;
    usual += other.usual;
    huge += other.huge;
  }

  INLINE Norm norm() const {
    if (huge != 0) return {sqrt(huge + usual * kDown * kDown), kUp};
    if (usual != 0) return {sqrt(usual + tiny * kDown * kDown), 1};
    return {sqrt(tiny), kDown};
  }
};

}  // namespace og
