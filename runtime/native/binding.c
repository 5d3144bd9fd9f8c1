/* The Python extension: the module itself, and what it knows of files and CPUs. */
#include "binding.h"

#include <errno.h>
#include <string.h>

static PyObject *Failure;

PyObject *kiln_raise(kiln_status status, PyObject *message) {
    PyObject *arguments = Py_BuildValue("iN", status, message);
    if (arguments) PyErr_SetObject(Failure, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

PyObject *kiln_raise_error(kiln_status status, const kiln_error *error) {
    return kiln_raise(status, PyUnicode_DecodeUTF8(error->message, (Py_ssize_t)strlen(error->message), "replace"));
}

PyObject *kiln_with_base(PyObject *array, PyObject *base) {
    if (!array) Py_DECREF(base);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, base)) Py_CLEAR(array);
    return array;
}

static void unmap(PyObject *capsule) {
    kiln_unmap((kiln_mapping){PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule)});
}

/* Python's own mmap would keep a descriptor open for each model. */
static PyObject *read_file(PyObject *module, PyObject *path) {
    (void)module;
    char *name;
    size_t size;
    if (PyBytes_AsStringAndSize(path, &name, NULL)) return NULL;
    kiln_mapping file = kiln_read_file(name, &size);
    npy_intp count = (npy_intp)size;
    if (!file.start && errno == EINVAL) return PyArray_SimpleNew(1, &count, NPY_UINT8); /* Empty, so no .kiln. */
    if (!file.start) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *owner = PyCapsule_New(file.start, NULL, unmap);
    if (!owner) return kiln_unmap(file), NULL;
    PyCapsule_SetContext(owner, (void *)file.size);
    return kiln_with_base(PyArray_New(&PyArray_Type, 1, &count, NPY_UINT8, NULL, file.start, 0, 0, NULL), owner);
}

static PyObject *checksum(PyObject *module, PyObject *arguments) {
    (void)module;
    PyArrayObject *file;
    if (!PyArg_ParseTuple(arguments, "O!", &PyArray_Type, &file)) return NULL;
    return PyLong_FromUnsignedLongLong(kiln_checksum(PyArray_DATA(file), PyArray_NBYTES(file)));
}

/* A file may be sound though it cannot run here. */
static PyObject *verify(PyObject *module, PyObject *arguments) {
    (void)module;
    PyArrayObject *file;
    if (!PyArg_ParseTuple(arguments, "O!", &PyArray_Type, &file)) return NULL;
    kiln_model *model;
    kiln_error error;
    kiln_status status;
    Py_BEGIN_ALLOW_THREADS
    status = kiln_open_memory(PyArray_DATA(file), PyArray_NBYTES(file), 0, &model, &error);
    kiln_close(model);
    Py_END_ALLOW_THREADS
    return status && status != KILN_WRONG_CPU ? kiln_raise_error(status, &error) : Py_NewRef(Py_None);
}

static PyObject *cpu_runs(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned cpu;
    return PyArg_ParseTuple(arguments, "I", &cpu) ? PyBool_FromLong(kiln_cpu_runs(cpu)) : NULL;
}

static PyObject *this_cpu(PyObject *module, PyObject *nothing) {
    (void)module;
    (void)nothing;
    return PyLong_FromUnsignedLong(kiln_this_cpu());
}

static PyObject *core_count(PyObject *module, PyObject *nothing) {
    (void)module;
    (void)nothing;
    return PyLong_FromLong(kiln_core_count());
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"read_file", read_file, METH_O, NULL},
        {"checksum", checksum, METH_VARARGS, NULL},
        {"verify", verify, METH_VARARGS, NULL},
        {"cpu_runs", cpu_runs, METH_VARARGS, NULL},
        {"this_cpu", this_cpu, METH_NOARGS, NULL},
        {"core_count", core_count, METH_NOARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

    import_array();
    PyObject *module = PyModule_Create(&definition);
    Failure = PyErr_NewException("tensorkiln.runtime._native.Failure", NULL, NULL);
    if (!module || PyModule_AddObjectRef(module, "Failure", Failure) || kiln_add_runner(module) ||
        kiln_add_stopping(module) || kiln_add_dlpack(module))
        Py_CLEAR(module);
    return module;
}
