// Reads where NumPy arrays lie, a hundred times as fast as Python can. It is called with the GIL.
//
// Python's and NumPy's headers may not be installed. These declarations are from their stable ABIs.
#pragma once
#include "../tables.cuh"

extern "C" {
long PyTuple_Size(void*);
void* PyTuple_GetItem(void*, long);
void* PyBytes_FromStringAndSize(const char*, long);
char* PyBytes_AsString(void*);
}

namespace og {

struct Object {
  char counts[OG_OBJECT_SIZE - sizeof(void*)];
  const void* type;
};

struct Dtype : Object {
  const void* scalar_type;
  char kind, code, byte_order, unused;
  int number;
};

struct Array : Object {
  static constexpr int kWritable = 0x400;
  char* data;
  int rank;
  const int64 *shape, *strides;
  const void* base;
  const Dtype* dtype;
  int flags;
};

const void *none, *array_type;

}  // namespace og

extern "C" void og_introduce(const void* none, const void* array_type) { og::none = none, og::array_type = array_type; }

// For a tuple of plain arrays and None: each one's address, and then words that are equal only if
// their shapes, strides, numeric dtypes and writability are. For any other tuple: no bytes.
extern "C" void* og_scan(void* tuple) {
  using namespace og;
  const long count = PyTuple_Size(tuple);
  long words = 2 * count;
  for (long i = 0; i < count; ++i) {
    const Array* array = static_cast<const Array*>(PyTuple_GetItem(tuple, i));
    if (array != none && array->type != array_type) return PyBytes_FromStringAndSize(nullptr, 0);
    if (array != none) words += 2 * array->rank;
  }
  void* bytes = PyBytes_FromStringAndSize(nullptr, 8 * words);
  if (!bytes) return nullptr;
  int64 *addresses = reinterpret_cast<int64*>(PyBytes_AsString(bytes)), *out = addresses + count;
  for (long i = 0; i < count; ++i) {
    const Array* array = static_cast<const Array*>(PyTuple_GetItem(tuple, i));
    if (array == none) {
      addresses[i] = *out++ = kAbsent;
      continue;
    }
    addresses[i] = reinterpret_cast<int64>(array->data);
    *out++ = int64(array->dtype->number) << 32 | array->dtype->byte_order << 16 |
             (array->flags & Array::kWritable) | array->rank;
    for (int axis = 0; axis < array->rank; ++axis) *out++ = array->shape[axis], *out++ = array->strides[axis];
  }
  return bytes;
}
