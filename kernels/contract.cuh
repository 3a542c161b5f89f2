// Says in plain words where a user's struct does not fit its declaration.
#pragma once
#include "margins.cuh"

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
template <class V, int kLocked, int k = kState, class... State>
INLINE constexpr bool takes_state() {
  using T = typename V::T;
  constexpr bool done = k == V::kScalars + V::kRowMean;
  if constexpr (done && V::kReadsWeights) return takes<typename V::Rule, T, T, State...>(0);
  else if constexpr (done) return takes<typename V::Rule, T, State...>(0);
  else if constexpr (k < V::kScalars && !(V::kArguments >> k & 1)) return takes_state<V, kLocked, k + 1, State...>();
  else if constexpr (k == kLocked) return takes_state<V, kLocked, k + 1, State..., const T&>();
  else return takes_state<V, kLocked, k + 1, State..., T&>();
}

template <class V, int k = kState>
INLINE constexpr bool writes_state() {
  if constexpr (k == V::kScalars) return true;
  else if constexpr (!(V::kArguments >> k & 1) || is_margin<V>(k)) return writes_state<V, k + 1>();
  else return !takes_state<V, k>() && writes_state<V, k + 1>();
}

// Never run. It has the compiler look at each of the rule's methods.
template <class V, class... Scalars>
INLINE void check_contract(Task<V>& task, const typename V::Options& options, Scalars&... scalars) {
  if constexpr (V::kScalars + sizeof...(Scalars) < V::kAverage + V::kGlobals) {
    double scalar = 0;
    check_contract(task, options, scalars..., scalar);
  } else {
    Step<V>& step = task.step;
    static_assert(sizeof step.rule <= kRuleBytes, "a rule's fields may take 256 bytes");
    static_assert(takes_state<V, -1>(), "operator() must be const, and take the gradient, the weight if "
                                        "reads_weights is on, and a T& for each state array");
    static_assert(writes_state<V>(), "operator() must take each state as T&, or its new value is lost");
    static_assert(!V::kTrial || adapts<typename V::Rule>(0),
                  "trial needs adapt(double weights_norm, double step_norm)");
    typename V::T x[V::kAverage + 1][1] = {};
    step.prepare(options, Tick{}, scalars...);
    if constexpr (takes_state<V, -1>()) step.call_rule(x[kGrad][0], x, 0);
    if constexpr (V::kTerms && (!V::kTrial || adapts<typename V::Rule>(0))) task.adapt(nullptr, options, nullptr);
    if constexpr (V::kTerms && !V::kTrial)
      static_assert(kIs<decltype(step.call_terms(x, 0)), Terms<typename V::T, V::kTerms>>,
                    "terms() must return Terms<T, count>, with the count of its Sums");
    if constexpr (V::kFollows) call_with<V::kArguments>([&](auto&... all) { step.rule.follow(x[0][0], all...); }, x, 0);
    if constexpr (V::kStage != kWholeStep) step.rule.finish(x[kUpdate][0]);
    if constexpr (kHasMargins<V>) step.rule.margin_term(x[kGrad][0]);
    if constexpr (V::kRowStates != 0) update_margin<V::kRowStates>(step, x[kGrad][0], x);
    if constexpr (V::kColumnStates != 0) update_margin<V::kColumnStates>(step, x[kGrad][0], x);
  }
}

}  // namespace og
