/* What the files of the Python extension share. */
#ifndef KILN_BINDING_H
#define KILN_BINDING_H

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL kiln_array_api
#include <Python.h>
#include <numpy/arrayobject.h>

#include "internal.h"

/* The fields of the tuple that holds what Python needs to know of a port. */
enum { PORT_NAME, PORT_DTYPE, PORT_KEY_DTYPE, PORT_PAST };

/* binding.c. Each takes over its last argument where that is an object. The first two raise _native.Failure. */
PyObject *kiln_raise(kiln_status status, PyObject *message);
PyObject *kiln_raise_error(kiln_status status, const kiln_error *error);
PyObject *kiln_with_base(PyObject *array, PyObject *base);

/* binding_runner.c */
int kiln_add_runner(PyObject *module);

/* binding_stream.c. The first takes over `stream`; the second gives null for any other object. */
PyObject *kiln_wrap_stream(PyObject *runner, kiln_stream *stream);
kiln_stream *kiln_unwrap_stream(PyObject *object);
int kiln_add_stream(PyObject *module);

/* binding_loans.c */
typedef struct kiln_lender kiln_lender;
kiln_lender *kiln_lender_new(void);
void kiln_lender_empty(kiln_lender *lender);
void kiln_lender_free(kiln_lender *lender);
/* Before a run, and after it. */
void kiln_offer_returns(kiln_lender *lender, kiln_context *context);
void kiln_drop_returns(kiln_lender *lender, kiln_context *context);
/* An object that owns the block from now on. */
PyObject *kiln_lend(kiln_lender *lender, kiln_context *context, kiln_word block);

/* binding_values.c */
/* False, with no exception set, unless `object` is in the port's own form. The list `held` keeps alive whatever
 * `value` points to, since other threads may run while the model does. */
bool kiln_view_feed(PyObject *object, const kiln_port *port, PyObject *fields, PyObject *held, kiln_value *value);
PyObject *kiln_take_result(kiln_lender *lender, kiln_context *context, PyObject *fields, const kiln_value *value);

/* binding_buffers.c */
typedef struct kiln_span {
    intptr_t low, high;
} kiln_span;

/* The caller's array for one output; all zeros where there is none. */
typedef struct kiln_offer {
    PyObject *name;
    PyArrayObject *array;
    kiln_span span;
    bool is_direct;
    PyObject *past; /* A feed that the model may overwrite with this output, or null. */
    PyObject *target, *source; /* The part that the output takes, and what is still to be copied there. */
} kiln_offer;

/* False with no exception set if `out` is not in the model's form. `inputs` is the list that holds the feeds. */
bool kiln_view_offers(PyObject *out, const kiln_model *model, PyObject *ports, PyObject *inputs, kiln_offer *offers,
                      kiln_value *outputs);
/* The part of the array that `value` takes. */
PyObject *kiln_take_offer(kiln_offer *offer, const kiln_value *value);
/* Once all the results are taken, since one may still lie in an input that this overwrites. */
bool kiln_fill_offers(const kiln_offer *offers, int count);
void kiln_free_offers(kiln_offer *offers, int count);

/* binding_stopping.c. kiln_run without the GIL. If a signal's handler has raised, its exception is set. */
kiln_status kiln_run_stoppably(kiln_context *context, const kiln_value *inputs, kiln_value *outputs, PyObject *stop,
                               kiln_error *error);
int kiln_add_stopping(PyObject *module);

/* binding_dlpack.c */
bool kiln_view_borrowed(PyObject *object, int code, kiln_value *value);
PyObject *kiln_take_from_gpu(PyObject *dtype, const kiln_value *value);
int kiln_add_dlpack(PyObject *module);

#endif
