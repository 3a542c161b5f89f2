// One step on a few adjacent elements: load, condition the gradient, apply the rule, constrain, store.
#pragma once
#include "bounds.cuh"
#include "modulus.cuh"
#include "operands.cuh"

namespace og {

constexpr int kRuleBytes = 256;  // the most that a rule's struct may take

template <bool kNeeded>
struct MaybeNoise {
  Noise noise;
};

template <>
struct MaybeNoise<false> {
  static constexpr Noise noise = {};
};

template <class V>
struct Step : MaybeNoise<(V::kIndex >= 0)> {
  using T = typename V::T;
  static constexpr int kAverage = V::kAverage;
  template <int N>
  using Values = T[kAverage + 1][N];

  T sign, l2, decay;
  typename V::Rule rule;
  T factor, second_factor, clip_value, low, high;  // if conditioned
  T ema_take;                                      // if there is an average
  bool skipped;

  template <class... Scalars>
  INLINE void prepare(const typename V::Options& options, Tick tick, Scalars&... scalars) {
    sign = options.maximize ? -1 : 1;
    l2 = V::kOwnsDecay || options.decoupled_weight_decay ? 0 : options.weight_decay;
    decay = options.decoupled_weight_decay ? tick.lr * options.weight_decay : 0;
    rule.prepare(options, tick, scalars...);
    if (V::kConditioned) {
      // Clipping a huge gradient can take a factor that float cannot hold.
      const bool extreme = tick.factor < 1e-30 || tick.factor > 1e30;
      second_factor = extreme ? sqrt(tick.factor) : 1;
      factor = sign * (extreme ? second_factor : T(tick.factor));
      clip_value = options.clip_value;
      low = options.bounds[2 * V::kParamType];
      high = options.bounds[2 * V::kParamType + 1];
    }
    if (V::has(kAverage)) ema_take = tick.first_average ? 1 : 1 - options.ema_decay;
  }

  template <int N, class Access>
  INLINE void apply(char* const (&at)[V::kOperands], int count = N, unsigned index_stride = 1) const {
    // Without a gradient to zero, prepare leaves a skipped array no elements at all.
    if (!(V::kConditioned && V::kZeroGrad && skipped)) advance(Operands<V, N, Access>{at, count, index_stride});
    const T zeros[N] = {};
    if constexpr (V::kZeroGrad && V::kModulus) Operands<V, N, Access>{at, count}.template store_in_halves<kGrad>(zeros);
    else if constexpr (V::kZeroGrad) store<typename V::Grad, Access>(at[kGrad], zeros);
  }

  // What the rule sees, and each element's factor for its step, if there are any.
  template <int N, class Access>
  INLINE void take_in(Operands<V, N, Access> operands, Values<N>& x, T (&rate)[N / kParts<V>]) const {
    operands.load_all(x);
    if constexpr (V::kRate >= 0) load<PlainType<V, V::kRate>, Access>(operands.at[V::kRate], rate);
    T(&grad)[N] = x[kGrad], (&param)[N] = x[kParam];
    if constexpr (V::kConditioned && V::kModulus) {
      for (int i = 0; i < N; ++i) grad[i] = grad[i] * factor * second_factor;
      if (clip_value - clip_value == 0)
        for (int i = 0; i < N; i += 2) clamp_modulus(grad[i], grad[i + 1], T(0), clip_value);
    } else if (V::kConditioned) {
      for (int i = 0; i < N; ++i) grad[i] = clamp(grad[i] * factor * second_factor, -clip_value, clip_value);
    } else if (sign < 0) {
      for (int i = 0; i < N; ++i) grad[i] = -grad[i];
    }
    // A decay of 0 is left out, or it would turn an infinite weight into NaN.
    if (l2 != 0)
      for (int i = 0; i < N; ++i) grad[i] = fma(l2, param[i], grad[i]);
    if (decay != 0)
      for (int i = 0; i < N; ++i)
        param[i] = fma(V::kRate < 0 ? -decay : -decay * rate[i / kParts<V>], param[i], param[i]);
  }

  // The weights and the step that they would take. Nothing is stored.
  template <int N, class Access>
  INLINE void try_out(char* const (&at)[V::kOperands], T* weights, T* update, int count = N) const {
    Values<N> x;
    T rate[N];
    take_in(Operands<V, N, Access>{at, count}, x, rate);
    for (int i = 0; i < N; ++i) weights[i] = x[kParam][i], update[i] = call_rule(x[kGrad][i], x, i);
  }

  template <int N, class Access>
  INLINE void advance(Operands<V, N, Access> operands) const {
    constexpr int kNumbers = N / kParts<V>;
    Values<N> x;
    T rate[kNumbers], lows[kNumbers], highs[kNumbers];
    take_in(operands, x, rate);
    find_bounds<V::kLow, true, Access>(operands.at, low, lows);
    find_bounds<V::kHigh, false, Access>(operands.at, high, highs);
    T(&grad)[N] = x[kGrad], (&param)[N] = x[kParam], (&update)[N] = x[kUpdate], (&average)[N] = x[kAverage];
    for (int n = 0; n < kNumbers; ++n) {
      const int first = n * kParts<V>, last = first + kParts<V> - 1;
      if constexpr (V::kModulus) {
        const Complex<T> z = call_rule(Complex<T>{grad[first], grad[last]}, x, n);
        update[first] = z.re, update[last] = z.im;
      } else {
        update[n] = call_rule(grad[n], x, n);
      }
      for (int i = first; i <= last; ++i) {
        if constexpr (V::kRate >= 0) update[i] *= rate[n];
        param[i] -= update[i];
      }
      if constexpr (V::kConditioned && V::kModulus) clamp_modulus(param[first], param[last], lows[n], highs[n]);
      else if constexpr (V::kConditioned) param[n] = clamp(param[n], lows[n], highs[n]);
      // As floats, d and 1 - d do not add up to 1, so d·e + (1 - d)·p would drift away from steady weights.
      for (int i = first; V::has(kAverage) && i <= last; ++i)
        average[i] = ema_take == 1 ? param[i] : fma(ema_take, param[i] - average[i], average[i]);
    }
    operands.store_all(x, Noise{this->noise.key});
  }

  // From the array in row k, or else all the same.
  template <int k, bool kLower, class Access, int N>
  static INLINE void find_bounds(char* const (&at)[V::kOperands], const T& same, T (&bounds)[N]) {
    if constexpr (k >= 0) load_bounds<PlainType<V, k>, typename V::Weight, kLower, Access>(at[k], bounds);
    else if constexpr (V::kConditioned)
      for (int i = 0; i < N; ++i) bounds[i] = same;
  }

  // Spreads element i of each state array into the rule's arguments.
  template <int N, class G, class... State>
  INLINE G call_rule(G grad, Values<N>& x, int i, State&... state) const {
    constexpr int next = kState + sizeof...(State);
    if constexpr (next < V::kScalars && V::kModulus && !V::is_halved(next)) {
      G z = {x[next][2 * i], x[next][2 * i + 1]};
      const G update = call_rule(grad, x, i, state..., z);
      x[next][2 * i] = z.re, x[next][2 * i + 1] = z.im;
      return update;
    } else if constexpr (next < V::kScalars) {
      return call_rule(grad, x, i, state..., x[next][i]);
    } else if constexpr (V::kReadsWeights) {
      return rule(grad, T(x[kParam][i]), state...);
    } else {
      return rule(grad, state...);
    }
  }
};

}  // namespace og
