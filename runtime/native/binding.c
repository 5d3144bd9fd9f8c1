/* The Python extension. It runs feeds that are already in the model's form, and leaves converting
 * and refusing the others to ../feeds.py, so that the usual call costs no Python at all. */
#include "binding.h"

#include <stdlib.h>
#include <string.h>

static PyObject *Failure;

/* What one call needs. Idle ones wait in a list, which the GIL guards. */
typedef struct frame {
    struct frame *next;
    kiln_context *context;
    kiln_value values[]; /* The inputs, then the outputs. */
} frame;

typedef struct {
    PyObject_HEAD
    PyObject *file, *inputs, *outputs;
    kiln_model *model;
    frame *idle;
    int threads;
    uint64_t seed, runs; /* The random stream belongs to the model, whichever frame a run takes. */
} Runner;

static PyObject *fail(kiln_status status, const kiln_error *error) {
    PyObject *message = PyUnicode_DecodeUTF8(error->message, (Py_ssize_t)strlen(error->message), "replace");
    PyObject *arguments = Py_BuildValue("iN", status, message);
    if (arguments) PyErr_SetObject(Failure, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static bool view_feeds(Runner *self, PyObject *feeds, PyObject *held, kiln_value *values) {
    for (int i = 0; i < self->model->inputs; i++) {
        PyObject *port = PyTuple_GetItem(self->inputs, i);
        PyObject *object = PyDict_GetItem(feeds, PyTuple_GetItem(port, PORT_NAME));
        if (!object || !kiln_view_feed(object, &self->model->ports[i], port, held, &values[i])) return false;
    }
    return true;
}

static PyObject *execute(Runner *self, frame *call) {
    kiln_value *outputs = call->values + self->model->inputs;
    kiln_error error;
    kiln_status status;
    for (int i = 0; i < self->model->inputs; i++) /* With any feed on the GPU, the outputs stay there. */
        for (int j = 0; call->values[i].device && j < self->model->outputs; j++) outputs[j].device = 1;
    call->context->call.random_seed = (kiln_word)self->seed;
    call->context->call.random_counter = (kiln_word)(self->runs++ << 32);
    Py_BEGIN_ALLOW_THREADS
    status = kiln_run(call->context, call->values, outputs, &error);
    Py_END_ALLOW_THREADS
    if (status) return fail(status, &error);

    PyObject *results = PyDict_New();
    for (int i = 0; results && i < self->model->outputs; i++) {
        PyObject *port = PyTuple_GetItem(self->outputs, i);
        PyObject *result = kiln_take_result(call->context, port, &outputs[i]);
        if (!result || PyDict_SetItem(results, PyTuple_GetItem(port, PORT_NAME), result)) Py_CLEAR(results);
        Py_XDECREF(result);
    }
    kiln_free_blocks(call->context);
    return results;
}

static frame *take_frame(Runner *self) {
    size_t bytes = (size_t)(self->model->inputs + self->model->outputs) * sizeof(kiln_value);
    frame *call = self->idle;
    if (call) self->idle = call->next;
    else if (!(call = malloc(sizeof *call + bytes))) return NULL;
    else if (!(call->context = kiln_context_new(self->model, self->threads))) return free(call), NULL;
    memset(call->values, 0, bytes);
    return call;
}

static PyObject *runner_run(PyObject *object, PyObject *feeds) {
    Runner *self = (Runner *)object;
    if (!PyDict_CheckExact(feeds) || PyDict_Size(feeds) != self->model->inputs) Py_RETURN_NONE;
    PyObject *held = PyList_New(0);
    frame *call = held ? take_frame(self) : NULL;
    if (!call) return Py_XDECREF(held), PyErr_NoMemory();
    PyObject *results = view_feeds(self, feeds, held, call->values) ? execute(self, call) : Py_NewRef(Py_None);
    call->next = self->idle;
    self->idle = call;
    Py_DECREF(held);
    return results;
}

static PyObject *runner_seed(PyObject *object, PyObject *number) {
    Runner *self = (Runner *)object;
    self->seed = PyLong_AsUnsignedLongLongMask(number);
    self->runs = 0;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *runner_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *inputs, *outputs;
    PyArrayObject *file;
    int threads;
    if (!PyArg_ParseTuple(arguments, "O!O!O!i", &PyArray_Type, &file, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs,
                          &threads))
        return NULL;
    kiln_model *model;
    kiln_error error;
    kiln_status status = kiln_open_memory(PyArray_DATA(file), PyArray_NBYTES(file), KILN_SKIP_CHECKSUM, &model, &error);
    if (status) return fail(status, &error);
    Runner *self = (Runner *)PyType_GenericAlloc(type, 0);
    if (!self) return kiln_close(model), NULL;
    self->file = Py_NewRef((PyObject *)file);
    self->inputs = Py_NewRef(inputs);
    self->outputs = Py_NewRef(outputs);
    self->model = model;
    self->threads = threads;
    return (PyObject *)self;
}

static void runner_dealloc(PyObject *object) {
    Runner *self = (Runner *)object;
    for (frame *call; (call = self->idle); free(call)) {
        self->idle = call->next;
        kiln_context_free(call->context);
    }
    kiln_close(self->model);
    Py_DECREF(self->file);
    Py_DECREF(self->inputs);
    Py_DECREF(self->outputs);
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *checksum(PyObject *module, PyObject *arguments) {
    (void)module;
    PyArrayObject *file;
    if (!PyArg_ParseTuple(arguments, "O!", &PyArray_Type, &file)) return NULL;
    return PyLong_FromUnsignedLongLong(kiln_checksum(PyArray_DATA(file), PyArray_NBYTES(file)));
}

static PyObject *verify(PyObject *module, PyObject *arguments) {
    (void)module;
    PyArrayObject *file;
    if (!PyArg_ParseTuple(arguments, "O!", &PyArray_Type, &file)) return NULL;
    kiln_error error;
    kiln_status status = kiln_verify(PyArray_DATA(file), PyArray_NBYTES(file), 0, &error);
    return status ? fail(status, &error) : Py_NewRef(Py_None);
}

static PyObject *cpu_runs(PyObject *module, PyObject *arguments) {
    (void)module;
    int cpu;
    return PyArg_ParseTuple(arguments, "i", &cpu) ? PyBool_FromLong(kiln_cpu_runs(cpu)) : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef methods[] = {{"run", runner_run, METH_O, NULL}, {"seed", runner_seed, METH_O, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_new, runner_new}, {Py_tp_dealloc, runner_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"tensorkiln.runtime._native.Runner", sizeof(Runner), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyMethodDef functions[] = {
        {"checksum", checksum, METH_VARARGS, NULL},
        {"verify", verify, METH_VARARGS, NULL},
        {"cpu_runs", cpu_runs, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

    import_array();
    PyObject *module = PyModule_Create(&definition), *runner = PyType_FromSpec(&spec);
    Failure = PyErr_NewException("tensorkiln.runtime._native.Failure", NULL, NULL);
    if (!module || PyModule_AddObjectRef(module, "Runner", runner) || PyModule_AddObjectRef(module, "Failure", Failure) ||
        kiln_add_dlpack(module))
        Py_CLEAR(module);
    Py_XDECREF(runner);
    return module;
}
