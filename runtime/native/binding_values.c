/* Python's objects as the runtime's values, and back. */
#define NO_IMPORT_ARRAY
#include "binding.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "NumPy's dims are passed as they are");

/* Takes over the reference. */
static bool hold(PyObject *held, PyObject *object) {
    bool is_held = object && !PyList_Append(held, object);
    Py_XDECREF(object);
    return is_held;
}

static void *held_memory(PyObject *held, Py_ssize_t bytes) {
    PyObject *memory = PyBytes_FromStringAndSize(NULL, bytes + 1);
    return hold(held, memory) ? PyBytes_AsString(memory) : NULL;
}

static bool view_strings(PyArrayObject *array, PyObject *held, kiln_value *value) {
    PyObject *copy = PyArray_NewCopy(array, NPY_CORDER);
    int64_t *words = hold(held, copy) ? held_memory(held, 2 * PyArray_SIZE(array) * sizeof *words) : NULL;
    if (!(value->data = words)) return false;
    PyObject **texts = PyArray_DATA((PyArrayObject *)copy);
    for (npy_intp i = 0; i < PyArray_SIZE(array); i++) {
        char *bytes = NULL;
        Py_ssize_t length = 0;
        if (texts[i] && PyUnicode_Check(texts[i])) bytes = (char *)PyUnicode_AsUTF8AndSize(texts[i], &length);
        else if (texts[i] && PyBytes_Check(texts[i])) PyBytes_AsStringAndSize(texts[i], &bytes, &length);
        if (!bytes) return false;
        words[2 * i] = KILN_WORD(bytes);
        words[2 * i + 1] = length;
    }
    return true;
}

static bool view_tensor(PyObject *object, int code, PyObject *dtype, PyObject *held, kiln_value *value) {
    if (!PyArray_CheckExact(object)) return kiln_view_borrowed(object, code, value);
    PyArrayObject *array = (PyArrayObject *)object;
    PyArray_Descr *wanted = (PyArray_Descr *)dtype;
    if (!PyArray_ISCARRAY_RO(array)) return false;
    if (PyArray_DESCR(array) != wanted && !PyArray_EquivTypes(PyArray_DESCR(array), wanted)) return false;
    *value = kiln_tensor(code, PyArray_NDIM(array), (const int64_t *)PyArray_DIMS(array), PyArray_DATA(array));
    return code != KILN_STRING || view_strings(array, held, value);
}

/* A sequence or a map comes as a tuple, which no other thread can change. */
static bool view_items(PyObject *object, const kiln_port *port, PyObject *fields, PyObject *held, kiln_value *value) {
    if (!PyTuple_CheckExact(object)) return false;
    Py_ssize_t count = PyTuple_Size(object);
    kiln_value *items = held_memory(held, count * sizeof *items);
    *value = (kiln_value){.kind = port->kind, .dtype = port->dtype, .count = count, .items = items};
    for (Py_ssize_t i = 0; items && i < count; i++) {
        bool is_key = port->kind == KILN_MAP && i == 0;
        PyObject *dtype = PyTuple_GetItem(fields, is_key ? PORT_KEY_DTYPE : PORT_DTYPE);
        int code = is_key ? port->key_dtype : port->dtype;
        if (!view_tensor(PyTuple_GetItem(object, i), code, dtype, held, &items[i])) return false;
    }
    return items;
}

bool kiln_view_feed(PyObject *object, const kiln_port *port, PyObject *fields, PyObject *held, kiln_value *value) {
    if (object == Py_None) return port->is_optional;
    bool fits = !PyList_Append(held, object) &&
                (port->kind == KILN_TENSOR
                     ? view_tensor(object, port->dtype, PyTuple_GetItem(fields, PORT_DTYPE), held, value)
                     : view_items(object, port, fields, held, value));
    if (!fits) PyErr_Clear();
    return fits;
}

/* Of one of the types that a map may hold. */
static PyObject *element_at(const kiln_value *tensor, int64_t i) {
    const int64_t *words = tensor->data;
    switch (tensor->dtype) {
    case KILN_STRING: return PyUnicode_DecodeUTF8(KILN_POINTER(words[2 * i]), words[2 * i + 1], "replace");
    case KILN_FLOAT32: return PyFloat_FromDouble(((const float *)tensor->data)[i]);
    case KILN_FLOAT64: return PyFloat_FromDouble(((const double *)tensor->data)[i]);
    default: return PyLong_FromLongLong(words[i]);
    }
}

