// A step's arrays, and the format in which each is loaded and stored.
//
// V is a variant, which optim_gpu/backends/assembly.py writes:
//   T                  the type that the rule computes in, and that of the weights' average
//   Grad, Param, Update, State, Remainder   the types in memory
//   kParamType         the place of the weights' type in REALS of optim_gpu/arrays/dtypes.py
//   Rule, Options      a struct from rules/, and the options that its prepare() reads
//   kOperands, has(k)  how many operands there are, and which of them have an element for each weight
//   kScalars, kAverage where the rule's scalars begin, and where the average stands after them
//   kSingles, kDoubles a bit for each scalar, by its type
//   kIndex             an operand at address 0, whose one-byte elements' addresses are their indices in C order.
//                      Drivers walk it like any other. It is -1 where nothing needs noise
//   kStochastic, kCoded                 whether the weights are so rounded, and whether the state is int8
//   kReadsWeights, kOwnsDecay, kTrial   as the rule declares them
//   kConditioned       whether the step may scale, clip, bound or skip
//   kZeroGrad, kAddressing
#pragma once
#include "storage.cuh"

namespace og {

// As in optim_gpu/rule.py. After the rule's arrays and scalars come the weights' average, their remainder, and the
// scales of each of the rule's arrays.
enum Operand { kGrad, kParam, kUpdate, kState };
enum Addressing { kDense, kStrided, kRows };

// It is 0 for what has no element for each weight, so that a driver leaves its address as it is.
template <class V>
INLINE constexpr int item_size(int k) {
  return !V::has(k)         ? k == V::kIndex
         : k == kGrad       ? sizeof(typename V::Grad)
         : k == kParam      ? sizeof(typename V::Param)
         : k == kUpdate     ? sizeof(typename V::Update)
         : k < V::kAverage  ? sizeof(typename V::State)
         : k == V::kAverage ? sizeof(typename V::T)
                            : sizeof(typename V::Remainder);
}

template <class V>
INLINE constexpr int narrowest(int k = 0) {
  if (k == V::kOperands) return 8;
  const int later = narrowest<V>(k + 1);
  return V::has(k) && item_size<V>(k) < later ? item_size<V>(k) : later;
}

// N adjacent elements of each operand. Only int8 state can have a `count` below N, with the rest in a buffer.
template <class V, int N, class Access>
struct Operands {
  using T = typename V::T;
  using Param = typename V::Param;
  using State = typename V::State;
  static constexpr int kRemainder = V::kAverage + 1, kScales = kRemainder + 1;

  char* const (&at)[V::kOperands];
  int count;

  INLINE uint64 index() const {
    if constexpr (V::kIndex < 0) return 0;
    else return reinterpret_cast<uint64>(at[V::kIndex]);
  }

  INLINE unsigned short* scales(int k) const {
    return reinterpret_cast<unsigned short*>(at[kScales + k - kState]) + index() / Code::kBlock;
  }

  INLINE void load_all(T (&x)[V::kAverage + 1][N]) const {
    UNROLL for (int k = kParam; k < V::kScalars; ++k)
      if (!V::has(k) && k != kUpdate)
        for (int i = 0; i < N; ++i) x[k][i] = 0;
    load<typename V::Grad, Access>(at[kGrad], x[kGrad]);
    if constexpr (V::has(kRemainder))
      load_compensated<Param, typename V::Remainder, Access>(at[kParam], at[kRemainder], x[kParam]);
    else if (V::has(kParam)) load<Param, Access>(at[kParam], x[kParam]);
    UNROLL for (int k = kState; k < V::kScalars; ++k) {
      if (!V::has(k)) continue;
      if constexpr (V::kCoded) load_coded<Access>(at[k], scales(k), x[k], count);
      else load<State, Access>(at[k], x[k]);
    }
    if (V::has(V::kAverage)) load<T, Access>(at[V::kAverage], x[V::kAverage]);
  }

  // The update comes last, so it may overwrite the gradient.
  INLINE void store_all(const T (&x)[V::kAverage + 1][N], Noise noise) const {
    const Dither dither = {noise, unsigned(index()), kParam};
    if constexpr (V::has(kRemainder))
      store_compensated<Param, typename V::Remainder, Access>(at[kParam], at[kRemainder], x[kParam], dither);
    else if constexpr (V::kStochastic) store_stochastic<Param, Access>(at[kParam], x[kParam], dither);
    else if (V::has(kParam)) store<Param, Access>(at[kParam], x[kParam]);
    UNROLL for (int k = kState; k < V::kScalars; ++k) {
      if (!V::has(k)) continue;
      if constexpr (V::kCoded) store_coded<Access>(at[k], scales(k), x[k], count, {noise, dither.index, k});
      else if constexpr (sizeof(State) == 2) store_stochastic<State, Access>(at[k], x[k], {noise, dither.index, k});
      else store<State, Access>(at[k], x[k]);
    }
    if (V::has(V::kAverage)) store<T, Access>(at[V::kAverage], x[V::kAverage]);
    if (V::has(kUpdate)) store<typename V::Update, Access>(at[kUpdate], x[kUpdate]);
  }
};

}  // namespace og
