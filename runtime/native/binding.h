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
enum { PORT_NAME, PORT_DTYPE, PORT_KEY_DTYPE };

/* False, with no exception set, unless `object` is in the port's own form. The list `held` keeps alive whatever
 * `value` points to, since other threads may run while the model does. */
bool kiln_view_feed(PyObject *object, const kiln_port *port, PyObject *fields, PyObject *held, kiln_value *value);
PyObject *kiln_take_result(kiln_context *context, PyObject *fields, const kiln_value *value);

/* binding_dlpack.c */
bool kiln_view_borrowed(PyObject *object, int code, kiln_value *value);
PyObject *kiln_take_from_gpu(PyObject *dtype, const kiln_value *value);
int kiln_add_dlpack(PyObject *module);

#endif
