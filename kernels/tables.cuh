// The rows of the tables that optim_gpu/backends/cuda.py fills. Every host-written field is 8 bytes.
#pragma once
#include "step.cuh"

namespace og {

// The address of an operand that is not there, as in optim_gpu/arrays.py. 0 is an empty array's.
constexpr int64 kAbsent = -1;

// A number that the host gave, or that is read from a one-element array when the step runs.
struct Number {
  enum Kind : int64 { kValue, kFloat32, kFloat64, kInt32, kInt64 } kind;
  union {
    double value;
    const char* address;
  };

  template <class Stored>
  INLINE double read_as() const {
    Stored stored;
    memcpy(&stored, address, sizeof stored);  // at any alignment
    return double(stored);
  }

  INLINE double read() const {
    switch (kind) {
      case kFloat32: return read_as<float>();
      case kFloat64: return read_as<double>();
      case kInt32: return read_as<int>();
      case kInt64: return read_as<int64>();
      default: return value;
    }
  }
};

template <class V>
struct Group {
  Number lr, step;  // step stands in for the counts, which a stateless call does not have
  typename V::Options options;
};

struct Count {
  int64 steps, state_used;
};

// One parameter of a launch.
struct Slot {
  int64 index, group, size, first_chunk;
  int64 first_axis, axes;  // strided launches only
  double lr_mult;
};

// Axes run from the innermost outwards. Strides are in bytes.
template <class V>
struct Axis {
  int64 extent, stride[V::kOperands];
};

// All that a block needs to know about its array: prepare writes it and apply reads it.
template <class V>
struct alignas(16) Task {
  int64 size;  // in real numbers; 0 when the array sits this step out
  int64 first_chunk;
  char* address[V::kOperands];
  Step<V> step;
  int first_axis, axes;
};

}  // namespace og
