// The rows of the tables that optim_gpu/backends/tables.py and plan/settings.py fill.
// Every host-written field is 8 bytes.
#pragma once
#include "matrices.cuh"
#include "step.cuh"
#include "verdict.cuh"

namespace og {

// The address of an operand that is not there, as in optim_gpu/arrays/descriptors.py. 0 is an empty array's.
constexpr int64 kAbsent = -1;

// A number that the host gave, or that is read from a one-element array when the step runs.
struct Number {
  enum Kind : int64 { kValue, kFloat32, kFloat64, kInt32, kInt64 } kind;
  union {
    double value;
    char* address;
  };

  INLINE double read() const {
    switch (kind) {
      case kFloat32: return read_unaligned<float>(address);
      case kFloat64: return read_unaligned<double>(address);
      case kInt32: return read_unaligned<int>(address);
      case kInt64: return read_unaligned<int64>(address);
      default: return value;
    }
  }

  // The same for a count, which a double could not always hold.
  INLINE int64 read_count() const { return kind == kInt64 ? read_unaligned<int64>(address) : int64(read()); }

  INLINE void write_count(int64 count) const {
    if (kind == kFloat32) write_unaligned<float>(address, count);
    if (kind == kFloat64) write_unaligned<double>(address, count);
    if (kind == kInt32) write_unaligned<int>(address, count);
    if (kind == kInt64) write_unaligned<int64>(address, count);
  }
};

template <class V>
struct Group {
  Number lr, grad_scale;
  Number step;  // stands in for the counts, which a stateless call does not have
  typename V::Options options;
};

struct Count {
  enum : int64 { kRuleState = 1, kAverage = 2, kMoved = 4 };  // as in optim_gpu/backends/base.py
  int64 steps, used;
};

// torch keeps each parameter's count in a tensor of its own, which then stands in for Count::steps.
struct CountPlaces {
  Number steps;
  Number copy;  // is only written, unless it is a value
};

// The rows that a sparse gradient has in this step.
struct Selection {
  int64 size;           // in real numbers
  const char* indices;  // or the mask
  int64 stride;
  int64 item_size;  // negative for an unsigned type

  INLINE int64 index(int64 row) const {
    const char* at = indices + row * stride;
#ifdef __CUDACC__
    if (item_size == 8) return *reinterpret_cast<const int64*>(at);
    if (item_size == 4) return *reinterpret_cast<const int*>(at);
#else  // NumPy's may be misaligned.
    if (item_size == 8) return read_unaligned<int64>(at);
    if (item_size == 4) return read_unaligned<int>(at);
#endif
    int byte = item_size < 0 ? -item_size : item_size;
    if (item_size > 0 && at[byte - 1] & 0x80) return -1;
    uint64 value = 0;
    ROLLED while (byte--) value = value << 8 | (unsigned char)at[byte];
    return value;
  }
};

// A parameter's own numbers, from options that are given by key.
struct ByKey {
  double lr_mult, low, high, l1;
};

// What a step means for one parameter, whatever the rule. As Turn in optim_gpu/backends/base.py.
struct Turn {
  double lr, step, factor;
  double first, first_average, unmoved, skipped;  // flags
};

// What all launches of a step share.
struct Header {
  int64 params;
  Count* counts;  // null in a stateless call
  const CountPlaces* count_places;  // or null
  const ByKey* by_key;              // for each parameter; or null
  const Selection* selections;
  Squares* squares;  // for each parameter, and then their total; null if nothing is measured
  int64* parts_arrived;
  Squares* own_sums;         // for each parameter, those that the rule declares
  const Matrices* matrices;  // for each parameter, if the rule takes them so
  char* work;                // the room that those point into
  double* globals;           // the rule's state that the whole optimizer shares
  Turn* turns;               // with a transform: each parameter's, for its matrices
  double* handed;            // with a transform: for each matrix, what the rule's adapt() was given before it
  int64 combined;  // other programs' sums join these before anything follows from them
  Guard guard;
  // These start at zero, and the measure pass writes them.
  int64 arrays_arrived;
  Verdict verdict;
};

// One parameter of a launch. For rows, the size and the blocks are those of the most that fit.
struct Slot {
  int64 index, group, size;
  int64 first_chunk, first_part, parts;  // its blocks in the apply and the measure launch
  int64 first_axis, axes, selection;
  int64 identity;     // stands for the parameter in the noise
  int64 first_index;  // if the array is a shard of that parameter: where it begins

