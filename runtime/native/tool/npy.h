/* NumPy's .npy files as kiln_values. A function that fails returns why, and one that succeeds returns null. */
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kiln.h"
#include "paths.h"

enum { NPY_MAX_RANK = 64, NPY_MAX_HEADER = 4096 };
static const char NPY_NO_MEMORY[] = "it does not fit in memory";

typedef struct npy_type {
    const char *name;
    char letter;
    size_t bytes;
} npy_type;

/* A tensor and the memory that it refers to. */
typedef struct npy_array {
    kiln_value value;
    int64_t dims[NPY_MAX_RANK];
    char *data;
} npy_array;

typedef struct npy_string {
    int64_t address, length;
} npy_string;

/* NumPy stores the types that it lacks as raw bytes. */
static npy_type npy_type_of(int64_t dtype) {
    static const npy_type TYPES[] = {
        [KILN_FLOAT32] = {"float32", 'f', 4}, [KILN_FLOAT64] = {"float64", 'f', 8},
        [KILN_FLOAT16] = {"float16", 'f', 2}, [KILN_BFLOAT16] = {"bfloat16", 'V', 2},
        [KILN_INT8] = {"int8", 'i', 1},       [KILN_UINT8] = {"uint8", 'u', 1},
        [KILN_INT16] = {"int16", 'i', 2},     [KILN_UINT16] = {"uint16", 'u', 2},
        [KILN_INT32] = {"int32", 'i', 4},     [KILN_UINT32] = {"uint32", 'u', 4},
        [KILN_INT64] = {"int64", 'i', 8},     [KILN_UINT64] = {"uint64", 'u', 8},
        [KILN_BOOL] = {"bool", 'b', 1},       [KILN_STRING] = {"string", 'U', sizeof(npy_string)},
    };
    bool is_listed = (uint64_t)dtype < sizeof TYPES / sizeof *TYPES && TYPES[dtype].name;
    return is_listed ? TYPES[dtype] : (npy_type){"narrow", 'V', 1};
}

static size_t npy_count(const kiln_value *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->dims[axis];
    return count;
}

/* Strings: a file has `width` UTF-32 letters for each, padded with zeros, and the runtime has UTF-8. */

static bool npy_is_text(const uint32_t *letters, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (letters[i] > 0x10ffff || (letters[i] >= 0xd800 && letters[i] <= 0xdfff)) return false;
    return true;
}

static char *npy_to_strings(const uint32_t *letters, size_t count, size_t width) {
    npy_string *strings = malloc(count * (sizeof *strings + 4 * width) + 1);
    if (!strings) return NULL;
    unsigned char *at = (unsigned char *)(strings + count);
    for (size_t i = 0; i < count; i++, letters += width) {
        unsigned char *start = at;
        size_t length = width;
        while (length && !letters[length - 1]) length--;
        for (const uint32_t *letter = letters; letter < letters + length; letter++) {
            int more = (*letter > 0x7f) + (*letter > 0x7ff) + (*letter > 0xffff);
            *at++ = (unsigned char)((more ? 0xff80 >> more : 0) | *letter >> 6 * more);
            while (more--) *at++ = 0x80 | (*letter >> 6 * more & 0x3f);
        }
        strings[i] = (npy_string){(int64_t)(uintptr_t)start, at - start};
    }
    return (char *)strings;
}

static void npy_write_string(FILE *file, npy_string string, size_t width) {
    const unsigned char *at = (const unsigned char *)(uintptr_t)string.address;
    for (int64_t used = 0; width--;) {
        uint32_t letter = used < string.length ? at[used++] : 0;
        int more = (letter >= 0xc0) + (letter >= 0xe0) + (letter >= 0xf0);
        if (more) letter &= 0x3f >> more;
        while (more-- && used < string.length) letter = letter << 6 | (at[used++] & 0x3f);
        fwrite(&letter, sizeof letter, 1, file);
    }
}

/* Reading */

static const char *npy_field(const char *header, const char *key) {
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), ": ") : "";
}

static bool npy_read_header(FILE *file, char header[NPY_MAX_HEADER]) {
    unsigned char start[8];
    uint32_t length = 0;
    if (fread(start, sizeof start, 1, file) != 1 || memcmp(start, "\x93NUMPY", 6)) return false;
    if (fread(&length, start[6] == 1 ? 2 : 4, 1, file) != 1 || length >= NPY_MAX_HEADER) return false;
    header[length] = 0;
    return fread(header, 1, length, file) == length;
}

/* Also refuses a shape whose `bytes` for each element would not fit in memory. */
static bool npy_read_shape(const char *text, npy_array *array, size_t bytes) {
    if (*text++ != '(') return false;
    for (char *end; *text != ')'; text = end + strspn(end, ", ")) {
        long long extent = strtoll(text, &end, 10);
        if (end == text || extent < 0 || array->value.rank == NPY_MAX_RANK) return false;
        if (extent && __builtin_mul_overflow(bytes, extent, &bytes)) return false;
        array->dims[array->value.rank++] = extent;
    }
    return true;
}

