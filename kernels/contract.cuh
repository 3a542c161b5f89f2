// Says in plain words where a user's struct does not fit its declaration.
#pragma once
#include "step.cuh"

namespace og {

template <class X>
X&& any();

// Whether the rule takes these arguments. The int makes the first form the preferred one.
template <class Rule, class... Arguments>
INLINE constexpr auto takes(int) -> decltype(any<const Rule>()(any<Arguments>()...), true) { return true; }
template <class Rule, class... Arguments>
INLINE constexpr bool takes(...) { return false; }

template <class Rule>
INLINE constexpr auto adapts(int) -> decltype(any<Rule>().adapt(0.0, 0.0), true) { return true; }
template <class Rule>
INLINE constexpr bool adapts(...) { return false; }

// Whether the rule takes its state, if operand kLocked of it cannot be written.
template <class V, int kLocked, class... State>
INLINE constexpr bool takes_state() {
  using T = typename V::T;
  constexpr int next = kState + sizeof...(State);
  if constexpr (next == V::kScalars && V::kReadsWeights) return takes<typename V::Rule, T, T, State...>(0);
  else if constexpr (next == V::kScalars) return takes<typename V::Rule, T, State...>(0);
  else if constexpr (next == kLocked) return takes_state<V, kLocked, State..., const T&>();
  else return takes_state<V, kLocked, State..., T&>();
}

template <class V, int k = kState>
INLINE constexpr bool writes_state() {
  if constexpr (k == V::kScalars) return true;
  else return !takes_state<V, k>() && writes_state<V, k + 1>();
}

// Never run. It has the compiler look at each of the rule's methods.
template <class V, class... Scalars>
INLINE void check_contract(Step<V>& step, const typename V::Options& options, Scalars&... scalars) {
  if constexpr (V::kScalars + sizeof...(Scalars) < Step<V>::kAverage) {
    double scalar = 0;
    check_contract(step, options, scalars..., scalar);
  } else {
    static_assert(sizeof step.rule <= kRuleBytes, "a rule's fields may take 256 bytes");
    static_assert(takes_state<V, -1>(), "operator() must be const, and take the gradient, the weight if "
                                        "reads_weights is on, and a T& for each state array");
    static_assert(writes_state<V>(), "operator() must take each state as T&, or its new value is lost");
    static_assert(!V::kTrial || adapts<typename V::Rule>(0),
                  "trial needs adapt(double weights_norm, double step_norm)");
    typename V::T x[V::kAverage + 1][1] = {};
    step.prepare(options, Tick{}, scalars...);
    if constexpr (takes_state<V, -1>()) step.call_rule(x[kGrad][0], x, 0);
    if constexpr (V::kTrial && adapts<typename V::Rule>(0)) step.rule.adapt(0.0, 0.0);
  }
}

}  // namespace og
