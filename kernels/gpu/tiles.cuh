// Steps a strided array in tiles, which have many rows if a staged operand is transposed.
#pragma once
#include "stage.cuh"

namespace og {

// `height` lines of up to `width` elements. Each is a part of a row, moved on to the next multiple of `unit` so that
// no run or scale is cut.
struct Tile {
  static constexpr int kColumnBits = 6, kColumns = 1 << kColumnBits;
  int width, height, unit;
  int spare;            // slots between one line and the next
  int64 pitch;          // the length of a row
  int64 end;            // no line reaches this element
  int64 first, beyond;  // where the first row's part begins, and where that row ends

  // The lines follow each other in the walk and in the slots, and a run may span them.
  static INLINE Tile of_whole_rows(int width, int height, int64 end) { return {width, height, 1, 0, width, end}; }

  // Without the spare run, all slots of a column would be in one bank.
  template <class V>
  static INLINE Tile of_columns(int64 pitch, int slots, int64 end) {
    return {kColumns, slots / kColumns, V::kScaled ? kPerScale : kRun<V>, kRun<V>, pitch, end};
  }

  INLINE bool cuts_rows() const { return unit > 1; }
  INLINE int64 rounded(int64 element, int line) const { return (element + line * pitch + unit - 1) & -int64(unit); }
  INLINE int64 begin(int line) const { return rounded(first, line); }
  INLINE int64 stop(int line) const { return min(rounded(beyond, line), end); }
};

// Neighbouring threads take neighbouring lines, which are adjacent in a transposed operand.
template <class V, int kBlock, bool kBack>
INLINE void copy_tile(const Task<V>& task, const Axis<V>* axes, const Tile& tile, unsigned staged) {
  const int shift = 31 - __clz(min(tile.height, kBlock));
#pragma unroll 1
  for (int row = threadIdx.x & ((1 << shift) - 1); row < tile.height; row += 1 << shift) {
    const int64 begin = tile.begin(row);
    const int count = max(min(tile.stop(row) - begin, int64(tile.width)), int64(0));
    const int straight = task.route.transposed ? min(tile.beyond + row * tile.pitch - begin, int64(count)) : 0;
    const Line line = {begin, row * (tile.width + tile.spare), count, straight};
    copy_line<V, kBlock, kBack>(task, axes, staged, line, threadIdx.x >> shift, kBlock >> shift);
  }
}

template <class V, int kBlock>
INLINE void step_tile(const Task<V> task, const Axis<V>* axes, const Tile& tile, unsigned staged, TallyOf<V>& tally) {
  // Whole rows are stepped as one long line.
  const int shift = tile.cuts_rows() ? Tile::kColumnBits : 30;
  const int64 beyond = tile.cuts_rows() ? tile.beyond : tile.begin(tile.height);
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
    Stage<V, kBlock>::redirect(at, V::kScaled && !active ? ~0u : staged, place + line * tile.spare);
    const int count = !V::kScaled ? kRun<V> : active ? min(stop - element, int64(kRun<V>)) : 0;
    tally.join(task.step.template apply<kRun<V>, Wide>(at, count, index_stride(axes)));
  }
}

// The block steps its chunk of the first `end` elements. If they are transposed, it steps its share of the tiles.
template <class V, int kBlock, int kChunk>
INLINE void apply_tiles(const Task<V>& task, const Axis<V>* axes, unsigned chunk, int64 end, TallyOf<V>& tally) {
  constexpr int kSlots = Stage<V, kBlock>::kSlots, kColumns = Tile::kColumns;
  int64 begin = int64(chunk) * kChunk;
  Tile tile = Tile::of_whole_rows(kSlots, 1, min(begin + kChunk, end));
  unsigned number = 0, across = 1, blocks = 1;  // Tiles are numbered row by row, and dealt out to the blocks.
  if (task.route.transposed) {
    const int64 row = axes[0].extent;
    if (row % kColumns && row <= kSlots / kPerScale) {  // So many rows that each tile begins with a new scale.
      tile = Tile::of_whole_rows(row, kSlots / int(row) & -kPerScale, end);
    } else {
      tile = Tile::of_columns<V>(row, kSlots, end);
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
    if (staged) copy_tile<V, kBlock, false>(task, axes, tile, staged);
    if (staged) __syncthreads();
    step_tile<V, kBlock>(task, axes, tile, staged, tally);
    if (staged) __syncthreads();
    if (staged & V::kWritten) copy_tile<V, kBlock, true>(task, axes, tile, staged);
  }
}

}  // namespace og
