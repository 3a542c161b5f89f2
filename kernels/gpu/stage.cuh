// An operand whose runs are not aligned words, such as a transposed gradient, is *staged*: the block copies a part of
// it into shared memory, in the order that suits it, and back if it is written.
#pragma once
#include "access.cuh"
#include "route.cuh"

namespace og {

// The shared memory, with a slot for each element in each operand that may be staged.
template <class V, int kBlock>
struct Stage {
  static INLINE constexpr int bytes_before(int operand) {
    int bytes = 0;
    for (int k = 0; k < V::kOperands; ++k) bytes += k < operand && is_stageable<V>(k) ? item_size<V>(k) : 0;
    return bytes;
  }
  // Up to about 16 KB, it is not shared memory that limits the blocks on an H100's multiprocessor.
  static INLINE constexpr int slots(int most = 2048) {
    return most <= kBlock * kRun<V> || most * bytes_before(V::kOperands) <= 16384 ? most : slots(most / 2);
  }
  static constexpr int kSlots = slots(), kRoom = kSlots + (V::kAddressing == kStrided ? kSlots / 8 : 0);

  static INLINE char* at(int k, int slot) {
    __shared__ uint4 memory[kRoom * bytes_before(V::kOperands) / 16 + 1];
    return reinterpret_cast<char*>(memory) + kRoom * bytes_before(k) + slot * item_size<V>(k);
  }

  // Without scales, only the gradient can be among them.
  static INLINE bool has(unsigned staged, int k) {
    return is_stageable<V>(k) && (V::kScaled ? staged >> k & 1 : staged);
  }

  // Has the operands with a bit in `staged` stepped in a slot.
  static INLINE void redirect(char* (&operands)[V::kOperands], unsigned staged, int slot) {
    UNROLL for (int k = 0; k < V::kOperands; ++k)
      if (has(staged, k)) operands[k] = at(k, slot);
  }
};

// Elements that follow each other in the walk, and their slots.
struct Line {
  int64 begin;
  int slot, count;
  int straight;  // how many of them are known to lie along the first axis
};

// Copies `count` numbers in batches, whose loads overlap. A short batch repeats its last number.
template <int kBatch, bool kBack, class Bits>
INLINE void copy_spaced(char* address, int64 stride, Bits* slots, int step, int count) {
  const auto copy_batch = [&](int last) {
    Bits batch[kBatch];
    for (int i = 0; i < kBatch; ++i)
      batch[i] = kBack ? slots[min(i, last) * step] : *global<Bits>(address + min(i, last) * stride);
    for (int i = 0; i < kBatch; ++i)
      (kBack ? *global<Bits>(address + min(i, last) * stride) : slots[min(i, last) * step]) = batch[i];
  };
#pragma unroll 1
  for (; count >= kBatch; count -= kBatch, address += kBatch * stride, slots += kBatch * step) copy_batch(kBatch);
  if (count) copy_batch(count - 1);
}

template <class V, int kBlock, bool kBack, int k = 0>
INLINE void copy_straight(unsigned staged, char* const (&at)[V::kOperands], const Axis<V>* axes, int first, int slot,
                          int step, int count) {
  if constexpr (is_stageable<V>(k) && (!kBack || V::kWritten >> k & 1)) {
    using Bits = Word<item_size<V>(k)>;
    const int64 stride = V::kAddressing == kDense ? sizeof(Bits) : axes[0].stride[k];
    Bits* slots = reinterpret_cast<Bits*>(Stage<V, kBlock>::at(k, slot));
    // A thread's whole share of a transposed gradient fits its registers.
    constexpr int kBatch = V::kAddressing == kStrided && !V::kScaled && sizeof(Bits) <= 4 ? 16 : 8;
    if (Stage<V, kBlock>::has(staged, k))
      copy_spaced<kBatch, kBack>(at[k] + first * stride, step * stride, slots, step, count);
  }
  if constexpr (k + 1 < V::kOperands)
    copy_straight<V, kBlock, kBack, k + 1>(staged, at, axes, first, slot, step, count);
}

// Copies a line's elements `first`, `first + step` and so on to their slots, or back. A thread has the same slots
// both ways, so no barrier is needed between copying back and the next copy in.
template <class V, int kBlock, bool kBack>
INLINE void copy_line(const Task<V>& task, const Axis<V>* axes, unsigned staged, Line line, int first, int step) {
  if (kBack) staged &= V::kWritten;
  if (!staged) return;
  char* at[V::kOperands];
  if (V::kAddressing != kRows && first < line.straight && !task.route.bytewise) {
    locate(at, task, axes, line.begin, true);
    const int count = unsigned(line.straight - first + step - 1) / step;
    copy_straight<V, kBlock, kBack>(staged, at, axes, first, line.slot + first, step, count);
    first += count * step;
  }
#pragma unroll 1
  for (int i = first; i < line.count; i += step) {
    if (!locate(at, task, axes, line.begin + i, true)) continue;
    UNROLL for (int k = 0; k < V::kOperands; ++k) {
      char* slot = Stage<V, kBlock>::at(k, line.slot + i);
      if (Stage<V, kBlock>::has(staged, k)) copy(kBack ? at[k] : slot, kBack ? slot : at[k], item_size<V>(k));
    }
  }
}

}  // namespace og
