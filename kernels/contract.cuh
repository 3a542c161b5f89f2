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

// Calls each of the rule's methods on the values in x, and leaves their results there.
template <class V, class Values, class... Scalars>
INLINE void try_methods(Task<V>& task, const typename V::Options& options, Values& x, Scalars&... scalars) {
  using T = typename V::T;
  if constexpr (V::kScalars + sizeof...(Scalars) < V::kAverage + V::kGlobals) {
    double scalar = 0.5;
    try_methods(task, options, x, scalars..., scalar);
  } else {
    Step<V>& step = task.step;
    static_assert(sizeof step.rule <= kRuleBytes, "a rule's fields may take 256 bytes");
    static_assert(takes_state<V, -1>(), "operator() must be const, and take the gradient, the weight if "
                                        "reads_weights is on, and a T& for each state array");
    static_assert(writes_state<V>(), "operator() must take each state as T&, or its new value is lost");
    static_assert(!V::kTrial || adapts<typename V::Rule>(0),
                  "trial needs adapt(double weights_norm, double step_norm)");
    T &grad = x[kGrad][0], &result = x[V::kAverage][0];
    step.prepare(options, Tick{0.5, 2, false, false, 1, 2, 16, 4, 4}, scalars...);
    double handed[V::kTerms + V::kEarlierTerms + V::kGlobals + 1];
    for (double& number : handed) number = 0.5;
    if constexpr (kHasTransform<V>) task.extras.handed = handed;
    if constexpr (V::kEarlierTerms > 0) task.adapt_again(options);
    if constexpr (kHasMargins<V>) result += step.rule.margin_term(grad);
    if constexpr (V::kRowStates != 0) update_margin<V::kRowStates>(step, grad, x);
    if constexpr (V::kColumnStates != 0) update_margin<V::kColumnStates>(step, grad, x);
    if constexpr (V::kTerms && !V::kTrial) {
      static_assert(kIs<decltype(step.call_terms(x, 0)), Terms<T, V::kTerms>>,
                    "terms() must return Terms<T, count>, with the count of its Sums");
      if constexpr (kIs<decltype(step.call_terms(x, 0)), Terms<T, V::kTerms>>)
        for (const T term : step.call_terms(x, 0).term) result += term;
    }
    if constexpr (V::kTerms && (!V::kTrial || adapts<typename V::Rule>(0))) {
      Squares sums[V::kTerms];
      double globals[V::kGlobals + 1] = {};
      for (Squares& sum : sums) sum = {0, 1, 0};
      for (double& before : task.extras.globals) before = 0.5;
      task.extras.stepped = true;
      task.adapt(sums, options, globals);
      for (const double after : globals) result += after;
    }
    if constexpr (V::kStage == kAfterTransform)
      result += call_with<V::kRowStates>([&](auto&... rows) { return step.rule.finish(T(grad), rows...); }, x, 0);
    else if constexpr (takes_state<V, -1>()) result += step.call_rule(grad, x, 0);
    if constexpr (V::kFollows)
      call_with<V::kArguments>([&](auto&... state) { step.rule.follow(T(grad), state...); }, x, 0);
  }
}

// Whether the rule's results are the same if its fields are zeros before prepare(), and if they are NaN.
template <class V>
INLINE bool sets_its_fields(const typename V::Options& options) {
  typename V::T x[2][V::kAverage + 1][1];
  for (int run = 0; run < 2; ++run) {
    Task<V> task = {};
    char* fields = reinterpret_cast<char*>(&task.step.rule);
    if (__is_trivial(typename V::Rule))  // Otherwise its fields may have initialisers.
      for (unsigned byte = 0; byte < sizeof task.step.rule; ++byte) fields[byte] = -run;
    for (int k = 0; k <= V::kAverage; ++k) x[run][k][0] = 0.5 + 0.03125 * k;
    try_methods(task, options, x[run]);
  }
  for (int k = 0; k <= V::kAverage; ++k)
    if (x[0][k][0] == x[0][k][0] && x[0][k][0] != x[1][k][0]) return false;
  return true;
}

}  // namespace og
