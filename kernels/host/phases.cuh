// A step on a CPU: measure, prepare, trial and apply, over the loops of any variants.
#pragma once
#include "job.cuh"
#include "threads.cuh"

namespace og {

// All that is fixed about a step. `count` batches follow it.
struct Program {
  Header header;
  int64 measured, count;

  const Batch* begin() const { return reinterpret_cast<const Batch*>(this + 1); }
  const Batch* end() const { return begin() + count; }
};

// Calls visit(slot's number, part's number) for every part of a batch.
template <class Visit>
void for_each_part(const Job& job, const Batch& batch, int64 threads, bool flush, Visit visit) {
  int64 elements = 0;
  for (int64 i = 0; threads > 1 && i < batch.count; ++i) elements += batch.loops->size(job, batch.slots[i]);
  const int64 worthwhile = elements / kThreadShare;
  in_parallel(threads < worthwhile ? threads : worthwhile, batch.parts(), flush, [&](int64 part, int64 end) {
    int64 i = 0;
    for (int64 beyond = batch.count; beyond - i > 1;) {
      const int64 middle = (i + beyond) / 2;
      (batch.slots[middle].first_part <= part ? i : beyond) = middle;
    }
    for (; part < end; ++part) {
      if (part == batch.slots[i].first_part + batch.slots[i].parts) ++i;
      visit(i, part);
    }
  });
}

// Leaves each array's sum and the verdict in the header. Subnormals count here.
inline void measure(Job& job, const Program& program, int64 threads, Squares* parts) {
  Header& header = job.header;
  for (int64 i = 0; i < header.params; ++i) header.squares[i] = {};
  for (const Batch& batch : program) {
    for_each_part(job, batch, threads, false, [&](int64 i, int64 part) {
      parts[part] = batch.loops->measure(job, batch, batch.slots[i], (part - batch.slots[i].first_part) * kPart);
    });
    for (const Slot* slot = batch.slots; slot < batch.slots + batch.count; ++slot)
      for (int64 part = 0; part < slot->parts; ++part) header.squares[slot->index].add(parts[slot->first_part + part]);
  }
  Squares total = {};
  for (int64 i = 0; i < header.params; ++i) total.add(header.squares[i]);
  header.verdict = header.guard.conclude(total, job.grad_scale());
}

// Takes each array's step without storing it, and tells the rule the norms.
inline void trial(const Job& job, const Batch& batch, int64 threads, bool flush, char* tasks, Squares* parts) {
  const Loops& loops = *batch.loops;
  for_each_part(job, batch, threads, flush, [&](int64 i, int64 part) {
    loops.trial(batch, tasks + i * loops.task_size, (part - batch.slots[i].first_part) * kPart, parts + 2 * part);
  });
  for (int64 i = 0; i < batch.count; ++i) {
    Squares sums[2] = {};
    for (int64 n = 0; n < 2 * batch.slots[i].parts; ++n) sums[n % 2].add(parts[2 * batch.slots[i].first_part + n]);
    loops.adapt(tasks + i * loops.task_size, sums);
  }
}

}  // namespace og

extern "C" const og::int64 og_part = og::kPart;

// Returns 0, with nothing written, if there is no memory for the tasks.
extern "C" int og_step(const og::Program& program, const og::int64* addresses, const void* groups,
                       const og::Selection* selections, int threads, int flush) {
  using namespace og;
  int64 task_bytes = 0, part_sums = 0;  // for one batch at a time
  for (const Batch& batch : program) {
    task_bytes = maximum(task_bytes, batch.count * batch.loops->task_size);
    part_sums = maximum(part_sums, (batch.loops->trial ? 2 : program.measured) * batch.parts());
  }
  const int64 sums = part_sums + program.measured * program.header.params;
  char* scratch = static_cast<char*>(__builtin_malloc(1 + task_bytes + sums * sizeof(Squares)));
  if (!scratch) return 0;
  Squares* parts = reinterpret_cast<Squares*>(scratch + task_bytes);

  const FloatMode mode(false);
  Job job = {addresses, groups, program.header};
  job.header.selections = selections;
  if (program.measured) {
    job.header.squares = parts + part_sums;
    measure(job, program, threads, parts);
  }
  // The host has read every rate already, so one batch may be applied before the next is prepared.
  for (const Batch& batch : program) {
    batch.loops->prepare(job, batch, scratch);
    if (batch.loops->trial) trial(job, batch, threads, flush, scratch, parts);
    for_each_part(job, batch, threads, flush, [&](int64 i, int64 part) {
      batch.loops->apply(batch, scratch + i * batch.loops->task_size, (part - batch.slots[i].first_part) * kPart);
    });
  }
  __builtin_free(scratch);
  return 1;
}
