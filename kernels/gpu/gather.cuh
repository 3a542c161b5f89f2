// Steps contiguous arrays in runs where an option or a mask is broadcast over rows that are no whole runs, such as a
// learning rate for each row of 3. A run may then span rows, so a thread *gathers* those operands element by element.
#pragma once
#include "route.cuh"

namespace og {

// One run of each operand, as it lies in memory.
template <class V>
struct RunInRegisters {
  template <int k>
  using Bits = Word<item_size<V>(k) ? item_size<V>(k) : 1>;

  alignas(16) char bytes[V::kOperands][16];

  // `wraps` says which elements are the last of their row.
  template <int k>
  INLINE void gather(const char* at, const Axis<V> (&axes)[2], const bool (&wraps)[kRun<V>]) {
    const int64 along = axes[0].stride[k], back = axes[1].stride[k] - (axes[0].extent - 1) * along;
    Bits<k> run[kRun<V>];
    for (int i = 0; i < kRun<V>; at += wraps[i++] ? back : along) run[i] = *global<Bits<k>>(at);
    Unaligned::write(bytes[k], run);
  }

  template <int k = kGrad>
  INLINE void load(char* const (&at)[V::kOperands], unsigned gathered, const Axis<V> (&axes)[2],
                   const bool (&wraps)[kRun<V>]) {
    if constexpr (V::has(k)) {
      if (is_gatherable<V>(k) && gathered >> k & 1) {
        gather<k>(at[k], axes, wraps);
      } else {
        Bits<k> run[kRun<V>];
        Wide::read(at[k], run);
        Unaligned::write(bytes[k], run);
      }
    }
    if constexpr (k + 1 < V::kOperands) load<k + 1>(at, gathered, axes, wraps);
  }

  // A hidden element gets back the bits that it had `before`. Its gradient does not, since zero_grad is for all rows.
  template <int k = kGrad>
  INLINE void store(char* const (&at)[V::kOperands], const RunInRegisters& before) const {
    if constexpr (V::has(k) && V::kWritten >> k & 1) {
      Bits<k> run[kRun<V>], old[kRun<V>];
      Unaligned::read(bytes[k], run), Unaligned::read(before.bytes[k], old);
      if constexpr (V::kMask >= 0 && k != kGrad)
        for (int i = 0; i < kRun<V>; ++i) run[i] = bytes[V::kMask][i] ? run[i] : old[i];
      Wide::write(at[k], run);
    }
    if constexpr (k + 1 < V::kOperands) store<k + 1>(at, before);
  }

  INLINE bool is_hidden() const {
    char any = 0;
    for (int i = 0; i < kRun<V>; ++i) any |= bytes[V::kMask][i];
    return !any;
  }
};

template <class V, int kBlock>
INLINE void apply_gathering(const Task<V> task, const Axis<V>* walk, int64 begin, int count, TallyOf<V>& tally) {
  const Axis<V> axes[2] = {walk[0], walk[task.axes - 1]};
  const unsigned width = axes[0].extent, gathered = task.route.staged;
  const uint64 top = uint64(begin) / width;
  const unsigned left = begin - top * width;
#pragma unroll 1
  for (int place = threadIdx.x * kRun<V>; place < count; place += kBlock * kRun<V>) {
    const unsigned down = (left + place) / width, column = left + place - down * width;
    bool wraps[kRun<V>];
    unsigned rest = width - column;
    for (int i = 0; i < kRun<V>; ++i) wraps[i] = rest == 1, rest = wraps[i] ? width : rest - 1;
    char *at[V::kOperands], *own[V::kOperands];
    RunInRegisters<V> run = {};
    UNROLL for (int k = 0; k < V::kOperands; ++k) {
      const bool gathers = k == V::kMask || (is_gatherable<V>(k) && gathered >> k & 1);
      at[k] = task.address[k] + (gathers ? int64(top + down) * axes[1].stride[k] + column * axes[0].stride[k]
                                         : (begin + place) * item_size<V>(k));
      own[k] = k == V::kIndex ? at[k] : run.bytes[k];
    }
    if constexpr (V::kMask >= 0) {
      run.template gather<V::kMask>(at[V::kMask], axes, wraps);
      if (run.is_hidden()) {
        const typename V::T zeros[kRun<V>] = {};
        if (V::kZeroGrad) store<typename V::Grad, Wide>(at[kGrad], zeros);
        continue;
      }
    }
    run.load(at, gathered, axes, wraps);
    const RunInRegisters<V> before = run;
    tally.join(task.step.template apply<kRun<V>, Unaligned>(own));
    run.store(at, before);
  }
}

}  // namespace og
