// What L-BFGS does with one element. P is a Real, or on a CPU a vector of them, so conditions are joined by & and |.
#pragma once
#include "job.cuh"

namespace og::lbfgs {

template <class P>
INLINE P magnitude(P x) { return x < 0 ? -x : x; }

template <class P>
INLINE P larger(P a, P b) { return a < b ? b : a; }

template <class P>
INLINE void add_product(P& sum, P a, P b) {
  if constexpr (kIs<P, Real>) sum = fma(a, b, sum);
  else sum += a * b;
}

INLINE double join(int total, double a, double b) { return total <= kMoved ? larger(a, b) : a + b; }

// The Search's numbers that elements need.
struct Scalars {
  Real unit, gamma, reach, length, ratio, largest;
  bool started;

  INLINE Scalars(const Job& job, const Search& run)
      : unit(run.unit ? run.unit : 1), gamma(run.gamma), reach(run.reach), length(run.length), ratio(run.ratio),
        largest(job.largest), started(run.unit) {}
};

template <class P>
struct Element {
  P x, g, x0, g0, low, high;  // x0 and g0 are the accepted point's. Both gradients are multiplied by `unit`

  INLINE P projected(P weight) const { return weight < low ? low : weight > high ? high : weight; }
  INLINE auto is_at_a_bound() const { return (x <= low) | (x >= high); }

  // Whether a step of `reach` times the gradient meets a bound.
  // Such an element goes there, and the model is solved for the others.
  INLINE auto is_held(P weight, P grad, Real reach) const {
    return ((grad > 0) & (weight - low <= reach * grad)) | ((grad < 0) & (high - weight <= -(reach * grad)));
  }

  INLINE P s() const { return x - x0; }
  // An element that stayed at its bound is no part of the problem, and would only shrink gamma.
  INLINE P y() const { return (x == x0) & is_at_a_bound() ? P{} : g - g0; }

  // Adds to the totals and sets the probes. Returns 1 if the element has become held, -1 if free, and else 0.
  INLINE P measure(const Scalars& run, P (&totals)[kTotals], P (&probes)[kProbes]) {
    if (!run.started) x0 = projected(x), g0 = P{};
    const P residual = is_held(x, g, 0) ? P{} : g;
    totals[kResidual] = larger(totals[kResidual], magnitude(residual));
    totals[kMoved] = larger(totals[kMoved], magnitude(s()));
    add_product(totals[kPromised], g0, s());
    add_product(totals[kSlope], g, s());  // This also finds every inf and NaN.
    add_product(totals[kAhead], is_at_a_bound() ? P{} : g, s());
    add_product(totals[kSY], s(), y());
    add_product(totals[kYY], y(), y());
    if (!run.started) {
      totals[kSteepest] = larger(totals[kSteepest], magnitude(g));
      totals[kWidest] = larger(totals[kWidest], magnitude(x));
      add_product(totals[kSquares], residual * kRange, residual * kRange);
      add_product(totals[kSquares + 1], residual, residual);
      add_product(totals[kSquares + 2], residual * (1 / kRange), residual * (1 / kRange));
    }
    const auto held = is_held(x, g, kReach * run.gamma);
    probes[kFreeGradient] = held ? P{} : g;
    probes[kFreeY] = held ? P{} : y();
    probes[kHeldS] = held ? s() : P{};
    return (held ? P{} + 1 : P{}) - (is_held(x0, g0, run.reach) ? P{} + 1 : P{});
  }

  // The next weight. `pairs` is the sum of each y and s times its factor.
  INLINE P next(const Scalars& run, int action, P pairs) const {
    // Twice the reach, so that rounding cannot stop a held element short of its bound.
    const P downhill = is_held(x0, g0, run.reach) ? 2 * run.reach * g0 : run.gamma * g0 + pairs;
    const P step = action == kRescale ? run.ratio * s() : -run.length * downhill;
    const P target = projected(action == kReturn ? x0 : x0 + step);
    return magnitude(target) <= run.largest ? target : x0;
  }
};

}  // namespace og::lbfgs
