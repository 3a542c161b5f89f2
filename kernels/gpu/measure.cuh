// The measure pass on a GPU: one read of the gradients gives each array's norm, and the verdict.
//
// Each block sums one part of one array. The block that finishes an array adds up its parts, and the
// one that finishes the last array adds up all arrays. Whichever blocks those are, they add in the
// order of the tables, so the result has the same bits on every run.
#pragma once
#include "access.cuh"
#include "squares.cuh"
#include "../walk.cuh"

namespace og {

// Publishes thread 0's sum. True in the last of `blocks` to arrive, which leaves the count at 0.
INLINE bool arrive(Squares sum, Squares& place, int64& arrived, unsigned blocks) {
  bool last = false;
  if (threadIdx.x == 0) {
    place = sum;
    __threadfence();
    last = blocks && atomicInc(reinterpret_cast<unsigned*>(&arrived), blocks - 1) == blocks - 1;
    if (last) __threadfence();
  }
  return __syncthreads_or(last);
}

// Other multiprocessors wrote these, so they are read past the L1 cache.
template <int kBlock>
INLINE Squares gather(const Squares* sums, int64 count, int stride = 1) {
  Squares own = {};
#pragma unroll 4
  for (int64 i = threadIdx.x * stride; i < count * stride; i += kBlock * stride)
    own.add(Squares{__ldcg(&sums[i].tiny), __ldcg(&sums[i].usual), __ldcg(&sums[i].huge)});
  return block_sum<kBlock>(own);
}

// Threads take elements in runs of 16 bytes.
template <class V>
constexpr int kGradRun = 16 / sizeof(typename V::Grad);

template <class V, int N, class Access>
INLINE void add_run(ThreadSquares<typename V::T>& own, const char* grad) {
  typename V::T x[N];
  load<typename V::Grad, Access>(grad, x);
  own.add(x);
}

// Adds this thread's whole runs, from element i on.
template <class V, int kBlock, class Access>
INLINE void add_runs(ThreadSquares<typename V::T>& own, const char* grad, int& i, int count) {
#pragma unroll 4
  for (; i + kGradRun<V> <= count; i += kBlock * kGradRun<V>)
    add_run<V, kGradRun<V>, Access>(own, grad + i * sizeof(typename V::Grad));
}

// One thread's share of the elements from `begin`. Every loop deals them out in the same runs, so
// neither alignment nor the gradient's strides change the sum.
template <class V, int kBlock>
INLINE void add_share(ThreadSquares<typename V::T>& own, char* grad, int64 begin, int count, const Axis<V>* axes,
                      int rank, const Selection* rows) {
  using Grad = typename V::Grad;
  constexpr int kRun = kGradRun<V>;
  int i = threadIdx.x * kRun;
  if (V::kAddressing == kDense) {
    const char* first = grad + begin * sizeof(Grad);
    const int64 address = reinterpret_cast<int64>(first);
    if (address % 16 == 0) add_runs<V, kBlock, Wide>(own, first, i, count);
    else if (address % sizeof(Grad) == 0) add_runs<V, kBlock, Narrow>(own, first, i, count);
  }
  const bool has_runs = V::kAddressing != kDense && rank > (V::kAddressing == kRows) && axes[0].extent % kRun == 0 &&
                        axes[0].stride[kGrad] == sizeof(Grad);
#pragma unroll 1
  for (; i < count; i += (i + 1) % kRun ? 1 : (kBlock - 1) * kRun + 1) {
    char* at[V::kOperands] = {grad};
    if constexpr (V::kMask >= 0) at[V::kMask] = const_cast<char*>(rows->indices);
    if (V::kAddressing == kDense) at[kGrad] += (begin + i) * sizeof(Grad);
    else if (!seek<V, unsigned long long>(at, begin + i, axes, rank, rows)) continue;
    const int64 address = reinterpret_cast<int64>(at[kGrad]);
    if (has_runs && i % kRun == 0 && address % 16 == 0) add_run<V, kRun, Wide>(own, at[kGrad]), i += kRun - 1;
    else if (address % sizeof(Grad)) add_run<V, 1, Bytewise>(own, at[kGrad]);
    else add_run<V, 1, Narrow>(own, at[kGrad]);
  }
}

// After a combine pass, this is a launch of its own.
template <class V>
INLINE void conclude(Header& header, const Group<V>* groups) {
  header.verdict = header.guard.conclude(header.squares[header.params], groups[0].grad_scale.read());
}

// `concludes` is the number of arrays in this launch if it is the step's last, else 0.
template <class V, int kBlock, int kPart>
INLINE void measure(const Slot& slot, const int64* addresses, const Group<V>* groups, const Axis<V>* axes,
                    Squares* parts, Header& header, int concludes) {
  const int64 grad = addresses[kGrad * header.params + slot.index];
  const int64 begin = (blockIdx.x - slot.first_part) * kPart;
  using T = typename V::T;
  ThreadSquares<T> own;
  if (grad != kAbsent) {
    const int count = max(min(slot.size_now<V>(header) - begin, int64(kPart)), int64(0));
    add_share<V, kBlock>(own, reinterpret_cast<char*>(grad), begin, count, axes + slot.first_axis, slot.axes,
                         header.selections + slot.selection);
    // The last block changes the scale, but only after every other one has arrived.
    if (own.most > header.guard.greatest<T>(groups[0].grad_scale.read())) own.add({infinity<T>()});
  }
  Squares sum = own.template of_block<kBlock>();
  if (slot.parts > 1) {
    if (!arrive(sum, parts[blockIdx.x], header.parts_arrived[slot.index], slot.parts)) return;
    sum = gather<kBlock>(parts + slot.first_part, slot.parts);
  }
  if (!arrive(sum, header.squares[slot.index], header.arrays_arrived, concludes)) return;
  sum = gather<kBlock>(header.squares, header.params);
  if (threadIdx.x != 0) return;
  header.squares[header.params] = sum;
  if (!header.combined) conclude(header, groups);
}

}  // namespace og
