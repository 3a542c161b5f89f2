// Loads and stores a step's arrays, each in its format.
//
// V is a variant, which optim_gpu/backends/assembly.py writes from the table in optim_gpu/plan/operands.py:
//   T, Grad, Weight    the type that the rule computes in, and the gradient's and the weights' in memory
//   Rule, Options      a struct from rules/, and the options that its prepare() reads
//   kOperands          the table's rows. For row k:
//     Format<k>        a struct from formats/
//     size(k)          the bytes of one number, or 0 if it is absent
//     has(k)           whether it exists, and has an element for each weight
//     is_addressed(k)  whether it exists, and the pass over the elements needs its address
//     is_halved(k)     whether it has one real number for each complex weight, under kModulus
//     companion(k)     the row of its format's second array, or k if there is none
//   kRead, kWritten    a bit for each row that the apply pass reads, and writes
//   kCopies            the same for the states that start as the weights
//   kArguments, kSummed   the same for the states that operator() takes, and for what terms() takes after the gradient
//   kRowStates, kColumnStates   the same for the states in matrices.cuh. With kRowMean, row kMeanOf has a mean too
//   kUsed              the bits that a step sets in Count::used
//   kScalars, kAverage the rows at which the rule's scalars begin and end. The second is the weights' average
//   kRate, kLow, kHigh, kL1, kMask   the rows of arrays for lr_mult, the bounds, l1 and a mask, or -1
//   kModulus           whether the two parts of a complex number are clipped and bounded together
//   kTakesComplex      whether the rule then takes them together too, and not one after the other
//   kIndex             a last row at address 0, whose one-byte elements' addresses are their indices in C order.
//                      Drivers walk it like any other. It is -1 where nothing needs noise
//   kParamType         the place of the weights' type in REALS of optim_gpu/arrays/dtypes.py
//   kScaled            whether some format has scales, so that kPerScale elements are stepped together
//   kReadsWeights, kSetsWeights, kFollows, kOwnsDecay, kStopsAtBounds, kTrial, kHasMatrices   as the rule declares them
//   kTerms, kNorms, kOverAll   how many sums the rule has; whether they are norms; and whether of all arrays together
//   kTallied           how many numbers a proximal rule's step tallies. It is 0 for any other rule
//   kGlobals           the number of the rule's states that the whole optimizer shares
//   kStage             which part of a step the apply pass takes
//   kEarlierTerms, kEarlierOverAll   after a transform: kTerms and kOverAll of the stage before it
//   kCautious          whether decoupled decay spares the weights that the step moves away from 0
//   kConditioned       whether the step may scale, clip, bound or skip
//   kHasFloat16, kAllBFloat16   of the rows that has(k)
//   kZeroGrad, kAddressing
#pragma once
#include "formats/plain.cuh"

namespace og {

enum Operand { kGrad, kParam, kUpdate, kState };  // the first rows of every table
enum Addressing { kDense, kStrided, kRows };
// A rule's transform comes between two steps of its own. The first leaves the rule's result in kUpdate. The second takes
// the transform's result as kGrad, and moves the weights.
// A step on some rows leaves the averages to a pass that is kFollowing, since those advance for all rows.
enum Part { kWholeStep, kBeforeTransform, kAfterTransform, kFollowing };

template <class V>
constexpr bool kHasTransform = V::kStage == kBeforeTransform || V::kStage == kAfterTransform;

template <int k, class First, class... Rest>
struct Nth : Nth<k - 1, Rest...> {};
template <class First, class... Rest>
struct Nth<0, First, Rest...> : First {};

// The type in memory of an operand in the plain format.
template <class V, int k>
using PlainType = typename V::template Format<k>::Type;

// The real numbers that are stepped as one.
template <class V>
constexpr int kParts = V::kModulus ? 2 : 1;

// The copies of the weights that only the rule's sums read. The apply pass writes them only while they are taken anew.
template <class V>
constexpr unsigned kUnreadCopies = V::kCopies & V::kWritten & ~V::kRead;

// The bytes that go with each of the weights' real numbers. It is 0 for what has no element for each weight, so that
// a driver leaves its address as it is.
template <class V>
INLINE constexpr int item_size(int k) {
  return V::has(k) ? V::size(k) >> V::is_halved(k) : k == V::kIndex;
}

// N adjacent real numbers of each operand, or half as many of a halved one. With scales,
// those from `count` on do not exist, and lie in a buffer.
template <class V, int N, class Access>
struct Operands {
  using Values = typename V::T[V::kAverage + 1][N];

  char* const (&at)[V::kOperands];
  int count;
  unsigned index_stride = 1;  // how far apart they are in C order

  INLINE uint64 index() const {
    if constexpr (V::kIndex < 0) return 0;
    else return reinterpret_cast<uint64>(at[V::kIndex]);
  }

  template <int k>
  INLINE Place place() const { return {at[k], at[V::companion(k)], index(), count}; }

  // The rows that have a bit in kWanted, from k on. Any other operand reads as zero.
  template <unsigned kWanted, int k = kGrad>
  INLINE void load_all(Values& x) const {
    if constexpr (V::has(k) && kWanted >> k & 1) load_one<k>(x);
    else if constexpr (k != kUpdate && k < V::kScalars)
      for (int i = 0; i < N; ++i) x[k][i] = 0;
    if constexpr (k < V::kAverage) load_all<kWanted, k + 1>(x);
  }

  template <int k>
  INLINE void load_one(Values& x) const {
    if constexpr (V::kModulus) load_parts<k>(x[k]);
    else V::template Format<k>::template decode<Access>(place<k>(), x[k]);
  }

  INLINE void store_all(const Values& x, Noise noise) const {
    unsigned hashes[N];
    for (int i = 0; V::kIndex >= 0 && i < N; ++i) hashes[i] = noise.hash(unsigned(index()) + i * index_stride);
    store_from<kParam>(x, hashes);
  }

  // The update comes last, so it may overwrite the gradient.
  template <int k>
  INLINE void store_from(const Values& x, const unsigned* hashes) const {
    if constexpr (k != kUpdate) store_one<k>(x, hashes);
    if constexpr (k < V::kAverage) store_from<k + 1>(x, hashes);
    else store_one<kUpdate>(x, hashes);
  }

  template <int k>
  INLINE void store_one(const Values& x, const unsigned* hashes) const {
    if constexpr (!(V::has(k) && (V::kWritten & ~kUnreadCopies<V>) >> k & 1)) return;
    else if constexpr (V::kModulus) store_parts<k>(x[k]);
    else V::template Format<k>::template encode<Access>(place<k>(), x[k], {hashes, k});
  }

  template <int k = kState>
  INLINE void store_unread_copies(const typename V::T (&weights)[N]) const {
    if constexpr (kUnreadCopies<V> >> k & 1) store<PlainType<V, k>, Access>(at[k], weights);
    if constexpr (k < V::kAverage) store_unread_copies<k + 1>(weights);
  }

  // Under kModulus. Complex numbers have only the plain format.
  template <int k>
  INLINE void load_parts(typename V::T (&values)[N]) const {
    typename V::T parts[N >> V::is_halved(k)];
    load<PlainType<V, k>, Access>(at[k], parts);
    for (int i = 0; i < N >> V::is_halved(k); ++i) values[i] = parts[i];
  }

  template <int k>
  INLINE void store_parts(const typename V::T (&values)[N]) const {
    typename V::T parts[N >> V::is_halved(k)];
    for (int i = 0; i < N >> V::is_halved(k); ++i) parts[i] = values[i];
    store<PlainType<V, k>, Access>(at[k], parts);
  }
};

}  // namespace og
