// One step on a few adjacent elements: load, condition the gradient, apply the rule, constrain, store.
#pragma once
#include "bounds.cuh"
#include "modulus.cuh"
#include "operands.cuh"
#include "tally.cuh"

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

template <class T, bool kNeeded>
struct MaybeL1 {
  T l1;
};

template <class T>
struct MaybeL1<T, false> {};

// Stands for the row and column state of some elements, where a rule has none. The drivers have the others.
struct NoMargins {
  INLINE NoMargins from(int64) const { return {}; }
  template <class Values>
  INLINE void fill(Values&) const {}
};

// Until the step takes its place, this row of an element's values holds the mean of its matrix's row state.
constexpr int kMean = kUpdate;

// Calls call(arguments..., x[k][i]...) for the rows k that have a bit in kWanted.
template <unsigned kWanted, int k = 0, class Call, class Values, class... Arguments>
INLINE auto call_with(Call call, Values& x, int i, Arguments&... arguments) {
  if constexpr (kWanted >> k == 0) return call(arguments...);
  else if constexpr (kWanted >> k & 1) return call_with<kWanted, k + 1>(call, x, i, arguments..., x[k][i]);
  else return call_with<kWanted, k + 1>(call, x, i, arguments...);
}

template <class V>
struct Step : MaybeNoise<(V::kIndex >= 0)>, MaybeL1<typename V::T, (V::kTallied > 0)> {
  using T = typename V::T;
  static constexpr int kAverage = V::kAverage;
  template <int N>
  using Values = T[kAverage + 1][N];

  T sign, l2, decay;
  typename V::Rule rule;
  T factor, second_factor, clip_value, low, high;  // if conditioned
  T ema_take;                                      // if there is an average
  T unmoved;  // 1 until a step could move the weights, and so long their copies are taken anew
  bool skipped;

