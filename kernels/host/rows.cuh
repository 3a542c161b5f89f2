// How a CPU covers a sparse gradient's short rows, which lie scattered and may not even fill a vector.
#pragma once
#include "runs.cuh"

namespace og {

constexpr int kRowWork = 16;  // Finding a row takes about as long as stepping this many dense elements.
constexpr int kNarrow = 16;   // Rows with fewer elements are stepped many at a time.

// Whether each row is one short run.
template <class V>
INLINE bool has_short_rows(const Axis<V>* axes, int rank) {
  return rank <= 2 && row_width(axes, rank) <= kPiece;
}

// Calls visit(at) for each row that begins in a part and is to be stepped. Later rows are fetched meanwhile.
template <class V, class Visit>
INLINE void for_each_row(const Task<V>& task, const Axis<V>* axes, int64 begin, int64 width, Visit visit) {
  const int64 first = (begin + width - 1) / width, end = (part_end(begin, task.size) + width - 1) / width;
  // Enough work to cover the memory's latency. A mask leaves few rows in a part, and the first ones have no lead.
  const int64 ahead = V::kMask < 0 ? 4 + 1024 / (kRowWork + width) : 2 + 128 / (kRowWork + width);
  // As copies, these need not be read again after each store.
  const Axis<V> outermost = axes[task.axes - 1];
  const Selection rows = *task.rows;
  char *start[V::kOperands], *at[V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) start[k] = task.address[k];
  const auto find = [&](int64 row) OG_INLINED {
    for (int k = 0; k < V::kOperands; ++k) at[k] = start[k];
    return seek<V, uint64>(at, row, &outermost, 1, &rows);
  };
  const auto go_through = [&](int64 from, int64 to, auto row_at) OG_INLINED {
    for (int64 n = from - ahead; n < to; ++n) {
      if (n + ahead < to && find(row_at(n + ahead)))
        UNROLL for (int k = V::kMask < 0 ? kParam : kGrad; k < V::kOperands; ++k)
          if (V::has(k)) prefetch(at[k], 0, width * item_size<V>(k));
      if (n >= from && find(row_at(n))) visit(at);
    }
  };
  if constexpr (V::kMask < 0) {
    go_through(first, end, [](int64 row) OG_INLINED { return row; });
  } else {  // The visible rows are listed first, without a branch that the mask would make unpredictable.
    constexpr int kRoom = 1024;
    int64 visible[kRoom];
    for (int64 row = first, count = 0; row < end; count = 0) {
      for (; row < end && count < kRoom; ++row)
        visible[count] = row, count += start[V::kMask][row * outermost.stride[V::kMask]] != 0;
      go_through(0, count, [&](int64 n) OG_INLINED { return visible[n]; });
    }
  }
}

// Calls visit(at, count) with the elements of many narrow rows, which lie side by side in a buffer meanwhile.
template <class V, class Visit>
INLINE void in_gathered_rows(const Task<V>& task, const Axis<V>* axes, int64 begin, int64 width, Visit visit) {
  constexpr int kRoom = 128;
  alignas(kLine) char buffer[V::kOperands][kRoom * sizeof(double)];
  char *adjacent[V::kOperands], *found[kRoom][V::kOperands];
  for (int k = 0; k < V::kOperands; ++k) adjacent[k] = buffer[k];
  const Axis<V> innermost = axes[0];
  const auto pass = [&](int64 row, char* const* at, bool back) OG_INLINED {
    ROLLED for (int64 column = 0; column < width; ++column)
      UNROLL for (int k = 0; k < V::kOperands; ++k) {
        const int size = item_size<V>(k);
        char* own = buffer[k] + (row * width + column) * size;
        if (V::has(k) && !back) memcpy(own, at[k] + column * innermost.stride[k], size);
        if (V::has(k) && back && V::kWritten >> k & 1) memcpy(at[k] + column * innermost.stride[k], own, size);
      }
  };
  int64 count = 0;
  const auto flush = [&]() OG_INLINED {
    visit(adjacent, count * width);
    ROLLED for (int64 row = 0; row < count; ++row) pass(row, found[row], true);
    count = 0;
  };
  for_each_row(task, axes, begin, width, [&](char* const* at) OG_INLINED {
    if ((count + 1) * width > kRoom) flush();
    UNROLL for (int k = 0; k < V::kOperands; ++k)
      if (V::has(k) && V::kWritten >> k & 1) found[count][k] = at[k];
    pass(count++, at, false);
  });
  flush();
}

}  // namespace og
