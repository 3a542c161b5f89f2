// What follows once from the norm of all gradients: whether the step is skipped, and the next loss scale.
#pragma once
#include "norm.cuh"

namespace og {

struct LossScaler {
  float* scale;  // null if there is no scaler
  int64* streak;
  double growth, backoff;
  int64 interval;

  // The scale stays a normal float, so it never reaches 0 or inf.
  INLINE void adapt(bool skipped) const {
    const bool grow = !skipped && ++*streak >= interval;
    if (skipped || grow) *streak = 0;
    const double next = *scale * (skipped ? backoff : grow ? growth : 1);
    if (next >= 0x1p-126 && next <= 0x1.fffffep127) *scale = float(next);
  }
};

struct Verdict {
  Norm norm;
  double scale;  // the one that these gradients carry
  int64 skipped;
};

struct Guard {
  int64 skip_nonfinite;
  const float* found_inf;  // an outside flag that skips the step unless it is 0; may be null
  double* grad_norm;  // this and `skipped` are null in a stateless call
  bool* skipped;
  LossScaler scaler;

  // A gradient above this counts as infinite, because it would be once it is unscaled.
  template <class T>
  INLINE T greatest(double scale) const {
    const double most = sizeof(T) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
    return T(skip_nonfinite && scale < 1 ? most * scale : most);
  }

  INLINE bool overflowed() const { return found_inf && *found_inf != 0; }

  INLINE Verdict conclude(Squares total, double scale) const {
    const Norm norm = total.norm();
    const bool skip = overflowed() || (skip_nonfinite && !(norm.root < 0x1p1000 && scale > 0));
    if (grad_norm) *grad_norm = norm.root / scale * norm.unit;
    if (skipped) *skipped = skip;
    if (scaler.scale) scaler.adapt(skip);
    return {norm, scale, skip};
  }
};

}  // namespace og
