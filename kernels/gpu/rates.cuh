// Advances a table of learning rates on the device, so that a CUDA graph's replays can follow a schedule.
#pragma once

namespace og {

// Counts a step, and looks up the rate of the next. Each table has a thread and its own copy of the position, so no
// thread waits for another.
__device__ inline void advance_rate(const double* table, long long length, long long& position, double& rate) {
  position += 1;
  rate = table[position < length ? position : length - 1];
}

}  // namespace og
