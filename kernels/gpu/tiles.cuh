// Steps a strided array in tiles, which have many rows if a staged operand is transposed.
#pragma once
#include "stage.cuh"

namespace og {

// `height` lines of up to `width` elements. Each is a part of a row, moved on to the next multiple of `unit` so that
// no run or scale is cut. With a unit of 1, the lines are whole rows, and a run may span them.
struct Tile {
  static constexpr int kColumns = 64;
  int width, height, unit;
  int slots;           // from one line to the next
  int64 pitch;         // the length of a row
  int64 end;           // no line reaches this element
  int64 first, beyond; // where the first row's part begins, and where that row ends

  INLINE int64 rounded(int64 element, int line) const { return (element + line * pitch + unit - 1) & -int64(unit); }
  INLINE int64 begin(int line) const { return rounded(first, line); }
  INLINE int64 stop(int line) const { return min(rounded(beyond, line), end); }
};

// Neighbouring threads take neighbouring lines, which are adjacent in a transposed operand.
template <class V, int kBlock, bool kBack>
INLINE void copy_tile(const Task<V>& task, const Axis<V>* axes, const Tile& tile, unsigned staged) {
  const int shift = 31 - __clz(min(tile.height, kBlock));
#pragma unroll 1
  for (int number = threadIdx.x & ((1 << shift) - 1); number < tile.height; number += 1 << shift) {
    const int64 begin = tile.begin(number);
    const int count = max(min(tile.stop(number) - begin, int64(tile.width)), int64(0));
    const int straight = task.route.transposed ? min(tile.beyond + number * tile.pitch - begin, int64(count)) : 0;
    const Line line = {begin, number * tile.slots, count, straight};
    copy_line<V, kBlock, kBack>(task, axes, staged, line, threadIdx.x >> shift, kBlock >> shift);
  }
}

template <class V, int kBlock>
INLINE void step_tile(const Task<V> task, const Axis<V>* axes, const Tile& tile, unsigned staged) {
  const int shift = tile.unit > 1 ? 6 : 30, spare = tile.slots - tile.width;  // Uncut, the tile is one line here.
  const int64 beyond = tile.unit > 1 ? tile.beyond : tile.begin(tile.height);
#pragma unroll 1
  for (int place = threadIdx.x * kRun<V>; place < Stage<V, kBlock>::kSlots; place += kBlock * kRun<V>) {
    const int line = place >> shift;
    const int64 element = tile.begin(line) + (place & ((1 << shift) - 1));
    // Where the unit is one run, rounding the line's end would change nothing.
    const int64 stop = min(V::kScaled ? tile.rounded(beyond, line) : beyond + line * tile.pitch, tile.end);
    const bool active = element < stop;
    if (V::kScaled ? !__any_sync(~0u, active) : !active) continue;
    char* at[V::kOperands];
    locate(at, task, axes, active ? element : 0, task.route.gapped);
    Stage<V, kBlock>::redirect(at, V::kScaled && !active ? ~0u : staged, place + line * spare);
    const int count = !V::kScaled ? kRun<V> : active ? min(stop - element, int64(kRun<V>)) : 0;
    task.step.template apply<kRun<V>, Wide>(at, count, index_stride(axes));
  }
}

// The block steps its chunk of the first `end` elements. If they are transposed, it steps its share of the tiles.
template <class V, int kBlock, int kChunk>
INLINE void apply_tiles(const Task<V>& task, const Axis<V>* axes, unsigned chunk, int64 end) {
  constexpr int kSlots = Stage<V, kBlock>::kSlots, kColumns = Tile::kColumns;
  int64 begin = int64(chunk) * kChunk;
  Tile tile = {kSlots, 1, 1, kSlots, kSlots, min(begin + kChunk, end)};
  unsigned number = 0, across = 1, blocks = 1;
  if (task.route.transposed) {
    const int64 row = axes[0].extent;
    if (row % kColumns && row <= kSlots / kPerScale) {  // Whole rows, so many that each tile begins with a new scale.
      tile = {int(row), kSlots / int(row) & -kPerScale, 1, int(row), row, end};
    } else {  // Without the spare run, all slots of a column would be in one bank.
      tile = {kColumns, kSlots / kColumns, V::kScaled ? kPerScale : kRun<V>, kColumns + kRun<V>, row, end};
      across = uint64(row + kColumns - 1) / kColumns;
    }
    begin = 0, number = chunk, blocks = uint64(task.size + kChunk - 1) / kChunk;
  }
#pragma unroll 1
  for (;; number += blocks) {
    const unsigned band = number / across;
    const int64 top = begin + band * tile.pitch * tile.height;
    if (top >= tile.end) return;
    tile.first = top + int64(number - band * across) * kColumns, tile.beyond = top + tile.pitch;
    // No word may reach beyond the array's end.
    const bool ragged = V::kScaled && tile.end % kRun<V> && tile.begin(tile.height - 1) + tile.width >= tile.end;
    const unsigned staged = ragged ? ~0u : task.route.staged;
    if (staged) copy_tile<V, kBlock, false>(task, axes, tile, staged), __syncthreads();
    step_tile<V, kBlock>(task, axes, tile, staged);
    if (staged) __syncthreads();
    if (staged & V::kWritten) copy_tile<V, kBlock, true>(task, axes, tile, staged);
  }
}

}  // namespace og
