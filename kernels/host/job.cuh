// What the CPU's runtime and a variant's loops, which are separate libraries, know of each other.
#pragma once
#include "../tables.cuh"

namespace og {

// A thread takes whole parts of an array, so no sum depends on the number of threads.
constexpr int64 kPart = 16384;
// The fewest elements that pay for starting a thread.
constexpr int64 kThreadShare = 1 << 18;

struct Job {
  const int64* addresses;  // a row for each operand
  const void* groups;      // Group<V>, which is alike in all variants of a rule
  Header header;

  // Every Group begins with its rate and the scale.
  INLINE double grad_scale() const { return static_cast<const Number*>(groups)[1].read(); }
};

struct Loops;

// The arrays of one variant, as optim_gpu/backends/native/__init__.py lists them.
struct Batch {
  const Loops* loops;
  const Slot* slots;
  const void* axes;
  int64 count;

  INLINE int64 parts() const { return slots[count - 1].first_part + slots[count - 1].parts; }
};

// `begin` is the first element of a part.
struct Loops {
  int64 task_size;
  int64 (*work)(const Job&, const Batch&, const Slot&);  // as a number of dense elements
  Squares (*measure)(const Job&, const Batch&, const Slot&, int64 begin);
  void (*prepare)(const Job&, const Batch&, void* tasks);
  void (*apply)(const Batch&, const void* task, int64 begin);
  bool following;  // Its only passes are prepare, and its own.
  // Each pair is null unless the rule has row or column state, or sums of its own.
  void (*sum_margins)(const Batch&, const void* task, int64 begin);
  void (*finish_margins)(const Batch&, const void* task);
  void (*sum_terms)(const Batch&, const void* task, int64 begin, Squares* sums);
  void (*adapt)(const Job&, void* task, const Squares* sums);
  // These are null unless the rule is proximal. The first then stands in for `apply`.
  void (*apply_and_tally)(const Batch&, const void* task, int64 begin, double* tally);
  void (*adapt_to_tally)(const Job&, double* tally);
};

}  // namespace og
