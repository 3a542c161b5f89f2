// A parameter as a stack of matrices, and how it is cut into patches. optim_gpu/backends/tables.py fills the table.
//
// The walk takes the rows one after another, through all matrices. A *line* is a row's number in that order.
#pragma once
#include "arithmetic.cuh"

namespace og {

struct Matrices {
  int64 ndim, count, rows, columns;
  // Around a transform, an array is one matrix of the parameter `owner`, or this rank's shard of a matrix that has
  // these extents. The owner is -1 for a whole parameter.
  int64 owner, whole_rows, whole_columns;
  int64 height;                 // the rows of each matrix in the walk, which for a sparse gradient are others
  int64 has_rows, has_columns;  // whether the parameter keeps such state
  int64 band, strip;            // a patch's rows and columns
  int64 bands, strips;          // how many of those a matrix has
  int64 turns;                  // the patches that a part has, or on a GPU each team of a block
  int64 lanes;                  // a GPU's threads in a team, which go along a patch's rows together
  int64 small;                  // whether a GPU takes them as in gpu/small.cuh, `turns` for each thread of a block
  int64 parts;                  // or blocks
  // Where several patches share a row or a column, each leaves its part of the mean in the room for work. That also
  // has the mean of each matrix's row state. The room begins at a byte, and these count numbers from there.
  int64 first_byte, row_parts, column_parts, means;
  // On a GPU: the threads that add up those for one row, column or matrix, and the blocks for all rows.
  int64 row_team, column_team, mean_team, row_blocks;

  INLINE int64 matrix_of(int64 line) const { return count > 1 ? line / height : 0; }
  INLINE int64 row_part(int64 line, int64 strip) const { return row_parts + strip * count * height + line; }
  INLINE int64 column_part(int64 matrix, int64 band) const { return column_parts + (matrix * bands + band) * columns; }
};

struct Patch {
  int64 matrix, band, strip;
  int64 top, left;    // its first line and column
  int height, width;  // The height is 0 beyond the last patch.

  // They are numbered along the rows. `lines` is how many this step has.
  static INLINE Patch numbered(const Matrices& m, int64 number, int64 lines) {
    const int64 down = m.strips > 1 ? number / m.strips : number, strip = number - down * m.strips;
    const int64 matrix = m.count == 1 ? 0 : m.bands > 1 ? down / m.bands : down, band = down - matrix * m.bands;
    const int64 top = matrix * m.height + band * m.band, left = strip * m.strip;
    const int64 height = minimum(minimum(m.band, m.height - band * m.band), lines - top);
    return {matrix, band, strip, top, left, int(maximum(height, 0ll)), int(minimum(m.strip, m.columns - left))};
  }
};

}  // namespace og
