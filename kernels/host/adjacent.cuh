// A CPU's innermost loops, over elements that are adjacent in every operand. They are written to be vectorised.
#pragma once
#include "../tables.cuh"

// Says that no turn of a loop depends on another.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace og {

// Element i joins sum i % kCount, which vectorises, and gives the same bits for any strides.
struct Lanes {
  static constexpr int kCount = 32;
  double tiny[kCount] = {}, usual[kCount] = {}, huge[kCount] = {};

  // Calls visit(lane, i) for element first + i.
  template <class Visit>
  static INLINE void deal(int64 first, int64 count, Visit visit) {
    for (int64 i = 0; i < count; ++i) {
      if ((first + i) % kCount == 0)
        for (; i + kCount <= count; i += kCount)
          for (int lane = 0; lane < kCount; ++lane) visit(lane, i + lane);
      if (i < count) visit((first + i) % kCount, i);
    }
  }

  template <class T>
  INLINE void add(int lane, T x) {
    Squares sum = {tiny[lane], usual[lane], huge[lane]};
    sum.add(x);
    tiny[lane] = sum.tiny, usual[lane] = sum.usual, huge[lane] = sum.huge;
  }

  INLINE Squares total() const {
    Squares sum = {};
    for (int lane = 0; lane < kCount; ++lane) sum.add(Squares{tiny[lane], usual[lane], huge[lane]});
    return sum;
  }
};

// Element i of adjacent operands. Only 32 bits of its index in C order count, and a loop is quicker with no more.
template <class V>
INLINE void locate(char* (&at)[V::kOperands], char* const* start, int64 i, unsigned index) {
  for (int k = 0; k < V::kOperands; ++k) at[k] = start[k] + i * item_size<V>(k);
  if constexpr (V::kIndex >= 0) at[V::kIndex] = reinterpret_cast<char*>(uint64(index));
}

template <class V>
INLINE void add_term(Lanes& lanes, int lane, typename V::T term) {
  if (V::kNorms) lanes.add(lane, term);
  else lanes.usual[lane] += term;
}

// Adds the rule's terms for `count` elements, of which the first is number `first` in the walk.
template <class V, class Margins = NoMargins>
INLINE void add_adjacent(const Step<V>& scalars, char* const* from, int64 first, int64 count, Lanes (&lanes)[V::kTerms],
                         const Margins& given = {}) {
  const Step<V> step = scalars;
  const Margins margins = given;
  char* start[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = from[k];
  const auto terms_of = [&](int64 i) OG_INLINED {
    char* at[V::kOperands];
    locate<V>(at, start, i, 0);
    Terms<typename V::T, V::kTerms> terms[1];
    step.template find_terms<1, Unaligned>(at, terms, 1, margins.from(i));
    return terms[0];
  };
  // Cheap terms are added while the next ones load. Roots and quotients are quicker in a loop of their own.
  if constexpr (!V::kTrial && kIs<Margins, NoMargins>) {
    Lanes::deal(first, count, [&](int lane, int64 i) OG_INLINED {
      const auto terms = terms_of(i);
      UNROLL for (int n = 0; n < V::kTerms; ++n) add_term<V>(lanes[n], lane, terms.term[n]);
    });
  } else {
    constexpr int kRoom = 256;
    for (int64 done = 0; done < count; done += kRoom) {
      const int64 length = minimum(count - done, int64(kRoom));
      typename V::T found[V::kTerms][kRoom];
      for (int64 i = 0; i < length; ++i) {
        const auto terms = terms_of(done + i);
        UNROLL for (int n = 0; n < V::kTerms; ++n) found[n][i] = terms.term[n];
      }
      UNROLL for (int n = 0; n < V::kTerms; ++n)
        Lanes::deal(first + done, length,
                    [&](int lane, int64 i) OG_INLINED { add_term<V>(lanes[n], lane, found[n][i]); });
    }
  }
}

// Steps N elements at a time, from `first` on while so many are left. Operands are disjoint, or else the update is
// exactly the gradient, so no element depends on another.
template <int N, class V, class Margins>
INLINE void apply_by(const Step<V>& step, char* const* start, int64 first, int64 count, unsigned index_stride,
                     const Margins& margins) {
  unsigned index = uint64(start[V::kOperands - 1]) + first * index_stride;
  INDEPENDENT for (int64 i = first; i <= count - N; i += N, index += N * index_stride) {
    char* at[V::kOperands];
    locate<V>(at, start, i, index);
    step.template apply<N, Unaligned>(at, N, index_stride, margins.from(i));
  }
}

// Fewer leave a compiler's loops too short, and with more, GCC's AVX-512 code is slower.
#if defined(__AVX512F__) && !defined(__clang__)
constexpr int kFloat16sAtOnce = 64;
#else
constexpr int kFloat16sAtOnce = 128;
#endif

// Every layout comes to this one function, which keeps a build short.
template <class V, class Margins = NoMargins>
__attribute__((noinline)) void apply_adjacent(const Step<V>& scalars, char* const* from, int64 count,
                                              unsigned index_stride, const Margins& given = {}) {
  const Step<V> step = scalars;
  const Margins margins = given;
  char* start[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = from[k];
  if (step.sits_out()) {
    if (V::kZeroGrad) __builtin_memset(start[kGrad], 0, count * item_size<V>(kGrad));
    return;
  }
  // formats/convert.cuh is quickest on many float16s, and on pairs of bfloat16s.
  constexpr int N = V::kHasFloat16 && kConverted ? kFloat16sAtOnce : V::kAllBFloat16 ? 2 : kParts<V>;
  apply_by<N>(step, start, 0, count, index_stride, margins);
  if constexpr (N > kParts<V>) apply_by<kParts<V>>(step, start, count - count % N, count, index_stride, margins);
}

// A proximal rule's tally, spread over lanes so that its loop vectorises.
template <class V>
struct TallyLanes {
  static constexpr int kCount = 64;
  typename V::T number[V::kTallied][kCount] = {};

  // As apply_adjacent.
  __attribute__((noinline)) void apply(const Step<V>& scalars, char* const* from, int64 count, unsigned index_stride) {
    constexpr int N = kParts<V>;
    const Step<V> step = scalars;
    char* start[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) start[k] = from[k];
    if (step.sits_out()) return void(__builtin_memset(start[kGrad], 0, count * item_size<V>(kGrad)));
    for (int64 first = 0; first < count; first += kCount * N) {
      const int64 lanes = minimum((count - first) / N, int64(kCount));
      unsigned index = uint64(start[V::kOperands - 1]) + first * index_stride;
      INDEPENDENT for (int64 lane = 0; lane < lanes; ++lane, index += N * index_stride) {
        char* at[V::kOperands];
        locate<V>(at, start, first + lane * N, index);
        const TallyOf<V> own = step.template apply<N, Unaligned>(at, N, index_stride);
        UNROLL for (int n = 0; n < V::kTallied; ++n) number[n][lane] = joined(n, number[n][lane], own.number[n]);
      }
    }
  }

  INLINE void total(double* tally) {
    UNROLL for (int n = 0; n < V::kTallied; ++n) {
      UNROLL for (int half = kCount / 2; half; half /= 2)
        ROLLED for (int i = 0; i < half; ++i) number[n][i] = joined(n, number[n][i], number[n][half + i]);
      tally[n] = number[n][0];
    }
  }
};

}  // namespace og
