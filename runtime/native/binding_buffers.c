/* The arrays that a caller offers for outputs. The model writes straight into one that is dense and apart from the
 * inputs. Any other is filled when the run is over, so the result is the same either way. */
#define NO_IMPORT_ARRAY
#include "binding.h"

#include <stdlib.h>

/* Empty, and so apart from all others, if the array is. */
static kiln_span span_of(PyArrayObject *array) {
    intptr_t start = (intptr_t)PyArray_DATA(array);
    kiln_span span = {start, start + PyArray_ITEMSIZE(array)};
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        if (!PyArray_DIM(array, axis)) return (kiln_span){0};
        intptr_t reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? &span.low : &span.high) += reach;
    }
    return span;
}

static bool overlap(kiln_span a, kiln_span b) { return a.low < b.high && b.low < a.high; }

/* Spans that overlap may still share nothing, as two columns of one matrix do. */
static bool are_apart(const kiln_offer *a, const kiln_offer *b) {
    if (!overlap(a->span, b->span)) return true;
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *shares = numpy ? PyObject_CallMethod(numpy, "shares_memory", "OO", a->array, b->array) : NULL;
    bool is_apart = shares == Py_False;
    const char *message = "the arrays for outputs %R and %R overlap; give each its own memory";
    if (shares && !is_apart) kiln_raise(KILN_BAD_INPUT, PyUnicode_FromFormat(message, a->name, b->name));
    Py_XDECREF(shares);
    Py_XDECREF(numpy);
    return is_apart;
}

static void avoid_input(PyObject *input, kiln_offer *offers, int count) {
    if (PyTuple_CheckExact(input))
        for (Py_ssize_t i = 0; i < PyTuple_Size(input); i++) avoid_input(PyTuple_GetItem(input, i), offers, count);
    if (!PyArray_Check(input)) return;
    kiln_span span = span_of((PyArrayObject *)input);
    for (int i = 0; i < count; i++) {
        if (offers[i].past == input) offers[i].past = NULL; /* Once: the same array may feed another input too. */
        else offers[i].is_direct &= !overlap(span, offers[i].span);
    }
}

static bool view_offer(PyObject *object, const kiln_port *port, PyObject *fields, kiln_offer *offer) {
    PyArrayObject *array = (PyArrayObject *)object;
    PyArray_Descr *dtype = (PyArray_Descr *)PyTuple_GetItem(fields, PORT_DTYPE);
    if (port->kind != KILN_TENSOR || !PyArray_CheckExact(object) || !PyArray_ISWRITEABLE(array)) return false;
    if (PyArray_DESCR(array) != dtype && !PyArray_EquivTypes(PyArray_DESCR(array), dtype)) return false;
    offer->name = PyTuple_GetItem(fields, PORT_NAME);
    offer->array = (PyArrayObject *)Py_NewRef(object);
    offer->span = span_of(array);
    offer->is_direct = PyArray_ISCARRAY(array) && port->dtype != KILN_STRING;
    return true;
}

bool kiln_view_offers(PyObject *out, const kiln_model *model, PyObject *ports, PyObject *inputs, kiln_offer *offers,
                      kiln_value *outputs) {
    if (!PyDict_CheckExact(out)) return false;
    Py_ssize_t unclaimed = PyDict_Size(out);
    for (int i = 0; i < model->outputs; i++) {
        PyObject *fields = PyTuple_GetItem(ports, i), *object = PyDict_GetItem(out, PyTuple_GetItem(fields, PORT_NAME));
        if (!object) continue;
        if (!view_offer(object, kiln_output_port(model, i), fields, &offers[i])) return false;
        for (int j = 0; j < i; j++)
            if (!are_apart(&offers[j], &offers[i])) return false;
        unclaimed--;
    }
    for (Py_ssize_t i = 0; i < PyList_Size(inputs); i++) avoid_input(PyList_GetItem(inputs, i), offers, model->outputs);
    for (int i = 0; i < model->outputs; i++) {
        PyArrayObject *array = offers[i].array;
        if (offers[i].is_direct) outputs[i] = kiln_buffer(PyArray_DATA(array), (size_t)PyArray_NBYTES(array));
    }
    return !unclaimed;
}

static PyObject *refuse_shape(const kiln_offer *offer, const kiln_value *value) {
    PyObject *needed = PyArray_IntTupleFromIntp((int)value->rank, (const npy_intp *)value->dims);
    PyObject *given = PyArray_IntTupleFromIntp(PyArray_NDIM(offer->array), PyArray_DIMS(offer->array));
    const char *message = "output %R has the shape %R, but its array has %R; pass that shape, or a flat one with room";
    if (needed && given) kiln_raise(KILN_BAD_INPUT, PyUnicode_FromFormat(message, offer->name, needed, given));
    Py_XDECREF(needed);
    Py_XDECREF(given);
    return NULL;
}

/* The array itself if it has the output's shape; of a flat one, the start in that shape. */
static PyObject *fit(const kiln_offer *offer, const kiln_value *value) {
    PyArrayObject *array = offer->array;
    PyArray_Dims shape = {(npy_intp *)value->dims, (int)value->rank};
    if (PyArray_NDIM(array) == shape.len && PyArray_CompareLists(PyArray_DIMS(array), shape.ptr, shape.len))
        return Py_NewRef((PyObject *)array);
    npy_intp count = PyArray_OverflowMultiplyList(shape.ptr, shape.len);
    if (PyArray_NDIM(array) != 1 || count < 0 || count > PyArray_DIM(array, 0)) return refuse_shape(offer, value);
    PyObject *start = PySequence_GetSlice((PyObject *)array, 0, count);
    PyObject *view = start ? PyArray_Newshape((PyArrayObject *)start, &shape, NPY_CORDER) : NULL;
    Py_XDECREF(start);
    return view;
}

PyObject *kiln_take_offer(kiln_offer *offer, const kiln_value *value) {
    return Py_XNewRef(offer->target = fit(offer, value));
}

bool kiln_fill_offers(const kiln_offer *offers, int count) {
    for (const kiln_offer *offer = offers; offer < offers + count; offer++)
        if (offer->source && PyArray_CopyInto((PyArrayObject *)offer->target, (PyArrayObject *)offer->source))
            return false;
    return true;
}

void kiln_free_offers(kiln_offer *offers, int count) {
    for (int i = 0; i < count; i++) {
        Py_XDECREF((PyObject *)offers[i].array);
        Py_XDECREF(offers[i].target);
        Py_XDECREF(offers[i].source);
    }
    free(offers);
}