static PyObject *new_array(PyObject *fields, const kiln_value *value, void *data) {
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyTuple_GetItem(fields, PORT_DTYPE));
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, (int)value->rank, (const npy_intp *)value->dims, NULL,
                                           data, data ? NPY_ARRAY_CARRAY : 0, NULL);
    if (array || !PyErr_ExceptionMatches(PyExc_ValueError)) return array;
    PyErr_Clear();
    const char *message = "output %R has a shape that NumPy cannot hold; check the inputs that decide shapes";
    return kiln_raise(KILN_BAD_INPUT, PyUnicode_FromFormat(message, PyTuple_GetItem(fields, PORT_NAME)));
}

static PyObject *copy_tensor(PyObject *fields, const kiln_value *value) {
    PyArrayObject *array = (PyArrayObject *)new_array(fields, value, NULL);
    if (array && value->dtype != KILN_STRING) memcpy(PyArray_DATA(array), value->data, (size_t)PyArray_NBYTES(array));
    for (npy_intp i = 0; array && value->dtype == KILN_STRING && i < PyArray_SIZE(array); i++) {
        PyObject **slot = (PyObject **)PyArray_DATA(array) + i;
        Py_XDECREF(*slot);
        if (!(*slot = element_at(value, i))) Py_CLEAR(array);
    }
    return (PyObject *)array;
}

static PyObject *take_tensor(kiln_lender *lender, kiln_context *context, PyObject *fields, const kiln_value *value) {
    enum { MOST_COPIED = 256 }; /* So few elements are quicker to copy than to lend. */
    npy_intp count = PyArray_OverflowMultiplyList((const npy_intp *)value->dims, (int)value->rank);
    if (value->dtype == KILN_STRING || count <= MOST_COPIED) return copy_tensor(fields, value);
    PyObject *owner = kiln_lend(lender, context, value->owner);
    return owner ? kiln_with_base(new_array(fields, value, value->data), owner) : NULL;
}

static PyObject *keys_of(const kiln_value *map) {
    PyObject *keys = PyTuple_New(map->items[0].dims[0]);
    for (int64_t i = 0; keys && i < map->items[0].dims[0]; i++) {
        PyObject *key = element_at(&map->items[0], i);
        if (!key || PyTuple_SetItem(keys, i, key)) Py_CLEAR(keys);
    }
    return keys;
}

static PyObject *copy_map(const kiln_value *map, PyObject *keys) {
    PyObject *dict = keys ? PyDict_New() : NULL;
    for (int64_t i = 0; dict && i < map->items[1].dims[0]; i++) {
        PyObject *element = element_at(&map->items[1], i);
        if (!element || PyDict_SetItem(dict, PyTuple_GetItem(keys, i), element)) Py_CLEAR(dict);
        Py_XDECREF(element);
    }
    return dict;
}

/* Items are copied, since they may be inputs, weights, or each other. The maps of a sequence share their keys. */
static PyObject *copy_sequence(PyObject *fields, const kiln_value *value) {
    bool has_maps = value->count && value->items[0].kind == KILN_MAP;
    PyObject *list = PyList_New(value->count), *keys = has_maps ? keys_of(value->items) : NULL;
    for (Py_ssize_t i = 0; list && i < value->count; i++) {
        PyObject *item = has_maps ? copy_map(&value->items[i], keys) : copy_tensor(fields, &value->items[i]);
        if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
    }
    Py_XDECREF(keys);
    return list;
}

PyObject *kiln_take_result(kiln_lender *lender, kiln_context *context, PyObject *fields, const kiln_value *value) {
    if (value->kind == KILN_TENSOR && value->device)
        return kiln_take_from_gpu(PyTuple_GetItem(fields, PORT_DTYPE), value);
    if (value->kind == KILN_TENSOR) return take_tensor(lender, context, fields, value);
    if (value->kind != KILN_MAP) return value->kind == KILN_ABSENT ? Py_NewRef(Py_None) : copy_sequence(fields, value);
    PyObject *keys = keys_of(value), *dict = copy_map(value, keys);
    Py_XDECREF(keys);
    return dict;
}
