/* Runs feeds that are already in the model's form. Converting and refusing the others is left to ../feeds.py and
 * ../buffers.py, so that the usual call costs no Python at all. */
#define NO_IMPORT_ARRAY
#include "binding.h"

#include <stdlib.h>
#include <string.h>

/* A frame goes once it has been idle for so many calls, times the number of frames. */
enum { IDLE_CALLS_PER_FRAME = 16 };

/* What one call needs. Idle ones wait in a list, the latest first, which the GIL guards. */
typedef struct frame {
    struct frame *next;
    kiln_context *context;
    uint64_t last_call;
    kiln_value values[]; /* The inputs, then the outputs. */
} frame;

typedef struct {
    PyObject_HEAD
    PyObject *file, *inputs, *outputs;
    kiln_model *model;
    kiln_lender *lender;
    frame *idle;
    uint64_t frames, calls;
    int threads;
    size_t memory_limit;
    uint64_t seed, runs; /* The random stream belongs to the model, whichever frame a run takes. */
} Runner;

static bool view_feeds(Runner *self, PyObject *feeds, PyObject *held, kiln_value *values) {
    for (int i = 0; i < self->model->inputs; i++) {
        PyObject *port = PyTuple_GetItem(self->inputs, i);
        PyObject *object = PyDict_GetItem(feeds, PyTuple_GetItem(port, PORT_NAME));
        if (!object || !kiln_view_feed(object, &self->model->ports[i], port, held, &values[i])) return false;
    }
    return true;
}

static PyObject *take_result(Runner *self, kiln_context *context, PyObject *port, const kiln_value *value,
                             kiln_offer *offer) {
    if (!offer || !offer->array || value->kind != KILN_TENSOR)
        return kiln_take_result(self->lender, context, port, value);
    if (!offer->is_direct && !(offer->source = kiln_take_result(self->lender, context, port, value))) return NULL;
    return kiln_take_offer(offer, value);
}

static PyObject *take_results(Runner *self, kiln_context *context, const kiln_value *outputs, kiln_offer *offers) {
    PyObject *results = PyDict_New();
    for (int i = 0; results && i < self->model->outputs; i++) {
        PyObject *port = PyTuple_GetItem(self->outputs, i);
        PyObject *result = take_result(self, context, port, &outputs[i], offers ? &offers[i] : NULL);
        if (!result || PyDict_SetItem(results, PyTuple_GetItem(port, PORT_NAME), result)) Py_CLEAR(results);
        Py_XDECREF(result);
    }
    if (results && offers && !kiln_fill_offers(offers, self->model->outputs)) Py_CLEAR(results);
    kiln_free_blocks(context);
    return results;
}

static PyObject *execute(Runner *self, frame *call, kiln_offer *offers, PyObject *stop) {
    kiln_value *outputs = call->values + self->model->inputs;
    for (int i = 0; i < self->model->inputs; i++) /* With any feed on the GPU, the outputs stay there. */
        for (int j = 0; call->values[i].device && j < self->model->outputs; j++)
            outputs[j].device = !offers || !offers[j].array;
    call->context->call.random_seed = (kiln_word)self->seed;
    call->context->call.random_counter = (kiln_word)(self->runs++ << 32);
    kiln_error error;
    kiln_offer_returns(self->lender, call->context);
    kiln_status status = kiln_run_stoppably(call->context, call->values, outputs, stop, &error);
    kiln_drop_returns(self->lender, call->context);
    if (status) return PyErr_Occurred() ? NULL : kiln_raise_error(status, &error);
    return take_results(self, call->context, outputs, offers);
}

/* A KV cache whose array is given for its present too is appended to where it lies. */
static void find_shared_caches(Runner *self, PyObject *feeds, PyObject *out, kiln_offer *offers) {
    for (int i = 0; PyDict_CheckExact(out) && i < self->model->outputs; i++) {
        PyObject *port = PyTuple_GetItem(self->outputs, i);
        PyObject *past = PyDict_GetItem(feeds, PyTuple_GetItem(port, PORT_PAST));
        PyObject *present = PyDict_GetItem(out, PyTuple_GetItem(port, PORT_NAME));
        if (!past || !present || !PyArray_Check(past) || !PyArray_Check(present)) continue;
        PyArrayObject *before = (PyArrayObject *)past, *after = (PyArrayObject *)present;
        if (PyArray_DATA(before) == PyArray_DATA(after) && PyArray_SAMESHAPE(before, after)) offers[i].past = past;
    }
}

static PyObject *run_in(Runner *self, frame *call, PyObject *feeds, PyObject *out, PyObject *stop, PyObject *held) {
    if (!view_feeds(self, feeds, held, call->values)) Py_RETURN_NONE;
    if (out == Py_None) return execute(self, call, NULL, stop);
    kiln_offer *offers = calloc((size_t)self->model->outputs + 1, sizeof *offers);
    if (!offers) return PyErr_NoMemory();
    find_shared_caches(self, feeds, out, offers);
    bool fits = kiln_view_offers(out, self->model, self->outputs, held, offers, call->values + self->model->inputs);
    PyObject *results = NULL;
    if (fits) results = execute(self, call, offers, stop);
    else if (!PyErr_Occurred()) results = Py_NewRef(Py_None);
    kiln_free_offers(offers, self->model->outputs);
    return results;
}

