// One step on a few adjacent elements: load, condition the gradient, apply the rule, store.
//
// V is a variant, which optim_gpu/backends/source.py writes:
//   T, Grad, Update    the type of the weights and state, and those of the other two operands
//   Rule, Options      a struct from rules/, and the options that its prepare() reads
//   kOperands, has(k)  how many operands the rule can have, and which of them exist
//   kZeroGrad
#pragma once
#include "arithmetic.cuh"
#include "storage.cuh"

namespace og {

// The order of a step's arrays, as in optim_gpu/rule.py. The rule's state follows from kState on.
enum Operand { kGrad, kParam, kUpdate, kState };

template <class V>
INLINE constexpr int item_size(int operand) {
  return operand == kGrad     ? sizeof(typename V::Grad)
         : operand == kUpdate ? sizeof(typename V::Update)
                              : sizeof(typename V::T);
}

template <class V>
struct Step {
  using T = typename V::T;
  T sign, l2, decay;
  typename V::Rule rule;

  INLINE void prepare(const typename V::Options& options, Tick tick) {
    sign = options.maximize ? -1 : 1;
    l2 = options.decoupled_weight_decay ? 0 : options.weight_decay;
    decay = options.decoupled_weight_decay ? tick.lr * options.weight_decay : 0;
    rule.prepare(options, tick);
  }

  // Every load comes before the first store, so the update may overwrite the gradient.
  template <int N, class Access>
  INLINE void apply(char* const (&at)[V::kOperands]) const {
    T x[V::kOperands][N] = {};
    load<typename V::Grad, Access>(at[kGrad], x[kGrad]);
    for (int k = kParam; k < V::kOperands; ++k)
      if (V::has(k) && k != kUpdate) load<T, Access>(at[k], x[k]);

    for (int i = 0; i < N; ++i) {
      T grad = sign * x[kGrad][i], &param = x[kParam][i];
      // The tests keep an infinite weight from turning into NaN through a decay of 0.
      if (l2 != 0) grad = fma(l2, param, grad);
      if (decay != 0) param = fma(-decay, param, param);
      x[kUpdate][i] = call_rule(grad, x, i);
      param -= x[kUpdate][i];
    }

    for (int k = kParam; k < V::kOperands; ++k)
      if (V::has(k) && k != kUpdate) store<T, Access>(at[k], x[k]);
    if (V::has(kUpdate)) store<typename V::Update, Access>(at[kUpdate], x[kUpdate]);
    const T zeros[N] = {};
    if (V::kZeroGrad) store<typename V::Grad, Access>(at[kGrad], zeros);
  }

  // Spreads element i of each state array into the rule's arguments.
  template <int N, class... State>
  INLINE T call_rule(T grad, T (&x)[V::kOperands][N], int i, State&... state) const {
    constexpr int next = kState + sizeof...(State);
    if constexpr (next == V::kOperands) return rule(grad, state...);
    else return call_rule(grad, x, i, state..., x[next][i]);
  }
};

}  // namespace og
