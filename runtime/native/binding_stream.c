/* A kiln_stream as a Python object. Its runner makes it and runs it. */
#define NO_IMPORT_ARRAY
#include "binding.h"

typedef struct {
    PyObject_HEAD
    PyObject *runner; /* Keeps the model open. */
    kiln_stream *stream;
} Stream;

static PyTypeObject *stream_type;

PyObject *kiln_wrap_stream(PyObject *runner, kiln_stream *stream) {
    Stream *self = stream ? (Stream *)PyType_GenericAlloc(stream_type, 0) : NULL;
    if (!self) return kiln_stream_free(stream), PyErr_NoMemory();
    self->runner = Py_NewRef(runner);
    self->stream = stream;
    return (PyObject *)self;
}

kiln_stream *kiln_unwrap_stream(PyObject *object) {
    return Py_TYPE(object) == stream_type ? ((Stream *)object)->stream : NULL;
}

static PyObject *none_unless(kiln_status status, const kiln_error *error) {
    return status ? kiln_raise_error(status, error) : Py_NewRef(Py_None);
}

static PyObject *stream_length(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyLong_FromLongLong(kiln_stream_length(((Stream *)self)->stream));
}

static PyObject *stream_reset(PyObject *self, PyObject *unused) {
    (void)unused;
    kiln_error error;
    return none_unless(kiln_stream_reset(((Stream *)self)->stream, &error), &error);
}

static PyObject *stream_truncate(PyObject *self, PyObject *number) {
    long long length = PyLong_AsLongLong(number);
    if (PyErr_Occurred()) return NULL;
    kiln_error error;
    return none_unless(kiln_stream_truncate(((Stream *)self)->stream, length, &error), &error);
}

/* With the GIL held, so that many threads can copy one stream without refusing each other. */
static PyObject *stream_copy(PyObject *object, PyObject *unused) {
    (void)unused;
    Stream *self = (Stream *)object;
    kiln_stream *copy;
    kiln_error error;
    kiln_status status = kiln_stream_copy(self->stream, &copy, &error);
    return status ? kiln_raise_error(status, &error) : kiln_wrap_stream(self->runner, copy);
}

static void stream_dealloc(PyObject *object) {
    Stream *self = (Stream *)object;
    kiln_stream_free(self->stream);
    Py_DECREF(self->runner);
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

int kiln_add_stream(PyObject *module) {
    static PyMethodDef methods[] = {
        {"length", stream_length, METH_NOARGS, NULL},
        {"reset", stream_reset, METH_NOARGS, NULL},
        {"truncate", stream_truncate, METH_O, NULL},
        {"copy", stream_copy, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_dealloc, stream_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"tensorkiln.runtime._native.Stream", sizeof(Stream), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    stream_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return PyModule_AddObjectRef(module, "Stream", (PyObject *)stream_type);
}