static frame *take_frame(Runner *self) {
    size_t bytes = (size_t)(self->model->inputs + self->model->outputs) * sizeof(kiln_value);
    frame *call = self->idle;
    if (call) {
        self->idle = call->next;
    } else {
        if (!(call = malloc(sizeof *call + bytes))) return NULL;
        if (!(call->context = kiln_context_new(self->model, self->threads))) return free(call), NULL;
        self->frames++;
    }
    memset(call->values, 0, bytes);
    if ((size_t)call->context->call.memory_limit != self->memory_limit)
        kiln_context_limit_memory(call->context, self->memory_limit);
    return call;
}

static void free_frames(Runner *self, frame **list) {
    for (frame *call; (call = *list); free(call)) {
        *list = call->next;
        kiln_context_free(call->context);
        self->frames--;
    }
}

/* Only a run trims a context, so those that a burst of calls left behind would keep their memory for ever. */
static void return_frame(Runner *self, frame *call) {
    call->last_call = ++self->calls;
    call->next = self->idle;
    self->idle = call;
    frame **stale = &call->next;
    while (*stale && self->calls - (*stale)->last_call < IDLE_CALLS_PER_FRAME * self->frames) stale = &(*stale)->next;
    free_frames(self, stale);
}

static PyObject *runner_run(PyObject *object, PyObject *const *arguments, Py_ssize_t count) {
    Runner *self = (Runner *)object;
    if (count < 3) return PyErr_Format(PyExc_TypeError, "expected feeds, out, stop and perhaps a stream");
    PyObject *feeds = arguments[0];
    if (!PyDict_CheckExact(feeds) || PyDict_Size(feeds) != self->model->inputs) Py_RETURN_NONE;
    PyObject *held = PyList_New(0);
    frame *call = held ? take_frame(self) : NULL;
    if (!call) return Py_XDECREF(held), PyErr_NoMemory();
    kiln_stream *stream = count > 3 ? kiln_unwrap_stream(arguments[3]) : NULL;
    kiln_error error;
    kiln_status status = stream ? kiln_stream_enter(stream, call->context, &error) : KILN_OK;
    PyObject *results =
        status ? kiln_raise_error(status, &error) : run_in(self, call, feeds, arguments[1], arguments[2], held);
    /* The run counts only once the caller is sure to get its results. */
    if (stream && !status) kiln_stream_leave(call->context, results && results != Py_None);
    return_frame(self, call);
    Py_DECREF(held);
    return results;
}

static PyObject *runner_stream(PyObject *object, PyObject *unused) {
    (void)unused;
    return kiln_wrap_stream(object, kiln_stream_new(((Runner *)object)->model));
}

static PyObject *runner_seed(PyObject *object, PyObject *number) {
    Runner *self = (Runner *)object;
    self->seed = PyLong_AsUnsignedLongLongMask(number);
    self->runs = 0;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *runner_limit_memory(PyObject *object, PyObject *number) {
    Runner *self = (Runner *)object;
    size_t bytes = PyLong_AsSize_t(number);
    if (PyErr_Occurred()) return NULL;
    self->memory_limit = bytes;
    free_frames(self, &self->idle);
    kiln_lender_empty(self->lender);
    Py_RETURN_NONE;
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
    if (status) return kiln_raise_error(status, &error);
    kiln_lender *lender = kiln_lender_new();
    Runner *self = lender ? (Runner *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) return free(lender), kiln_close(model), PyErr_NoMemory();
    self->lender = lender;
    self->file = Py_NewRef((PyObject *)file);
    self->inputs = Py_NewRef(inputs);
    self->outputs = Py_NewRef(outputs);
    self->model = model;
    self->threads = threads;
    return (PyObject *)self;
}

static void runner_dealloc(PyObject *object) {
    Runner *self = (Runner *)object;
    free_frames(self, &self->idle);
    kiln_lender_free(self->lender);
    kiln_close(self->model);
    Py_DECREF(self->file);
    Py_DECREF(self->inputs);
    Py_DECREF(self->outputs);
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

int kiln_add_runner(PyObject *module) {
    static PyMethodDef methods[] = {
        {"run", (PyCFunction)(void (*)(void))runner_run, METH_FASTCALL, NULL},
        {"stream", runner_stream, METH_NOARGS, NULL},
        {"seed", runner_seed, METH_O, NULL},
        {"limit_memory", runner_limit_memory, METH_O, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, runner_new}, {Py_tp_dealloc, runner_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"tensorkiln.runtime._native.Runner", sizeof(Runner), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *runner = PyType_FromSpec(&spec);
    int failed = PyModule_AddObjectRef(module, "Runner", runner);
    Py_XDECREF(runner);
    return failed || kiln_add_stream(module);
}
