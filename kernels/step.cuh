// One step on a few adjacent elements: load, condition the gradient, apply the rule, constrain, store.
//
// V is a variant, which optim_gpu/backends/source.py writes:
//   T, Grad, Update    the type of the weights and state, and those of the other two operands
//   Rule, Options      a struct from rules/, and the options that its prepare() reads
//   kOperands, has(k)  how many operands the rule can have, and which of them exist
//   kScalars           the first operand that is one number. Those never "exist": only prepare sees them
//   kSingles, kDoubles a bit for each such operand, by its type
//   kReadsWeights, kOwnsDecay, kTrial   as the rule declares them
//   kConditioned       whether the step may scale, clip, bound or skip
//   kZeroGrad, kAddressing
#pragma once
#include "arithmetic.cuh"
#include "storage.cuh"

namespace og {

// The order of a step's arrays, as in optim_gpu/rule.py. The rule's state follows from kState on,
// and the weights' average comes last.
enum Operand { kGrad, kParam, kUpdate, kState };
enum Addressing { kDense, kStrided, kRows };
constexpr int kRuleBytes = 256;  // the most that a rule's struct may take

template <class V>
INLINE constexpr int item_size(int operand) {
  return operand == kGrad     ? sizeof(typename V::Grad)
         : operand == kUpdate ? sizeof(typename V::Update)
                              : sizeof(typename V::T);
}

template <class V>
struct Step {
  using T = typename V::T;
  static constexpr int kAverage = V::kOperands - 1;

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
      low = options.bounds[sizeof(T) == 4 ? 2 : 0];
      high = options.bounds[sizeof(T) == 4 ? 3 : 1];
    }
    if (V::has(kAverage)) ema_take = tick.first_average ? 1 : 1 - options.ema_decay;
  }

  template <int N, class Access>
  INLINE void apply(char* const (&at)[V::kOperands]) const {
    // Without a gradient to zero, prepare leaves a skipped array no elements at all.
    if (!(V::kConditioned && V::kZeroGrad && skipped)) advance<N, Access>(at);
    const T zeros[N] = {};
    if (V::kZeroGrad) store<typename V::Grad, Access>(at[kGrad], zeros);
  }

  // What the rule sees.
  template <int N, class Access>
  INLINE void take_in(char* const (&at)[V::kOperands], T (&x)[V::kOperands][N]) const {
    load<typename V::Grad, Access>(at[kGrad], x[kGrad]);
    for (int k = kParam; k < V::kOperands; ++k)
      if (V::has(k) && k != kUpdate) load<T, Access>(at[k], x[k]);

    T(&grad)[N] = x[kGrad], (&param)[N] = x[kParam];
    if (V::kConditioned)
      for (int i = 0; i < N; ++i) grad[i] = clamp(grad[i] * factor * second_factor, -clip_value, clip_value);
    else if (sign < 0)
      for (int i = 0; i < N; ++i) grad[i] = -grad[i];
    // A decay of 0 is left out, or it would turn an infinite weight into NaN.
    if (l2 != 0)
      for (int i = 0; i < N; ++i) grad[i] = fma(l2, param[i], grad[i]);
    if (decay != 0)
      for (int i = 0; i < N; ++i) param[i] = fma(-decay, param[i], param[i]);
  }

  // The weights and the step that they would take. Nothing is stored.
  template <int N, class Access>
  INLINE void try_out(char* const (&at)[V::kOperands], T* weights, T* update) const {
    T x[V::kOperands][N] = {};
    take_in<N, Access>(at, x);
    for (int i = 0; i < N; ++i) weights[i] = x[kParam][i], update[i] = call_rule(x[kGrad][i], x, i);
  }

  // Every load comes before the first store, so the update may overwrite the gradient.
  template <int N, class Access>
  INLINE void advance(char* const (&at)[V::kOperands]) const {
    T x[V::kOperands][N] = {};
    take_in<N, Access>(at, x);
    T(&grad)[N] = x[kGrad], (&param)[N] = x[kParam], (&update)[N] = x[kUpdate], (&average)[N] = x[kAverage];
    for (int i = 0; i < N; ++i) {
      update[i] = call_rule(grad[i], x, i);
      param[i] -= update[i];
      if (V::kConditioned) param[i] = clamp(param[i], low, high);
      // As floats, d and 1 - d do not add up to 1, so d·e + (1 - d)·p would drift away from steady weights.
      if (V::has(kAverage)) average[i] = ema_take == 1 ? param[i] : fma(ema_take, param[i] - average[i], average[i]);
    }

    for (int k = kParam; k < V::kOperands; ++k)
      if (V::has(k) && k != kUpdate) store<T, Access>(at[k], x[k]);
    if (V::has(kUpdate)) store<typename V::Update, Access>(at[kUpdate], update);
  }

  // Spreads element i of each state array into the rule's arguments.
  template <int N, class... State>
  INLINE T call_rule(T grad, T (&x)[V::kOperands][N], int i, State&... state) const {
    constexpr int next = kState + sizeof...(State);
    if constexpr (next < V::kScalars) return call_rule(grad, x, i, state..., x[next][i]);
    else if constexpr (V::kReadsWeights) return rule(grad, T(x[kParam][i]), state...);
    else return rule(grad, state...);
  }
};

}  // namespace og