  template <class V>
  INLINE int64 size_now(const Header& header) const {
    return V::kAddressing == kRows ? header.selections[selection].size : size;
  }
};

// Axes run from the innermost outwards. Strides are in bytes. Rows are the last axis.
template <class V>
struct Axis {
  int64 extent, stride[V::kOperands];
};

// How a GPU's threads reach an array's elements. gpu/route.cuh finds it, and says what a run is.
struct alignas(16) Route {
  int64 in_runs;       // the number of elements in runs. The others are stepped one by one
  unsigned staged;     // a bit for each operand that passes through shared memory, or else is gathered
  unsigned char head;  // the elements before the first run
  bool transposed;     // a staged operand is adjacent along the second axis
  bool gapped;         // an operand that is not staged has gaps, or another order than the walk
  bool bytewise;       // some element is not aligned to its type
};

// A task's part for a rule that has sums, or takes its parameters as matrices.
template <class V, bool = V::kTerms || V::kHasMatrices>
struct Extras {
  bool stepped;  // even if it has no elements
  const Matrices* matrices;
  typename V::T* work;
  double* handed;
  double globals[V::kGlobals + !V::kGlobals];  // as they were before this step
};

template <class V>
struct Extras<V, false> {};

// All that a block needs to know about its array: prepare writes it and apply reads it.
template <class V>
struct alignas(16) Task {
  int64 size;  // in real numbers; 0 when the array sits this step out
  int first_chunk, first_axis;
  Route route;
  Step<V> step;
  char* address[V::kOperands];
  const Selection* rows;
  int axes;
  Extras<V> extras;

  // Tells the rule its sums. Those over all arrays also advance the shared state: each array's task works out the
  // same new values, from the same old ones and the first group's options.
  template <class... Numbers>
  INLINE void adapt(const Squares* sums, const typename V::Options& first, double* globals, Numbers&... numbers) {
    constexpr int n = sizeof...(Numbers);
    if constexpr (n < V::kTerms) {
      double sum = V::kNorms ? sums[n].norm().value() : sums[n].usual;
      if (!extras.stepped) return;
      if (V::kStage == kBeforeTransform) extras.handed[n] = sum;
      adapt(sums, first, globals, numbers..., sum);
    } else if constexpr (V::kStage == kAfterTransform) {
      step.rule.adapt_result(numbers...);
    } else if constexpr (n < V::kTerms + V::kGlobals) {
      double value = extras.globals[n - V::kTerms];
      if (V::kStage == kBeforeTransform) extras.handed[n] = value;
      adapt(sums, first, globals, numbers..., value);
      globals[n - V::kTerms] = value;
    } else if constexpr (V::kOverAll) {
      step.rule.adapt(first, numbers...);
    } else {
      step.rule.adapt(numbers...);
    }
  }

  // After a transform, repeats the call from before it, since finish() may read what that has set.
  template <class... Numbers>
  INLINE void adapt_again(const typename V::Options& first, Numbers&... numbers) {
    if constexpr (sizeof...(Numbers) < V::kEarlierTerms + V::kGlobals) {
      double value = extras.handed[sizeof...(Numbers)];
      adapt_again(first, numbers..., value);
    } else if constexpr (V::kEarlierOverAll) {
      step.rule.adapt(first, numbers...);
    } else {
      step.rule.adapt(numbers...);
    }
  }
};

// Ends a proximal rule's step: its adapt() gets the tally over all arrays, and advances the shared state.
template <class V, class... Numbers>
INLINE void adapt_to_tally(double* tally, const Group<V>* groups, const Header& header, Numbers&... numbers) {
  constexpr int n = sizeof...(Numbers);
  if constexpr (n < V::kTallied + V::kGlobals)
    adapt_to_tally(tally, groups, header, numbers..., n < V::kTallied ? tally[n] : header.globals[n - V::kTallied]);
  else if (!header.verdict.skipped && !header.guard.overflowed())
    V::Rule::adapt(groups[0].options, numbers...);
}

}  // namespace og
