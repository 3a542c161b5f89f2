// A step on a CPU: a plan's passes, over the loops of any variants.
#pragma once
#include "job.cuh"
#include "python.cuh"
#include "threads.cuh"

namespace og {

// All that is fixed about a step. `count` batches follow it.
struct Program {
  Header header;
  int64 measured;
  int64 terms, over_all;  // of the rule's own sums, or of its tally
  int64 work_bytes, count;

  const Batch* begin() const { return reinterpret_cast<const Batch*>(this + 1); }
  const Batch* end() const { return begin() + count; }
};

// Calls visit(slot's number, part's number) for every part of a batch.
template <class Visit>
void for_each_part(const Job& job, const Batch& batch, int64 threads, bool flush, Visit visit) {
  int64 elements = 0;
  for (int64 i = 0; threads > 1 && i < batch.count; ++i) elements += batch.loops->work(job, batch, batch.slots[i]);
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

// Leaves each array's sum, and their total, in the header. Subnormals count here.
inline void measure(const Job& job, const Program& program, int64 threads, Squares* parts) {
  const Header& header = job.header;
  for (int64 i = 0; i <= header.params; ++i) header.squares[i] = {};
  for (const Batch& batch : program) {
    if (batch.loops->following) continue;
    for_each_part(job, batch, threads, false, [&](int64 i, int64 part) {
      parts[part] = batch.loops->measure(job, batch, batch.slots[i], (part - batch.slots[i].first_part) * kPart);
    });
    for (const Slot* slot = batch.slots; slot < batch.slots + batch.count; ++slot)
      for (int64 part = 0; part < slot->parts; ++part) header.squares[slot->index].add(parts[slot->first_part + part]);
  }
  for (int64 i = 0; i < header.params; ++i) header.squares[header.params].add(header.squares[i]);
}

// Leaves each array's own sums in the header.
inline void sum_terms(const Job& job, const Batch& batch, int64 terms, int64 threads, bool flush, const char* tasks,
                      Squares* parts) {
  const Loops& loops = *batch.loops;
  for_each_part(job, batch, threads, flush, [&](int64 i, int64 part) {
    loops.sum_terms(batch, tasks + i * loops.task_size, (part - batch.slots[i].first_part) * kPart, parts + terms * part);
  });
  for (const Slot* slot = batch.slots; slot < batch.slots + batch.count; ++slot) {
    Squares* sums = job.header.own_sums + terms * slot->index;
    for (int64 n = 0; n < terms * slot->parts; ++n) sums[n % terms].add(parts[terms * slot->first_part + n]);
  }
}

// `totals` is null unless the sums are over all arrays.
inline void adapt(const Job& job, const Batch& batch, int64 terms, char* tasks, const Squares* totals) {
  for (int64 i = 0; i < batch.count; ++i) {
    const Squares* sums = totals ? totals : job.header.own_sums + terms * batch.slots[i].index;
    batch.loops->adapt(job, tasks + i * batch.loops->task_size, sums);
  }
}

template <class Loop>
void on_each_part(const Job& job, const Batch& batch, int64 threads, bool flush, const char* tasks, Loop loop) {
  for_each_part(job, batch, threads, flush, [&](int64 i, int64 part) {
    loop(batch, tasks + i * batch.loops->task_size, (part - batch.slots[i].first_part) * kPart);
  });
}

inline void margins(const Job& job, const Batch& batch, int64 threads, bool flush, const char* tasks) {
  const Loops& loops = *batch.loops;
  on_each_part(job, batch, threads, flush, tasks, loops.sum_margins);
  on_each_part(job, batch, threads, flush, tasks, [&](const Batch&, const char* task, int64 begin) {
    if (begin == 0) loops.finish_margins(batch, task);
  });
}

// The apply pass of a proximal rule. `total` has room for one tally, and `parts` for one of each of a batch's parts.
inline void apply_and_tally(const Job& job, const Program& program, int64 threads, bool flush, const char* tasks,
                            double* total, double* parts) {
  const int64 terms = program.terms;
  for (int64 n = 0; n < terms; ++n) total[n] = 0;
  for (const Batch& batch : program) {
    const Loops& loops = *batch.loops;
    for_each_part(job, batch, threads, flush, [&](int64 i, int64 part) {
      const int64 begin = (part - batch.slots[i].first_part) * kPart;
      loops.apply_and_tally(batch, tasks + i * loops.task_size, begin, parts + terms * part);
    });
    for (int64 part = 0; part < batch.parts(); ++part)
      for (int n = 0; n < terms; ++n) total[n] = joined(n, total[n], parts[terms * part + n]);
    tasks += batch.count * loops.task_size;
  }
  program.begin()->loops->adapt_to_tally(job, total);
}

// A step's scratch memory holds the header's squares and the rule's sums, the parts' sums, the room for work, and
// then the tasks.
inline int64 bytes_before_work(const Program& program) {
  int64 parts = 0;  // of one batch at a time
  for (const Batch& batch : program) parts = maximum(parts, batch.parts());
  const int64 sums = program.header.params + 1 + program.terms * program.header.params;
  return ((sums + maximum(program.terms, 1ll) * maximum(parts, 1ll)) * sizeof(Squares) + 15) / 16 * 16;
}

// As in optim_gpu/backends/native/__init__.py. The caller runs those that combine sums.
enum Pass : char {
  kEnd, kSumGradients, kFinishGradients, kPrepare, kMargins, kSumOwn, kFinishOwn, kApply, kFollow, kApplyAndTally
};

inline int64 scratch_bytes(const Program& program) {
  int64 bytes = bytes_before_work(program) + program.work_bytes;
  for (const Batch& batch : program) bytes += batch.count * batch.loops->task_size;
  return bytes;
}

inline void run(const Program& program, Job job, int threads, bool flush, const Pass* passes, char* scratch) {
  const FloatMode mode(false);
  Header& header = job.header;
  const int64 terms = program.terms, sums = terms * header.params;
  header.squares = program.measured ? reinterpret_cast<Squares*>(scratch) : nullptr;
  header.own_sums = reinterpret_cast<Squares*>(scratch) + header.params + 1;
  header.work = scratch + bytes_before_work(program);
  Squares* parts = header.own_sums + sums;
  for (; *passes != kEnd; ++passes) {
    if (*passes == kSumGradients) measure(job, program, threads, parts);
    if (*passes == kFinishGradients)
      header.verdict = header.guard.conclude(header.squares[header.params], job.grad_scale());
    for (int64 n = 0; *passes == kSumOwn && n < sums; ++n) header.own_sums[n] = {};
    Squares* totals = *passes == kFinishOwn && program.over_all ? parts : nullptr;
    for (int64 n = 0; totals && n < terms; ++n) totals[n] = {};
    for (int64 n = 0; totals && n < sums; ++n) totals[n % terms].add(header.own_sums[n]);
    char* tasks = header.work + program.work_bytes;
    if (*passes == kApplyAndTally)
      apply_and_tally(job, program, threads, flush, tasks, reinterpret_cast<double*>(header.own_sums),
                      reinterpret_cast<double*>(parts));
    for (const Batch& batch : program) {
      const bool following = batch.loops->following;
      if (*passes == kPrepare) batch.loops->prepare(job, batch, tasks);
      if (*passes == kMargins && !following) margins(job, batch, threads, flush, tasks);
      if (*passes == kSumOwn) sum_terms(job, batch, terms, threads, flush, tasks, parts);
      if (*passes == kFinishOwn) adapt(job, batch, terms, tasks, totals);
      if (*passes == (following ? kFollow : kApply)) on_each_part(job, batch, threads, flush, tasks, batch.loops->apply);
      tasks += batch.count * batch.loops->task_size;
    }
  }
}

}  // namespace og

extern "C" const og::int64 og_part = og::kPart;

BUILTIN(og_scratch_bytes) { return PyLong_FromLong(og::scratch_bytes(*og::contents<og::Program>(arguments[0]))); }

// Takes the program, the addresses, the groups, the numbers by key, the selections, the passes, the scratch memory
// if one step takes several calls, the most threads, and whether subnormals may be flushed. It releases the GIL.
BUILTIN(og_step) {
  using namespace og;
  const Program& program = *contents<Program>(arguments[0]);
  Job job = {contents<int64>(arguments[1]), contents<char>(arguments[2]), program.header};
  job.header.by_key = contents<ByKey>(arguments[3]);
  job.header.selections = contents<Selection>(arguments[4]);
  const Pass* passes = contents<Pass>(arguments[5]);
  char* kept = contents<char>(arguments[6]);
  const long threads = PyLong_AsLong(arguments[7]), flush = PyLong_AsLong(arguments[8]);
  char* scratch = kept ? kept : static_cast<char*>(__builtin_malloc(scratch_bytes(program)));
  if (!scratch) return PyErr_NoMemory();

  void* thread = PyEval_SaveThread();
  run(program, job, threads, flush, passes, scratch);
  PyEval_RestoreThread(thread);
  if (!kept) __builtin_free(scratch);
  return none();
}
