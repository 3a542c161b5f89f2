// How a CPU covers one part of an array: in runs along one axis, which reach the loops as adjacent elements.
#pragma once
#include "../walk.cuh"
#include "job.cuh"

namespace og {

INLINE int64 part_end(int64 begin, int64 size) { return size < begin + kPart ? size : begin + kPart; }

// The elements in each of a sparse gradient's rows, or under each element of a mask.
template <class V>
INLINE int64 row_width(const Axis<V>* axes, int rank) {
  int64 width = 1;
  for (int a = 0; a + 1 < rank; width *= axes[a++].extent)
    if constexpr (V::kMask >= 0)
      if (axes[a].stride[V::kMask]) break;
  return width;
}

constexpr int kLine = 64;  // a cache line's bytes
enum Cache { kSecondLevel = 2, kFirstLevel = 3 };  // as __builtin_prefetch numbers them

// Asks for some bytes ahead of their use. They need not lie in any array.
template <Cache kCache = kFirstLevel>
INLINE void prefetch(const char* address, int64 offset, int64 bytes) {
  const auto fetch = [&](int64 byte) OG_INLINED {
    __builtin_prefetch(reinterpret_cast<char*>(uint64(address) + byte), 0, kCache);
  };
  fetch(offset);
  ROLLED for (int64 byte = kLine; byte < bytes; byte += kLine) fetch(offset + byte);
  if (bytes > 8) fetch(offset + bytes - 1);  // One element seldom reaches into another line.
}

// Calls visit(at, strides, first, count) for each run of a part. An array without axes is one run.
// With `any_order`, runs go along the second axis where the innermost is too short to pay for them.
template <class V, class Visit>
INLINE void for_each_run(char* const (&start)[V::kOperands], int64 begin, int64 size, const Axis<V>* axes, int rank,
                         const Selection* rows, bool any_order, Visit visit) {
  const int64 end = part_end(begin, size);
  const int straight = rank - (V::kAddressing == kRows);  // the axes that have a stride
  constexpr bool kMayCross = !V::kModulus && V::kMask < 0;  // A run may part no complex number, nor span a mask's rows.
  const bool across = kMayCross && any_order && straight > 1 && axes[0].extent < minimum(axes[1].extent, 16ll);
  const int64 pitch = across ? axes[0].extent : 1, extent = straight ? axes[across].extent : 1;
  int64 strides[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) strides[k] = rank ? axes[across].stride[k] : item_size<V>(k);
  for (int64 line = begin; line < begin + pitch; ++line) {
    int64 count = rank ? extent - line / pitch % extent : kPart;
    for (int64 first = line, left = (end - line + pitch - 1) / pitch; left > 0; count = extent) {
      if (count > left) count = left;
      char* at[V::kOperands];
      for (int k = 0; k < V::kOperands; ++k) at[k] = start[k] + (rank ? 0 : first * strides[k]);
      if (seek<V, unsigned long long>(at, first, axes, rank, rows)) visit(at, strides, first, count);
      first += count * pitch, left -= count;
    }
  }
}

template <int kSize = 1>
__attribute__((noinline)) void move(char* to, int64 to_stride, const char* from, int64 from_stride, int64 count,
                                    int size) {
  if constexpr (kSize < 8)
    if (size > kSize) return move<2 * kSize>(to, to_stride, from, from_stride, count, size);
  if (to_stride == kSize && from_stride == kSize) return memcpy(to, from, count * kSize);
  for (int64 i = 0; i < count; ++i) memcpy(to + i * to_stride, from + i * from_stride, kSize);
}

constexpr int kPiece = 256;

// Calls visit(at, first, length) with adjacent elements. Operands with gaps pass through a buffer, a piece at a
// time, and those that have a bit in `written` go back.
template <class V, class Visit>
INLINE void in_pieces(char* const* start, const int64* strides, int64 count, unsigned written, Visit visit) {
  unsigned gapped = 0;
  for (int k = 0; k < V::kOperands; ++k) gapped |= (V::has(k) && strides[k] != item_size<V>(k)) << k;
  if (!gapped || count == 1) return visit(start, 0, count);

  alignas(kLine) char buffer[V::kOperands][kPiece * sizeof(double)];
  for (int64 first = 0; first < count; first += kPiece) {
    const int64 length = count - first < kPiece ? count - first : kPiece;
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) {
      const int size = item_size<V>(k);
      at[k] = gapped >> k & 1 ? buffer[k] : start[k] + first * strides[k];
      if (gapped >> k & 1) move(at[k], size, start[k] + first * strides[k], strides[k], length, size);
    }
    visit(at, first, length);
    for (int k = 0; k < V::kOperands; ++k) {
      const int size = item_size<V>(k);
      if ((gapped & written) >> k & 1) move(start[k] + first * strides[k], strides[k], at[k], size, length, size);
    }
  }
}

// The same as in_pieces where elements share scales, which may span runs. A short piece is visited in a buffer.
template <class V, class Visit>
INLINE void in_scaled_pieces(const Task<V>& task, const Axis<V>* axes, int64 begin, unsigned written, Visit visit) {
  const int64 end = part_end(begin, task.size), row = V::kAddressing == kRows ? row_width(axes, task.axes) : task.size;
  alignas(kLine) char buffer[V::kOperands][kPiece * sizeof(double)];
  for (int64 first = begin, count; first < end; first += count) {
    count = end - first < kPiece ? end - first : kPiece;
    if (V::kAddressing == kRows && count > row - first % row) count = row - first % row;
    char* at[V::kOperands];
    for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k] + (task.axes ? 0 : first * item_size<V>(k));
    if (!seek<V, uint64>(at, first, axes, task.axes, task.rows)) continue;

    const bool staged = task.axes || count < kPiece;
    const auto pass = [&](bool back) {
      for_each_run<V>(task.address, first, first + count, axes, task.axes, task.rows, false,
                      [&](char* const* run, const int64* strides, int64 from, int64 length) {
        for (int k = 0; k < V::kOperands; ++k) {
          const int size = item_size<V>(k);
          char* own = buffer[k] + (from - first) * size;
          if (V::has(k) && !back) move(own, size, run[k], strides[k], length, size);
          if (V::has(k) && back && written >> k & 1) move(run[k], strides[k], own, size, length, size);
        }
      });
    };
    for (int k = 0; staged && k < V::kOperands; ++k)
      if (V::has(k)) __builtin_memset(at[k] = buffer[k], 0, kPiece * item_size<V>(k));
    if (staged) pass(false);
    visit(at, first, int(count));
    if (staged && written) pass(true);
  }
}

}  // namespace og
