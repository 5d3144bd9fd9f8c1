/* Tensors as DLPack's capsules, and back. ../dlpack.py is the half that Python sees. */
#define NO_IMPORT_ARRAY
#include "binding.h"

#include <stdlib.h>

#include "gpu.h"

/* DLManagedTensor, which every version of the protocol takes. */
typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *dims, *strides;
    uint64_t byte_offset;
    void *manager;
    void (*deleter)(struct dl_tensor *);
} dl_tensor;

enum { DL_CUDA = 2 };
static const char OFFERED[] = "dltensor", BORROWED[] = "tensorkiln.borrowed", MEMORY[] = "tensorkiln.gpu_memory";

static bool is_dense(const dl_tensor *tensor) {
    bool fits = true;
    uint64_t stride = 1;
    for (int axis = tensor->rank; tensor->strides && axis--; stride *= (uint64_t)tensor->dims[axis])
        fits &= tensor->dims[axis] == 1 || (uint64_t)tensor->strides[axis] == stride;
    return fits || !stride;
}

static void end_borrowing(PyObject *view) {
    dl_tensor *tensor = PyCapsule_GetPointer(view, BORROWED);
    if (tensor->deleter) tensor->deleter(tensor);
}

static PyObject *borrow(PyObject *module, PyObject *capsule) {
    (void)module;
    dl_tensor *tensor = PyCapsule_GetPointer(capsule, OFFERED);
    PyObject *view = tensor ? PyCapsule_New(tensor, BORROWED, end_borrowing) : NULL;
    if (!view) return NULL;
    PyCapsule_SetName(capsule, "used_dltensor");
    return Py_BuildValue("N(ii)(iii)N", view, tensor->device_type, tensor->device_id, tensor->code, tensor->bits,
                         tensor->lanes, PyBool_FromLong(is_dense(tensor)));
}

/* The borrowed tensor is in the host's memory, and `dtype` is its own. */
static PyObject *as_array(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *view, *dtype;
    if (!PyArg_ParseTuple(arguments, "OO!", &view, &PyArrayDescr_Type, &dtype)) return NULL;
    const dl_tensor *tensor = PyCapsule_GetPointer(view, BORROWED);
    if (!tensor) return NULL;
    npy_intp strides[NPY_MAXDIMS]; /* NumPy refuses a higher rank before it reads them. */
    for (int axis = 0; tensor->strides && axis < tensor->rank && axis < NPY_MAXDIMS; axis++)
        strides[axis] = tensor->strides[axis] * (tensor->bits / 8);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), tensor->rank,
                                           (const npy_intp *)tensor->dims, tensor->strides ? strides : NULL,
                                           KILN_POINTER(KILN_WORD(tensor->data) + tensor->byte_offset), 0, NULL);
    return kiln_with_base(array, Py_NewRef(view));
}

bool kiln_view_borrowed(PyObject *object, int code, kiln_value *value) {
    if (!PyCapsule_IsValid(object, BORROWED)) return false;
    const dl_tensor *tensor = PyCapsule_GetPointer(object, BORROWED);
    *value = kiln_tensor(code, tensor->rank, tensor->dims, KILN_POINTER(KILN_WORD(tensor->data) + tensor->byte_offset));
    value->device = 1;
    return true;
}

static void drop_memory(PyObject *capsule) { kiln_gpu_let_go(PyCapsule_GetPointer(capsule, MEMORY)); }

static void end_lending(dl_tensor *tensor) {
    kiln_gpu_let_go(tensor->manager);
    free(tensor);
}

static void drop_offer(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, OFFERED)) end_lending(PyCapsule_GetPointer(capsule, OFFERED));
}

static PyObject *lend(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *holder, *shape;
    uint8_t code, bits;
    int is_default_stream;
    if (!PyArg_ParseTuple(arguments, "OO!bbp", &holder, &PyTuple_Type, &shape, &code, &bits, &is_default_stream))
        return NULL;
    kiln_gpu_output_memory *memory = PyCapsule_GetPointer(holder, MEMORY);
    if (!memory) return NULL;
    int rank = (int)PyTuple_Size(shape);
    dl_tensor *tensor = malloc(sizeof *tensor + 2 * (size_t)rank * sizeof(int64_t));
    if (!tensor) return PyErr_NoMemory();
    int64_t *dims = (int64_t *)(tensor + 1), *strides = dims + rank, stride = 1;
    for (int axis = rank; axis--; stride *= dims[axis]) {
        dims[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        strides[axis] = stride;
    }
    void *data = KILN_POINTER(memory->address);
    *tensor = (dl_tensor){data, DL_CUDA, 0, rank, code, bits, 1, dims, strides, 0, memory, end_lending};
    memory->holders++;
    memory->borrowers |= is_default_stream ? KILN_GPU_ON_DEFAULT_STREAM : KILN_GPU_ON_OTHER_STREAMS;
    PyObject *capsule = PyCapsule_New(tensor, OFFERED, drop_offer);
    if (!capsule) end_lending(tensor);
    return capsule;
}

PyObject *kiln_take_from_gpu(PyObject *dtype, const kiln_value *value) {
    kiln_gpu_output_memory *memory = kiln_gpu_keep(value->owner);
    PyObject *holder = PyCapsule_New(memory, MEMORY, drop_memory);
    if (!holder) return kiln_gpu_let_go(memory), NULL;
    PyObject *shape = PyArray_IntTupleFromIntp((int)value->rank, (const npy_intp *)value->dims);
    PyObject *module = shape ? PyImport_ImportModule("tensorkiln.runtime.dlpack") : NULL;
    PyObject *array = module ? PyObject_CallMethod(module, "GpuArray", "OOO", holder, shape, dtype) : NULL;
    Py_XDECREF(module);
    Py_XDECREF(shape);
    Py_DECREF(holder);
    return array;
}

int kiln_add_dlpack(PyObject *module) {
    static PyMethodDef functions[] = {
        {"borrow", borrow, METH_O, NULL},
        {"as_array", as_array, METH_VARARGS, NULL},
        {"lend", lend, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
