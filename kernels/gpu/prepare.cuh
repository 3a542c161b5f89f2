// The prepare pass on a GPU, with a thread for each array.
#pragma once
#include "../prepare.cuh"
#include "route.cuh"

namespace og {

template <class V>
INLINE void prepare_and_route(const Slot& slot, const int64* addresses, const Group<V>* groups, const Header& header,
                              const Axis<V>* axes, Task<V>& task) {
  prepare(slot, addresses, groups, header, task);
  task.route = task.size ? find_route(task, axes + slot.first_axis) : Route{};
}

}  // namespace og