  template <class... Scalars>
  INLINE void prepare(const typename V::Options& options, Tick tick, Scalars&... scalars) {
    sign = options.maximize ? -1 : 1;
    l2 = V::kOwnsDecay || options.decoupled_weight_decay ? 0 : options.weight_decay;
    decay = !V::kOwnsDecay && options.decoupled_weight_decay ? tick.lr * options.weight_decay : 0;
    rule.prepare(options, tick, scalars...);
    if constexpr (V::kTallied > 0) this->l1 = options.l1;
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

  // Without a gradient to zero, prepare leaves a skipped array no elements at all.
  INLINE bool sits_out() const { return V::kConditioned && V::kZeroGrad && skipped; }

  template <int N, class Access, class Margins = NoMargins>
  INLINE TallyOf<V> apply(char* const (&at)[V::kOperands], int count = N, unsigned index_stride = 1,
                          const Margins& margins = {}) const {
    TallyOf<V> tally = {};
    if (!sits_out()) advance(Operands<V, N, Access>{at, count, index_stride}, margins, tally);
    const T zeros[N] = {};
    if constexpr (V::kZeroGrad) store<typename V::Grad, Access>(at[kGrad], zeros);
    return tally;
  }

  // Loads the rows that have a bit in kWanted, and brings the gradient through the shared options.
  template <unsigned kWanted, int N, class Access>
  INLINE void take_in(Operands<V, N, Access> operands, Values<N>& x) const {
    operands.template load_all<kWanted | 1u << kGrad>(x);
    if (V::kStage == kAfterTransform) return;  // That is the transform's result.
    if constexpr (V::has(kParam) && !(kWanted >> kParam & 1))
      if (!V::kOwnsDecay && l2 != 0) operands.template load_one<kParam>(x);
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
    if (!V::kOwnsDecay && l2 != 0)
      for (int i = 0; i < N; ++i) grad[i] = fma(l2, param[i], grad[i]);
  }

  // The decoupled decay, unless that waits for the step. It also loads each element's factor, if there are any.
  template <int N, class Access>
  INLINE void decay_weights(Operands<V, N, Access> operands, T (&param)[N], T (&rate)[N / kParts<V>]) const {
    if constexpr (V::kRate >= 0) load<PlainType<V, V::kRate>, Access>(operands.at[V::kRate], rate);
    if (!V::kOwnsDecay && !V::kCautious && decay != 0)
      for (int i = 0; i < N; ++i) param[i] = decayed(param[i], rate[i / kParts<V>]);
  }

  INLINE T decayed(T weight, const T& rate) const { return fma(V::kRate < 0 ? -decay : -decay * rate, weight, weight); }

  // What each element adds to the means of its row and its column.
  template <int N, class Access>
  INLINE void find_margin_terms(char* const (&at)[V::kOperands], T* terms) const {
    Values<N> x;
    take_in<0>(Operands<V, N, Access>{at, N}, x);
    for (int i = 0; i < N; ++i) terms[i] = rule.margin_term(x[kGrad][i]);
  }

  // What each element adds to the rule's sums. For a trial, that is the weight and the step that it would take.
  template <int N, class Access, class Margins = NoMargins>
  INLINE void find_terms(char* const (&at)[V::kOperands], Terms<T, V::kTerms + !V::kTerms> (&terms)[N], int count = N,
                         const Margins& margins = {}) const {
    const Operands<V, N, Access> operands = {at, count};
    Values<N> x;
    take_in<V::kSummed | (V::kSummed & V::kCopies ? 1u << kParam : 0)>(operands, x);
    take_copies<V::kSummed>(x);
    margins.fill(x);
    if constexpr (V::kTrial) {
      T rate[N];
      decay_weights(operands, x[kParam], rate);
      for (int i = 0; i < N; ++i) terms[i] = {x[kParam][i], call_rule(x[kGrad][i], x, i)};
    } else {
      for (int i = 0; i < N; ++i) terms[i] = call_terms(x, i);
    }
  }

  template <int N, class Access, class Margins>
  INLINE void advance(Operands<V, N, Access> operands, const Margins& margins, TallyOf<V>& tally) const {
    Values<N> x;
    if constexpr (V::kStage == kFollowing) operands.template load_all<V::kRead>(x);
    else take_in<V::kRead>(operands, x);
    take_copies<V::kRead>(x);
    if constexpr (kUnreadCopies<V> != 0)
      if (unmoved) operands.store_unread_copies(x[kParam]);
    margins.fill(x);
    if constexpr (V::kStage == kFollowing) for (int n = 0; n < N / kParts<V>; ++n) follow_weight(x, n);
    else if constexpr (V::kTallied > 0) move_proximally(operands, x, tally);
    else if constexpr (V::kStage != kBeforeTransform) move_weights(operands, x);
    else for (int i = 0; i < N; ++i) x[kUpdate][i] = call_rule(x[kGrad][i], x, i);
    operands.store_all(x, Noise{this->noise.key});
  }

  // For the copies among the rows that have a bit in kLoaded.
  template <unsigned kLoaded, int N>
  INLINE void take_copies(Values<N>& x) const {
    UNROLL for (int k = kState; k <= kAverage; ++k)
      for (int i = 0; (V::kCopies & kLoaded) >> k & 1 && i < N; ++i) x[k][i] = either(unmoved != 0, x[kParam][i], x[k][i]);
  }

  template <int N, class Access>
  INLINE void move_weights(Operands<V, N, Access> operands, Values<N>& x) const {
    constexpr int kNumbers = N / kParts<V>;
    T(&grad)[N] = x[kGrad], (&param)[N] = x[kParam], (&update)[N] = x[kUpdate];
    T rate[kNumbers], lows[kNumbers], highs[kNumbers];
    decay_weights(operands, param, rate);
    find_bounds<V::kLow, true, Access>(operands.at, low, lows);
    find_bounds<V::kHigh, false, Access>(operands.at, high, highs);
    for (int n = 0; n < kNumbers; ++n) {
      const int first = n * kParts<V>, last = first + kParts<V> - 1;
      if constexpr (V::kTakesComplex) {
        const Complex<T> z = call_rule(Complex<T>{grad[first], grad[last]}, x, n);
        update[first] = z.re, update[last] = z.im;
      } else if constexpr (V::kModulus) {
        update[first] = call_rule(grad[first], x, first), update[last] = call_rule(grad[last], x, last);
      } else if constexpr (V::kStage == kAfterTransform) {
        const auto finish = [&](auto&... rows) OG_INLINED { return rule.finish(T(grad[n]), rows...); };
        update[n] = call_with<V::kRowStates>(finish, x, n);
      } else {
        if constexpr (V::kConditioned && V::kStopsAtBounds) {
          const bool below = (grad[n] > 0) & (param[n] <= lows[n]), above = (grad[n] < 0) & (param[n] >= highs[n]);
          grad[n] = either(below | above, T(0), grad[n]);
        }
        update[n] = call_rule(grad[n], x, n);
      }
      const bool outwards = V::kModulus ? fma(update[first], param[first], update[last] * param[last]) < 0
                                        : are_opposed(update[n], param[n]);
      for (int i = first; i <= last; ++i) {
        if constexpr (V::kCautious) param[i] = either(outwards | (decay == 0), param[i], decayed(param[i], rate[n]));
        if constexpr (V::kRate >= 0) update[i] *= rate[n];
        const T given = update[i];
        if constexpr (V::kSetsWeights) update[i] = param[i] - given, param[i] = given;
        else param[i] -= given;
      }
      if constexpr (V::kConditioned && V::kModulus) clamp_modulus(param[first], param[last], lows[n], highs[n]);
      else if constexpr (V::kConditioned) param[n] = clamp(param[n], lows[n], highs[n]);
      follow_weight(x, n);
    }
  }

  // A proximal rule applies l1 and the bounds itself, and returns the new weight.
  template <int N, class Access>
  INLINE void move_proximally(Operands<V, N, Access> operands, Values<N>& x, TallyOf<V>& tally) const {
    constexpr int kNumbers = N / kParts<V>;
    T(&grad)[N] = x[kGrad], (&param)[N] = x[kParam], l1s[kNumbers], lows[kNumbers], highs[kNumbers];
    if constexpr (V::kL1 >= 0) load<PlainType<V, V::kL1>, Access>(operands.at[V::kL1], l1s);
    find_bounds<V::kLow, true, Access>(operands.at, low, lows);
    find_bounds<V::kHigh, false, Access>(operands.at, high, highs);
    for (int n = 0; n < kNumbers; ++n) {
      Penalty<T> penalty = {V::kL1 >= 0 ? l1s[n] : this->l1, -infinity<T>(), infinity<T>()};
      if constexpr (V::kConditioned) penalty.low = lows[n], penalty.high = highs[n];
      TallyOf<V> own;
      if constexpr (V::kTakesComplex) {
        const Complex<T> z = call_rule(Complex<T>{grad[2 * n], grad[2 * n + 1]}, x, n, penalty, own);
        param[2 * n] = z.re, param[2 * n + 1] = z.im;
      } else {
        param[n] = call_rule(grad[n], x, n, penalty, own);
      }
      if (n == 0) tally = own;
      else tally.join(own);
      follow_weight(x, n);
    }
  }

  // Advances the averages of the weight with the number n.
  template <int N>
  INLINE void follow_weight(Values<N>& x, int n) const {
    T(&param)[N] = x[kParam], (&average)[N] = x[kAverage];
    if constexpr (V::kFollows && V::kAddressing != kRows)
      call_with<V::kArguments>([&](auto&... state) OG_INLINED { rule.follow(T(param[n]), state...); }, x, n);
    // As floats, d and 1 - d do not add up to 1, so d·e + (1 - d)·p would drift away from steady weights.
    for (int i = n * kParts<V>; V::has(kAverage) && i < (n + 1) * kParts<V>; ++i)
      average[i] = ema_take == 1 ? param[i] : fma(ema_take, param[i] - average[i], average[i]);
  }

  // From the array in row k, or else all the same.
  template <int k, bool kLower, class Access, int N>
  static INLINE void find_bounds(char* const (&at)[V::kOperands], const T& same, T (&bounds)[N]) {
    if constexpr (k >= 0) load_bounds<PlainType<V, k>, typename V::Weight, kLower, Access>(at[k], bounds);
    else if constexpr (V::kConditioned)
      for (int i = 0; i < N; ++i) bounds[i] = same;
  }

  // Spreads element i of each state array, from row k on, into the rule's arguments.
  template <int k = kState, int N, class G, class... State>
  INLINE G call_rule(G grad, Values<N>& x, int i, State&... state) const {
    if constexpr (k < V::kScalars && !(V::kArguments >> k & 1)) {
      return call_rule<k + 1>(grad, x, i, state...);
    } else if constexpr (k < V::kScalars && V::kTakesComplex && !V::is_halved(k)) {
      G z = {x[k][2 * i], x[k][2 * i + 1]};
      const G update = call_rule<k + 1>(grad, x, i, state..., z);
      x[k][2 * i] = z.re, x[k][2 * i + 1] = z.im;
      return update;
    } else if constexpr (k < V::kScalars + V::kRowMean) {
      return call_rule<k + 1>(grad, x, i, state..., x[k < V::kScalars ? k : kMean][i]);
    } else if constexpr (V::kReadsWeights && V::kTakesComplex) {
      return rule(grad, G{x[kParam][2 * i], x[kParam][2 * i + 1]}, state...);
    } else if constexpr (V::kReadsWeights) {
      return rule(grad, T(x[kParam][i]), state...);
    } else {
      return rule(grad, state...);
    }
  }

  template <int N>
  INLINE auto call_terms(Values<N>& x, int i) const {
    return call_with<V::kSummed>([&](auto&... read) OG_INLINED {
      if constexpr (V::kStage == kAfterTransform) return rule.result_terms(T(x[kGrad][i]), read...);
      else if constexpr (V::kRowMean) return rule.terms(T(x[kGrad][i]), read..., x[kMean][i]);
      else return rule.terms(T(x[kGrad][i]), read...);
    }, x, i);
  }
};

}  // namespace og