/* The bytes of one element in the file, or 0 if the file has another dtype. */
static size_t npy_element_bytes(const char *text, int dtype) {
    char order, letter;
    int width;
    if (sscanf(text, "'%c%c%8d", &order, &letter, &width) != 3 || order == '>' || width < 0) return 0;
    npy_type type = npy_type_of(dtype);
    if (dtype == KILN_STRING) return letter == type.letter ? 4 * (size_t)width : 0;
    /* A type that NumPy lacks may come as any raw bits, but a float16 is not a bfloat16. */
    bool is_raw = type.letter == 'V' && !(letter == 'f' && width == 2);
    return (letter == type.letter || is_raw) && (size_t)width == type.bytes ? type.bytes : 0;
}

/* Memory grows with what has come, so a header that claims terabytes costs nothing. */
static const char *npy_read_data(FILE *file, size_t size, npy_array *array) {
    size_t got = 0;
    do {
        size_t more = size - got > got + BUFSIZ ? got + BUFSIZ : size - got;
        char *grown = realloc(array->data, got + more + 1);
        if (!grown) return NPY_NO_MEMORY;
        array->data = grown;
        if (fread(grown + got, 1, more, file) != more) return "it is truncated";
        got += more;
    } while (got < size);
    return NULL;
}

static char *npy_to_rows(const char *columns, const kiln_value *tensor, size_t bytes) {
    size_t count = npy_count(tensor);
    char *rows = malloc(count * bytes + 1);
    for (size_t i = 0; rows && i < count; i++) {
        size_t place = 0, rest = i;
        for (int axis = 0; axis < tensor->rank; rest /= (size_t)tensor->dims[axis++])
            place = place * (size_t)tensor->dims[axis] + rest % (size_t)tensor->dims[axis];
        memcpy(rows + place * bytes, columns + i * bytes, bytes);
    }
    return rows;
}

static bool npy_replace_data(npy_array *array, char *data) {
    free(array->data);
    return (array->data = data);
}

static const char *npy_read(FILE *file, int dtype, npy_array *array) {
    char header[NPY_MAX_HEADER];
    if (!npy_read_header(file, header)) return "it is not a .npy file";
    size_t bytes = npy_element_bytes(npy_field(header, "'descr'"), dtype);
    if (!bytes) return "it has another dtype; convert it with .astype()";
    array->value = kiln_tensor(dtype, 0, array->dims, NULL);
    if (!npy_read_shape(npy_field(header, "'shape'"), array, bytes + sizeof(npy_string))) return "its shape is damaged";
    char by_columns = *npy_field(header, "'fortran_order'");
    if (by_columns != 'T' && by_columns != 'F') return "its header is damaged";

    size_t count = npy_count(&array->value);
    const char *why = npy_read_data(file, count * bytes, array);
    if (why) return why;
    if (by_columns == 'T' && !npy_replace_data(array, npy_to_rows(array->data, &array->value, bytes)))
        return NPY_NO_MEMORY;
    if (dtype == KILN_STRING) {
        const uint32_t *letters = (const uint32_t *)array->data;
        if (!npy_is_text(letters, count * bytes / 4)) return "its text is not Unicode";
        if (!npy_replace_data(array, npy_to_strings(letters, count, bytes / 4))) return NPY_NO_MEMORY;
    }
    array->value.data = array->data;
    return NULL;
}

/* The caller frees `array->data`. */
static const char *npy_load(const char *path, int dtype, npy_array *array) {
    FILE *file = open_file(path, false);
    if (!file) return strerror(errno);
    const char *why = npy_read(file, dtype, array);
    fclose(file);
    return why;
}

/* Writing */

static void npy_write_header(FILE *file, const kiln_value *tensor, size_t width) {
    char header[NPY_MAX_HEADER];
    int length = sprintf(header, "{'descr': '<%c%lu', 'fortran_order': False, 'shape': (",
                         npy_type_of(tensor->dtype).letter, (unsigned long)width);
    for (int axis = 0; axis < tensor->rank; axis++)
        length += sprintf(header + length, "%lld,", (long long)tensor->dims[axis]);
    length += sprintf(header + length, ")}");
    int padded = (length + 11 + 63) / 64 * 64 - 10; /* The data starts at a multiple of 64. */
    fprintf(file, "\x93NUMPY\1%c%c%c%-*s\n", 0, padded & 0xff, padded >> 8, padded - 1, header);
}

static void npy_write(FILE *file, const kiln_value *tensor) {
    const npy_string *strings = tensor->dtype == KILN_STRING ? tensor->data : NULL;
    size_t count = npy_count(tensor), width = tensor->dtype == KILN_STRING ? 1 : npy_type_of(tensor->dtype).bytes;
    for (size_t i = 0; strings && i < count; i++)
        if ((size_t)strings[i].length > width) width = (size_t)strings[i].length;
    npy_write_header(file, tensor, width);
    for (size_t i = 0; strings && i < count; i++) npy_write_string(file, strings[i], width);
    if (!strings && count) fwrite(tensor->data, width, count, file);
}

static const char *npy_save(const char *path, const kiln_value *tensor) {
    if (tensor->rank > NPY_MAX_RANK) return "NumPy has no arrays of so many axes";
    FILE *file = open_file(path, true);
    if (!file) return strerror(errno);
    npy_write(file, tensor);
    bool has_failed = ferror(file);
    return fclose(file) || has_failed ? strerror(errno) : NULL;
}
