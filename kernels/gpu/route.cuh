// Finds how a GPU's threads reach an array's elements. Alignment may change with each new gradient, so the prepare
// pass does this at each step, and no plan knows it.
#pragma once
#include "../walk.cuh"
#include "access.cuh"

namespace og {

template <class V>
INLINE constexpr int widest() {
  int most = 1;
  for (int k = 0; k < V::kOperands; ++k) most = item_size<V>(k) > most ? item_size<V>(k) : most;
  return most;
}

// A thread steps a *run* of adjacent elements at a time: 16 bytes of the widest operand. With more, neighbouring
// threads would leave gaps in that operand, and each access would use only a part of the sectors that it touches.
template <class V>
constexpr int kRun = 16 / widest<V>();

// The operands that may pass through shared memory. Where another one is in the way, elements are stepped one by one,
// unless they share scales.
template <class V>
INLINE constexpr bool is_stageable(int k) {
  return V::has(k) && (V::kScaled || (k == kGrad && V::kAddressing != kRows));
}

// The operands that may be *gathered*, as in gather.cuh: arrays given as options, and a mask.
template <class V>
INLINE constexpr bool is_gatherable(int k) {
  const bool given = k == V::kRate || k == V::kLow || k == V::kHigh || k == V::kL1;
  return (k == V::kMask || (given && V::has(k))) && !V::kScaled && !V::kModulus && !V::kRowStates && !V::kColumnStates;
}

template <class V>
INLINE constexpr unsigned gatherable() {
  unsigned bits = 0;
  for (int k = 0; k < V::kOperands; ++k) bits |= unsigned(is_gatherable<V>(k)) << k;
  return V::kAddressing == kStrided || V::kMask >= 0 ? bits : 0;
}

// Whether operand k has no gaps, and lies in the order of the walk.
template <class V>
INLINE bool is_flat(int k, const Axis<V>* axes, int rank) {
  int64 stride = item_size<V>(k);
  for (int a = 0; a < rank; stride *= axes[a++].extent)
    if (axes[a].stride[k] != stride) return false;
  return true;
}

// Whether each run of operand k is one aligned word. The noise's indices only need to be evenly spaced.
template <class V>
INLINE bool has_words(int k, const char* first, const Axis<V>* axes, int rank) {
  unsigned low_bits = reinterpret_cast<uint64>(first);
  if (V::kAddressing == kRows || !is_flat(k, axes, rank)) {
    if (k == V::kIndex && V::kScaled) return true;  // The walk is in C order.
    if (axes[0].extent % kRun<V>) return false;
    if (k != V::kIndex && axes[0].stride[k] != item_size<V>(k)) return false;
    for (int a = 1; a < rank; ++a) low_bits |= axes[a].stride[k];
  }
  return k == V::kIndex || low_bits % (kRun<V> * item_size<V>(k)) == 0;
}

// The operand whose alignment the runs follow: the weights, else the state, else the gradient.
template <class V>
INLINE constexpr int lead(int k = kParam) {
  return k == V::kOperands ? kGrad : V::has(k) ? k : lead<V>(k + 1);
}

// The operands to gather, so that runs may span the ends of rows. It is 0 if another operand is in the way.
template <class V>
INLINE unsigned find_gathered(const Task<V>& task, const Axis<V>* axes) {
  if (task.axes > 2 || axes[0].extent >> 31) return 0;
  unsigned others = V::kMask < 0 ? 0 : 1u << V::kMask;
  UNROLL for (int k = 0; k < V::kOperands; ++k) {
    const bool aligned = k == V::kIndex || !item_size<V>(k) || uint64(task.address[k]) % (kRun<V> * item_size<V>(k)) == 0;
    if (item_size<V>(k) && !(aligned && is_flat(k, axes, task.axes))) others |= 1u << k;
  }
  return others & ~gatherable<V>() ? 0 : others;
}

// `axes` are the array's own.
template <class V>
INLINE Route find_route(const Task<V>& task, const Axis<V>* axes) {
  constexpr int kLead = lead<V>(), kSize = item_size<V>(kLead);
  const int rank = V::kAddressing == kDense ? 0 : task.axes;
  Route route = {};
  bool singly = V::kAddressing == kRows && !V::kScaled && rank != 2;
  if (V::kAddressing == kDense && !V::kScaled)
    route.head = -unsigned(reinterpret_cast<uint64>(task.address[kLead])) / kSize % kRun<V>;
  UNROLL for (int k = 0; k < V::kOperands; ++k) {
    if (!item_size<V>(k)) continue;
    unsigned low_bits = reinterpret_cast<uint64>(task.address[k]);
    for (int a = V::kModulus; a < rank; ++a) low_bits |= axes[a].stride[k];
    route.bytewise |= low_bits % (kParts<V> * item_size<V>(k)) != 0;
    if (has_words(k, task.address[k] + route.head * item_size<V>(k), axes, rank)) {
      route.gapped |= V::kAddressing == kRows || !is_flat(k, axes, rank);
    } else if (is_stageable<V>(k)) {
      route.staged |= 1u << k;
      route.transposed |= V::kAddressing == kStrided && rank > 1 && axes[1].stride[k] == item_size<V>(k) &&
                          task.size >= kPerScale * axes[0].extent;
    } else {
      singly = true;
    }
  }
  if (!V::kScaled && rank && route.staged && !route.transposed) singly = true;
  if constexpr (gatherable<V>() != 0)
    if (const unsigned gathered = find_gathered(task, axes); gathered && singly && !route.bytewise)
      route.staged = gathered, singly = false;
  if (V::kModulus && route.bytewise) singly = true, route.head = 0;  // The head could end inside a complex number.
  route.in_runs = V::kScaled ? task.size : singly ? 0 : max(task.size - route.head, int64(0)) & -kRun<V>;
  return route;
}

// Whether every whole run from the first element on is an aligned word in every operand.
INLINE bool is_in_runs(Route route) { return !route.head && !route.staged && route.in_runs; }

// Moves `at` to an element of the operands that are not staged. Returns false if its row is not in the table.
template <class V>
INLINE bool locate(char* (&at)[V::kOperands], const Task<V>& task, const Axis<V>* axes, int64 element, bool gapped) {
  for (int k = 0; k < V::kOperands; ++k) at[k] = task.address[k];
  if (V::kAddressing == kRows || (V::kAddressing == kStrided && gapped))
    return seek<V, uint64>(at, element, axes, task.axes, task.rows);
  for (int k = 0; k < V::kOperands; ++k) at[k] += element * item_size<V>(k);
  return true;
}

// The step passes over what a mask hides, and zero_grad is for the whole gradient.
template <class V>
INLINE void zero_if_hidden(const Task<V>& task, const Axis<V>* axes, int64 element) {
  const typename V::T zero[1] = {};
  char* at[V::kOperands];
  if (locate(at, task, axes, element, true)) return;
  if (task.route.bytewise) store<typename V::Grad, Bytewise>(at[kGrad], zero);
  else store<typename V::Grad, Narrow>(at[kGrad], zero);
}

// How far apart in C order the elements of a run are.
template <class V>
INLINE unsigned index_stride(const Axis<V>* axes) {
  if constexpr (V::kIndex < 0 || V::kScaled || V::kAddressing == kDense) return 1;
  else return axes[0].stride[V::kIndex];
}

}  // namespace og
