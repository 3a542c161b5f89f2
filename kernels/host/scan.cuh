// Reads where NumPy arrays and torch tensors lie, without the cost of asking Python.
// optim_gpu/arrays/scan.py says what each entry point takes and returns.
#pragma once
#include "../tables.cuh"
#include "python.cuh"

namespace og {

// These two are from NumPy's stable ABI.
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

// And these two are DLTensor and DLPackExchangeAPI, from version 1 of DLPack.
struct Tensor {
  int64 data, device;
  int rank;
  unsigned dtype;
  const int64 *shape, *strides;
  int64 offset;
};

struct Exchange {
  unsigned major, minor;
  const void* others[4];
  int (*describe)(Object*, Tensor*);
};

const Object *array_type, *tensor_types[2];
const Exchange* exchange;

inline bool is_tensor(const Object* object) {
  return object->type == tensor_types[0] || object->type == tensor_types[1];
}

// Words that change when a tensor moves, from torch's private structs: DLPack takes several times as long. They are
// only compared, and only read once optim_gpu/torch/tracking.py has found this layout in the running torch.
struct Footprint {
  static constexpr int kFirstField = 2;  // of a TensorImpl or a StorageImpl, after its virtual table and its counts
  const Object* object;
  int64 offset, data[3];  // A DataPtr has the address, and a deleter and an owner that copy-on-write replaces.

  bool read(long offset_word) {
    if (!is_tensor(object)) return false;
    const int64* tensor = *reinterpret_cast<const int64* const*>(object + 1);
    const int64* storage = reinterpret_cast<const int64*>(tensor[kFirstField]);
    if (!storage) return false;
    offset = tensor[offset_word];
    __builtin_memcpy(data, storage + kFirstField, sizeof(data));
    return true;
  }
};

// An array's address, and words that are equal only if shapes, strides, numeric dtypes, devices and writability are.
struct Mark {
  static constexpr int kMostAxes = 64;
  int64 address, words[2 + 2 * kMostAxes];
  int length;

  long bytes() const { return length * sizeof(int64); }

  bool is(Object* known) const {
    return bytes() == PyBytes_Size(known) && !__builtin_memcmp(words, PyBytes_AsString(known), bytes());
  }

  bool read(Object* object) {
    if (object->type != array_type) return read_tensor(object);
    const Array& array = *static_cast<const Array*>(object);
    address = reinterpret_cast<int64>(array.data), length = 1;
    words[0] = int64(array.dtype->number) << 32 | array.dtype->byte_order << 16 | (array.flags & Array::kWritable);
    return add_axes(array.rank, array.shape, array.strides);
  }

  // A subclass may keep its values elsewhere, and a tensor whose storage was freed has the address 0.
  bool read_tensor(Object* object) {
    if (!is_tensor(object)) return false;
    Tensor tensor;
    if (exchange->describe(object, &tensor)) return PyErr_Clear(), false;
    bool empty = false;
    for (int axis = 0; axis < tensor.rank; ++axis) empty |= tensor.shape[axis] == 0;
    address = tensor.data + tensor.offset, length = 2;
    words[0] = int64(tensor.dtype) << 16, words[1] = tensor.device;
    return (address || empty) && tensor.strides && add_axes(tensor.rank, tensor.shape, tensor.strides);
  }

  bool add_axes(int rank, const int64* shape, const int64* strides) {
    if (rank > kMostAxes) return false;
    words[0] |= rank;
    for (int axis = 0; axis < rank; ++axis) words[length++] = shape[axis], words[length++] = strides[axis];
    return true;
  }
};

}  // namespace og

BUILTIN(og_know_arrays) { return og::array_type = arguments[0], og::none(); }

BUILTIN(og_know_tensors) {
  using namespace og;
  exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(arguments[2], "dlpack_exchange_api"));
  if (!exchange) PyErr_Clear();
  const bool usable = exchange && exchange->major == 1 && exchange->describe;
  for (int i = 0; i < 2; ++i) tensor_types[i] = usable ? arguments[i] : nullptr;
  return PyBool_FromLong(usable);
}

