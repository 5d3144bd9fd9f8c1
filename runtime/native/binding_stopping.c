/* What ends a run from Python early: a signal whose handler raises, as Ctrl-C's does, or a ../stopping.py Stop. */
#define NO_IMPORT_ARRAY
#include "binding.h"

/* Taking the GIL may cost a wait of 5 ms. */
enum { NANOSECONDS_BETWEEN_LOOKS = 100000000 };

/* A run in progress. */
typedef struct kiln_watch {
    struct kiln_watch *next;
    kiln_context *context;
    PyObject *stop;
    PyThreadState *thread;
    int64_t last_look;
} kiln_watch;

/* The runs in progress that were given a Stop. The GIL guards it. */
static kiln_watch *stoppable;

static bool is_main_thread(void) {
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *number = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    bool is_main = number && PyLong_AsUnsignedLongMask(number) == PyThread_get_thread_ident();
    Py_XDECREF(number);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    return is_main;
}

/* Python's handlers run here, in the middle of the model, so one that returns costs the run nothing. */
static bool has_handler_raised(void *argument) {
    kiln_watch *watch = argument;
    int64_t now = kiln_nanoseconds();
    if (!watch->last_look) watch->last_look = now;
    if (now - watch->last_look < NANOSECONDS_BETWEEN_LOOKS) return false;
    PyEval_RestoreThread(watch->thread);
    if (!PyErr_CheckSignals() && !is_main_thread()) watch->context->should_stop = NULL; /* It never runs handlers. */
    bool has_raised = PyErr_Occurred();
    PyEval_SaveThread();
    kiln_enter_float_mode();
    watch->last_look = kiln_nanoseconds();
    return has_raised;
}

kiln_status kiln_run_stoppably(kiln_context *context, const kiln_value *inputs, kiln_value *outputs, PyObject *stop,
                               kiln_error *error) {
    kiln_watch watch = {.context = context, .stop = stop, .next = stoppable};
    context->should_stop = has_handler_raised;
    context->watcher = &watch;
    if (stop != Py_None) {
        stoppable = &watch; /* First, so that a Stop which is set while it is being read is not missed. */
        if (PyObject_IsTrue(stop)) kiln_context_cancel(context);
    }
    watch.thread = PyEval_SaveThread();
    kiln_status status = kiln_run(context, inputs, outputs, error);
    PyEval_RestoreThread(watch.thread);
    if (stop == Py_None) return status;
    kiln_watch **link = &stoppable;
    while (*link && *link != &watch) link = &(*link)->next;
    if (*link) *link = watch.next;
    kiln_context_resume(context);
    return status;
}

static PyObject *cancel(PyObject *module, PyObject *stop) {
    (void)module;
    for (kiln_watch *watch = stoppable; watch; watch = watch->next)
        if (watch->stop == stop) kiln_context_cancel(watch->context);
    Py_RETURN_NONE;
}

/* They lie on the stacks of threads that a forked child does not have. */
static void forget_runs(void) { stoppable = NULL; }

int kiln_add_stopping(PyObject *module) {
    static PyMethodDef functions[] = {{"cancel", cancel, METH_O, NULL}, {0}};
    kiln_after_fork(forget_runs);
    return PyModule_AddFunctions(module, functions);
}
