// How a CPU covers an array whose gradient is transposed: in tiles, whose gradient is turned into a buffer.
#pragma once
#include "runs.cuh"

namespace og {

// Whether the gradient is adjacent along the second axis, so that each run would fetch all its lines anew.
template <class V>
INLINE bool transposed(const Axis<V>* axes, int rank) {
  return V::kAddressing != kRows && !V::kModulus && rank > 1 && axes[1].stride[kGrad] == item_size<V>(kGrad) &&
         axes[0].extent >= 64 && axes[1].extent >= 16;
}

// 16 bytes of elements. Every processor can shuffle those, and wider vectors would only wait for the memory.
template <int kSize> struct Packed;
template <> struct Packed<2> { typedef short Vector __attribute__((vector_size(16))); };
template <> struct Packed<4> { typedef int Vector __attribute__((vector_size(16))); };
template <> struct Packed<8> { typedef int64 Vector __attribute__((vector_size(16))); };

// a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1], and so on.
template <int kFirst, int... kPicked, class Vector>
INLINE Vector zip(Vector a, Vector b) {
  constexpr int N = sizeof a / sizeof a[0], next = kFirst + sizeof...(kPicked) / 2;
  if constexpr (sizeof...(kPicked) < N) return zip<kFirst, kPicked..., next, N + next>(a, b);
#ifdef __clang__
  else return __builtin_shufflevector(a, b, kPicked...);
#else
  else return __builtin_shuffle(a, b, Vector{kPicked...});
#endif
}

// Transposes N × N elements, by zipping the upper lines with the lower ones log₂ N times.
template <int kSize, int N = 16 / kSize>
INLINE void turn_square(char* to, int64 to_pitch, const char* from, int64 from_pitch) {
  typename Packed<kSize>::Vector lines[N], zipped[N];
  UNROLL for (int i = 0; i < N; ++i) memcpy(&lines[i], from + i * from_pitch, 16);
  UNROLL for (int round = 1; round < N; round *= 2) {
    UNROLL for (int i = 0; i < N / 2; ++i)
      zipped[2 * i] = zip<0>(lines[i], lines[N / 2 + i]), zipped[2 * i + 1] = zip<N / 2>(lines[i], lines[N / 2 + i]);
    UNROLL for (int i = 0; i < N; ++i) lines[i] = zipped[i];
  }
  UNROLL for (int i = 0; i < N; ++i) memcpy(to + i * to_pitch, &lines[i], 16);
}

// A tile's gradient in the weights' order. It fits the first-level cache.
template <int kSize>
struct Tile {
  static constexpr int kRows = 256 / kSize, kColumns = 128;
  alignas(kLine) char row[kRows][kColumns * kSize + kLine];  // Rows a power of two apart would evict each other.

  // The gradient's columns are adjacent elements, and lie `pitch` apart.
  INLINE void fill(char* grad, int64 pitch, int rows, int columns, bool zero_grad) {
    constexpr int N = 16 / kSize, kColumnsAhead = 16;
    for (int left = 0; left < columns; left += N) {
      const int right = left + N < columns ? left + N : columns;
      const int squared = right - left == N ? rows / N * N : 0;  // the rows that whole squares cover
      for (int top = 0; top < squared; top += N)
        turn_square<kSize>(row[top] + left * kSize, sizeof row[0], grad + left * pitch + top * kSize, pitch);
      ROLLED for (int column = left; column < right; ++column) {
        char* line = grad + column * pitch;
        prefetch(line, kColumnsAhead * pitch, rows * kSize);
        if (squared < rows)
          move(row[squared] + column * kSize, sizeof row[0], line + squared * kSize, kSize, rows - squared, kSize);
        if (zero_grad) __builtin_memset(line, 0, rows * kSize);
      }
    }
  }
};

// As for_each_run, but each part stands for a share of the array's tiles. It is not inlined, so that other steps
// have no tile on their stack.
template <class V, class Visit>
__attribute__((noinline)) void for_each_tile_row(const Task<V>& task, const Axis<V>* axes, int64 begin, Visit visit) {
  constexpr int kSize = item_size<V>(kGrad), kHeight = Tile<kSize>::kRows, kWidth = Tile<kSize>::kColumns;
  constexpr int kRowsAhead = 4, kStrip = 32;
  const int64 width = axes[0].extent, height = axes[1].extent, pitch = axes[0].stride[kGrad];
  const int64 across = (width + kWidth - 1) / kWidth, down = (height + kHeight - 1) / kHeight;
  const int64 tiles = task.size / (width * height) * down * across, parts = (task.size + kPart - 1) / kPart;
  const auto first_tile = [&](int64 part) {
    const int64 share = __int128(tiles) * part / parts;
    return share - share % across % kStrip;  // Tiles side by side share cache lines, so one thread takes a strip.
  };
  Tile<kSize> tile;
  for (int64 n = first_tile(begin / kPart), end = first_tile(begin / kPart + 1); n < end; ++n) {
    const int64 left = n % across * kWidth, top = n / across % down * kHeight;
    const int columns = width - left < kWidth ? width - left : kWidth;
    const int rows = height - top < kHeight ? height - top : kHeight;
    char* at[V::kOperands];
    int64 strides[V::kOperands], to_next[V::kOperands];  // The next tile is to the right, or the first one below.
    for (int k = 0; k < V::kOperands; ++k) {
      at[k] = task.address[k], strides[k] = k == kGrad ? kSize : axes[0].stride[k];
      to_next[k] = left + columns < width ? columns * axes[0].stride[k]
                                          : rows * axes[1].stride[k] - left * axes[0].stride[k];
    }
    seek<V, uint64>(at, (n / across / down * height + top) * width + left, axes, task.axes, nullptr);
    char* const grad = at[kGrad];
    tile.fill(grad, pitch, rows, columns, V::kZeroGrad);
    for (int row = 0; row < rows; ++row) {
      // The processor does not foresee such short runs. Each row asks for a later one, and for its share of the
      // next tile's gradient.
      for (int k = kParam; k < V::kOperands; ++k) {
        const int64 down_one = axes[1].stride[k], wrap = row + kRowsAhead < rows ? 0 : to_next[k] - rows * down_one;
        if (V::has(k)) prefetch(at[k], kRowsAhead * down_one + wrap, columns * item_size<V>(k));
      }
      for (int i = 0; i < kWidth / kHeight; ++i)
        prefetch<kSecondLevel>(grad, to_next[kGrad] + (row * (kWidth / kHeight) + i) * pitch, rows * kSize);
      at[kGrad] = tile.row[row];
      visit(at, strides, 0, columns);
      for (int k = 0; k < V::kOperands; ++k) at[k] = reinterpret_cast<char*>(uint64(at[k]) + axes[1].stride[k]);
    }
  }
}

}  // namespace og
