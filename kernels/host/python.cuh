// What the runtime needs of Python's stable ABI, whose headers may not be installed.
//
// Its entry points are built-in functions (METH_FASTCALL), which Python calls ten times as fast as ctypes can.
// optim_gpu/backends/native/__init__.py makes them. They trust their arguments, since only the package calls them.
#pragma once

namespace og {

struct Object {
  char counts[OG_OBJECT_SIZE - sizeof(void*)];
  const Object* type;
};

}  // namespace og

#define BUILTIN(name) extern "C" og::Object* name(og::Object*, og::Object* const* arguments, long)

extern "C" {
extern og::Object _Py_NoneStruct, PyBytes_Type;
long PyTuple_Size(og::Object*);
og::Object* PyTuple_GetItem(og::Object*, long);
og::Object* PyList_New(long);
og::Object* PyList_GetItem(og::Object*, long);
int PyList_SetItem(og::Object*, long, og::Object*);
int PyList_Append(og::Object*, og::Object*);
og::Object* PyDict_GetItem(og::Object*, og::Object*);
og::Object* PyBytes_FromStringAndSize(const void*, long);
char* PyBytes_AsString(og::Object*);
long PyBytes_Size(og::Object*);
char* PyByteArray_AsString(og::Object*);
og::Object* PyLong_FromLong(long);
long PyLong_AsLong(og::Object*);
og::Object* PyBool_FromLong(long);
void* PyCapsule_GetPointer(og::Object*, const char*);
og::Object* Py_BuildValue(const char*, ...);
og::Object* PyErr_NoMemory();
void PyErr_Clear();
void Py_IncRef(og::Object*);
void Py_DecRef(og::Object*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace og {

inline bool is_none(const Object* object) { return object == &_Py_NoneStruct; }
inline Object* new_reference(Object* object) { return Py_IncRef(object), object; }
inline Object* none() { return new_reference(&_Py_NoneStruct); }

// The contents of bytes or of a bytearray, or null for None.
template <class T>
T* contents(Object* object) {
  if (is_none(object)) return nullptr;
  return reinterpret_cast<T*>(object->type == &PyBytes_Type ? PyBytes_AsString(object) : PyByteArray_AsString(object));
}

}  // namespace og