BUILTIN(og_scan) {
  using namespace og;
  const long count = PyTuple_Size(arguments[0]);
  long words = count;
  for (long i = 0; i < count; ++i) {
    const Object* object = PyTuple_GetItem(arguments[0], i);
    if (object->type == array_type) words += 2 * static_cast<const Array*>(object)->rank;
    else if (!is_none(object)) return none();
  }
  Object* places = PyBytes_FromStringAndSize(nullptr, 8 * count);
  Object* marks = PyBytes_FromStringAndSize(nullptr, 8 * words);
  if (!places || !marks) return Py_DecRef(places), Py_DecRef(marks), nullptr;
  int64 *addresses = contents<int64>(places), *out = contents<int64>(marks);
  for (long i = 0; i < count; ++i) {
    Object* object = PyTuple_GetItem(arguments[0], i);
    Mark mark;
    if (is_none(object)) mark.address = mark.words[0] = kAbsent, mark.length = 1;
    else mark.read(object);
    addresses[i] = mark.address;
    for (int word = 0; word < mark.length; ++word) *out++ = mark.words[word];
  }
  return Py_BuildValue("NN", places, marks);
}

BUILTIN(og_marks) {
  using namespace og;
  const long count = PyTuple_Size(arguments[0]);
  Object* marks = PyList_New(count);
  for (long i = 0; marks && i < count; ++i) {
    Mark mark;
    const bool read = mark.read(PyTuple_GetItem(arguments[0], i));
    Object* made = read ? PyBytes_FromStringAndSize(mark.words, mark.bytes()) : none();
    if (!made) return Py_DecRef(marks), nullptr;
    PyList_SetItem(marks, i, made);
  }
  return marks;
}

BUILTIN(og_compare) {
  using namespace og;
  const long count = PyTuple_Size(arguments[0]);
  Object *places = PyBytes_FromStringAndSize(nullptr, 8 * count), *present = PyList_New(count), *others = PyList_New(0);
  Object* found = Py_BuildValue("NNN", places, present, others);
  for (long i = 0; found && i < count; ++i) {
    Object *object = PyTuple_GetItem(arguments[0], i), *known = PyList_GetItem(arguments[1], i);
    if (!known) return Py_DecRef(found), nullptr;
    Mark mark;
    const bool alike = !is_none(object) && !is_none(known) && mark.read(object) && mark.is(known);
    contents<int64>(places)[i] = alike ? mark.address : kAbsent;
    PyList_SetItem(present, i, alike ? new_reference(PyList_GetItem(arguments[2], i)) : none());
    if (alike || is_none(object)) continue;
    Object* position = PyLong_FromLong(i);
    const bool added = position && !PyList_Append(others, position);
    Py_DecRef(position);
    if (!added) return Py_DecRef(found), nullptr;
  }
  return found;
}

BUILTIN(og_entries) {
  using namespace og;
  const long count = PyTuple_Size(arguments[0]), offset_word = PyLong_AsLong(arguments[2]);
  Object* places = PyBytes_FromStringAndSize(nullptr, count * sizeof(Footprint));
  if (!places) return nullptr;
  Footprint *first = contents<Footprint>(places), *end = first + count;
  for (long i = 0; i < count; ++i) {
    first[i].object = PyDict_GetItem(PyTuple_GetItem(arguments[0], i), PyTuple_GetItem(arguments[1], i));
    if (!first[i].object) return Py_DecRef(places), none();
  }
  // In a loop so short, many tensors miss the cache side by side.
  for (Footprint* place = first; place < end; ++place)
    if (!place->read(offset_word)) return Py_DecRef(places), none();
  return places;
}

BUILTIN(og_apart) {
  using namespace og;
  const int64 *spans = contents<int64>(arguments[0]), *addresses = contents<int64>(arguments[1]);
  const int64* end = spans + PyBytes_Size(arguments[0]) / 8;
  for (const int64* a = spans; a < end; a += 3)
    for (const int64* b = spans; b < a; b += 3)
      if (addresses[a[2]] + a[0] < addresses[b[2]] + b[1] && addresses[b[2]] + b[0] < addresses[a[2]] + a[1])
        return PyBool_FromLong(false);
  return PyBool_FromLong(true);
}
