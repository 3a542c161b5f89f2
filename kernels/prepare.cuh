// The prepare phase on a GPU. One thread for each array advances its count and writes its task.
// As a launch of its own, it cannot race with the blocks that read the result.
#pragma once
#include "tables.cuh"

namespace og {

// `addresses` has a row of `params` entries for each operand. `counts` may be null.
template <class V>
INLINE void prepare(const Slot& slot, const int64* addresses, int64 params, const Group<V>* groups,
                    Count* counts, Task<V>& out) {
  if (addresses[kGrad * params + slot.index] == kAbsent) {
    out.size = out.first_chunk = 0;
    return;
  }

  Task<V> task = {slot.size, slot.first_chunk};
  task.first_axis = slot.first_axis;
  task.axes = slot.axes;
  bool has_state = false;
  for (int k = 0; k < V::kOperands; ++k) {
    if (V::has(k)) task.address[k] = reinterpret_cast<char*>(addresses[k * params + slot.index]);
    has_state |= V::has(k) && k >= kState;
  }

  const Group<V>& group = groups[slot.group];
  Tick tick;
  tick.lr = group.lr.read() * group.options.lr_mult * slot.lr_mult;
  if (counts) {
    Count& count = counts[slot.index];
    tick.step = double(++count.steps);
    tick.first = !count.state_used;
    if (has_state) count.state_used = 1;
  } else {
    tick.step = group.step.read();
    tick.first = tick.step == 1;
  }
  task.step.prepare(group.options, tick);
  out = task;
}

}  // namespace og
