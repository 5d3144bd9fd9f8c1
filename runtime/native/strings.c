/* What generated code cannot do with strings by itself. -DKILN_NO_STRINGS leaves it out. */
#include "internal.h"

#ifdef KILN_NO_STRINGS

static kiln_word without_strings(kiln_call *call) {
    const char *message = "the model uses strings; build the runtime without KILN_NO_STRINGS";
    return kiln_fail(call, KILN_SYSTEM_ERROR, KILN_WORD(message), 0, 0, 0, 0);
}

KILN_ABI kiln_word kiln_import_strings(kiln_call *call, kiln_word a) { return (void)a, without_strings(call); }

KILN_ABI kiln_word kiln_export_strings(kiln_call *call, kiln_word a, kiln_word b) {
    return (void)a, (void)b, without_strings(call);
}

KILN_ABI kiln_word kiln_format_number(kiln_call *call, kiln_word a, kiln_word b, kiln_word c) {
    return (void)a, (void)b, (void)c, without_strings(call);
}

KILN_ABI kiln_word kiln_parse_number(kiln_call *call, kiln_word a, kiln_word b, kiln_word c, kiln_word d) {
    return (void)a, (void)b, (void)c, (void)d, without_strings(call);
}

#else

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NUMBER_TEXT_BYTES = 32, LONGEST_NUMBER_TEXT = 400 };

/* `start` is an address for a caller, and an offset from the record behind a handle. */
typedef struct string_record {
    kiln_word start, length;
} string_record;

static kiln_word elements_in(const kiln_value *tensor) {
    uint64_t count = 1;
    for (int64_t axis = 0; axis < tensor->rank; axis++) count *= (uint64_t)tensor->dims[axis];
    return (kiln_word)count;
}

static bool import_tensor(kiln_call *call, kiln_value *copy, const kiln_value *tensor) {
    kiln_word count = elements_in(tensor), each = sizeof(kiln_word) + sizeof(string_record);
    kiln_word *handles = KILN_POINTER(kiln_allocate(call, count * each));
    if (!handles) return false;
    string_record *records = (string_record *)(handles + count);
    const string_record *given = tensor->data;
    for (kiln_word i = 0; i < count; i++) {
        if ((uint64_t)given[i].length > KILN_MAX_EXTENT || (given[i].length && !given[i].start))
            return kiln_fail(call, KILN_BAD_INPUT, KILN_WORD("a string has no address or a bad length"), 0, 0, 0, 0);
        handles[i] = KILN_WORD(&records[i]);
        records[i] = (string_record){(kiln_word)((uint64_t)given[i].start - (uint64_t)handles[i]), given[i].length};
    }
    *copy = *tensor;
    copy->data_word = KILN_WORD(handles);
    copy->owner = 0;
    return true;
}

static bool export_tensor(kiln_call *call, kiln_value *output, const kiln_value *tensor) {
    kiln_word count = elements_in(tensor), bytes = count * (kiln_word)sizeof(string_record);
    string_record *strings = KILN_POINTER(kiln_output(call, KILN_WORD(output), KILN_WORD(tensor), bytes));
    const kiln_word *handles = tensor->data;
    for (kiln_word i = 0; strings && i < count; i++) {
        const string_record *record = KILN_POINTER(handles[i]);
        strings[i].start = record ? (kiln_word)((uint64_t)handles[i] + (uint64_t)record->start) : KILN_WORD("");
        strings[i].length = record ? record->length : 0;
    }
    return strings;
}

typedef bool string_converter(kiln_call *, kiln_value *copy, const kiln_value *tensor);

/* The blocks of the copy last until the run's end. */
static bool convert_strings(kiln_call *call, kiln_value *copy, const kiln_value *value, string_converter *convert) {
    if (value->kind == KILN_TENSOR && value->dtype == KILN_STRING) return convert(call, copy, value);
    *copy = *value;
    copy->owner = 0;
    if (value->kind != KILN_SEQUENCE && value->kind != KILN_MAP) return true;
    kiln_value *items = KILN_POINTER(kiln_allocate(call, value->count * (kiln_word)sizeof *items));
    copy->data_word = KILN_WORD(items);
    for (int64_t i = 0; items && i < value->count; i++) {
        items[i] = (kiln_value){0};
        if (!convert_strings(call, &items[i], &value->items[i], convert)) return false;
    }
    return items;
}

KILN_ABI kiln_word kiln_import_strings(kiln_call *call, kiln_word input) {
    kiln_word copy = kiln_allocate(call, sizeof(kiln_value));
    return copy && convert_strings(call, KILN_POINTER(copy), KILN_POINTER(input), import_tensor) ? copy : 0;
}

KILN_ABI kiln_word kiln_export_strings(kiln_call *call, kiln_word output, kiln_word value) {
    return convert_strings(call, KILN_POINTER(output), KILN_POINTER(value), export_tensor);
}

/* The C library reads and writes the decimal point of the application's locale. */
static void replace_point(char *text, char old, char new) {
    char *point = strchr(text, old);
    if (point) *point = new;
}

KILN_ABI kiln_word kiln_format_number(kiln_call *call, kiln_word text_word, kiln_word dtype, kiln_word bits) {
    (void)call;
    char *text = KILN_POINTER(text_word);
    if (dtype == KILN_INT64) return snprintf(text, NUMBER_TEXT_BYTES, "%lld", (long long)bits);
    if (dtype == KILN_UINT64) return snprintf(text, NUMBER_TEXT_BYTES, "%llu", (unsigned long long)bits);
    double number;
    memcpy(&number, &bits, sizeof number);
    if (!isfinite(number)) return snprintf(text, NUMBER_TEXT_BYTES, isnan(number) ? "NaN" : number > 0 ? "INF" : "-INF");
    int length = snprintf(text, NUMBER_TEXT_BYTES, "%.8g", number); /* As ONNX Runtime does. */
    replace_point(text, *localeconv()->decimal_point, '.');
    return length;
}

KILN_ABI kiln_word kiln_parse_number(kiln_call *call, kiln_word start, kiln_word length, kiln_word dtype,
                                     kiln_word out) {
    (void)call;
    char text[LONGEST_NUMBER_TEXT + 1], *end, point = *localeconv()->decimal_point;
    if (!length || length > LONGEST_NUMBER_TEXT) return 0;
    memcpy(text, KILN_POINTER(start), (size_t)length);
    text[length] = 0;
    if (point != '.' && strchr(text, point)) return 0;
    replace_point(text, '.', point);
    double number = strtod(text, &end);
    if (end == text || end + strspn(end, " \t\r\n") != text + length) return 0;
    if (dtype == KILN_FLOAT64) {
        memcpy(KILN_POINTER(out), &number, sizeof number);
        return 1;
    }

    /* An integer is read as one where it is spelt as one, since a double would round it. */
    char *whole_end;
    errno = 0;
    bool is_unsigned = dtype == KILN_UINT64 && number >= 0;
    kiln_word whole = is_unsigned ? (kiln_word)strtoull(text, &whole_end, 10) : strtoll(text, &whole_end, 10);
    bool is_whole = whole_end == end, fits = is_whole ? !errno : fabs(number) < 0x1p63;
    if (!fits) return 0;
    *(kiln_word *)KILN_POINTER(out) = is_whole ? whole : (kiln_word)number;
    return 1;
}

#endif
