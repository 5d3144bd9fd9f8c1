/* Runs and times a .kiln on arrays from .npy files. */
#define _POSIX_C_SOURCE 200809L
#include <stdarg.h>
#include <time.h>

#include "kiln.h"
#include "npy.h"
#include "paths.h"

static const char USAGE[] =
    "usage: kiln-run MODEL.kiln [INPUT.npy]... [options]\n"
    "Give one file for each of the model's inputs, in their order.\n"
    "  -o DIR           write the outputs to DIR/0.npy, DIR/1.npy and so on\n"
    "  --runs N         run N more times, and print the median time\n"
    "  --threads N      by default one for each performance core\n"
    "  --skip-checksum  open the model without reading all of it\n";

typedef struct options {
    const char *model, *folder;
    char **inputs;
    int input_count, runs, threads, flags;
} options;

/* A model's names may be in it, so what could steer a terminal is left out. */
static void show(FILE *stream, const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool is_upper_control = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        at += is_upper_control;
        fputc(is_upper_control || *at < ' ' || *at == 0x7f ? '?' : *at, stream);
    }
}

static _Noreturn void quit(const char *format, ...) {
    char message[2 * sizeof(kiln_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fputs("kiln-run: ", stderr);
    show(stderr, message);
    fputc('\n', stderr);
    exit(1);
}

static void *zeros(int count, size_t size) {
    void *memory = calloc((size_t)count + 1, size);
    if (!memory) quit("out of memory");
    return memory;
}

static double milliseconds(void) {
#ifdef _WIN32
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return 1e3 * (double)ticks.QuadPart / (double)rate.QuadPart;
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
#endif
}

/* The command line */

static const char *operand(char **option) {
    if (!option[1] || !*option[1]) quit("%s needs a value", *option);
    return option[1];
}

static int positive(char **option) {
    char *end;
    long number = strtol(operand(option), &end, 10);
    if (*end || number < 1 || number > 100000000) quit("%s takes a positive number, not '%s'", option[0], option[1]);
    return (int)number;
}

static options parse(char **words) {
    options chosen = {.inputs = words};
    for (char **word = words; *word; word++) {
        if (!strcmp(*word, "-o")) chosen.folder = operand(word++);
        else if (!strcmp(*word, "--runs")) chosen.runs = positive(word++);
        else if (!strcmp(*word, "--threads")) chosen.threads = positive(word++);
        else if (!strcmp(*word, "--skip-checksum")) chosen.flags |= KILN_SKIP_CHECKSUM;
        else if (!strcmp(*word, "-h") || !strcmp(*word, "--help")) fputs(USAGE, stdout), exit(0);
        else if (**word == '-') quit("unknown option %s; see --help", *word);
        else if (!chosen.model) chosen.model = *word;
        else chosen.inputs[chosen.input_count++] = *word;
    }
    if (!chosen.model) fputs(USAGE, stderr), exit(2);
    return chosen;
}

/* Inputs and outputs */

static void describe(FILE *stream, const char *name, int64_t dtype, int64_t rank, const int64_t *dims,
                     const char *const *dim_names) {
    show(stream, name);
    fprintf(stream, ": %s[", npy_type_of(dtype).name);
    for (int axis = 0; axis < rank; axis++) {
        if (axis) fputs(", ", stream);
        if (dim_names && dim_names[axis]) show(stream, dim_names[axis]);
        else fprintf(stream, "%lld", (long long)dims[axis]);
    }
    fputs("]\n", stream);
}

static npy_array *load_inputs(const kiln_model *model, const options *chosen) {
    int count = kiln_input_count(model);
    const kiln_port *port;
    if (chosen->input_count != count) {
        for (int i = 0; (port = kiln_input_port(model, i)); i++)
            describe(stderr, port->name, port->dtype, port->rank, port->dims, port->dim_names);
        quit("the model takes %d .npy file%s, not %d", count, count == 1 ? "" : "s", chosen->input_count);
    }
    npy_array *arrays = zeros(count, sizeof *arrays);
    for (int i = 0; (port = kiln_input_port(model, i)); i++) {
        if (port->kind != KILN_TENSOR) quit("input '%s' is not a tensor; pass it through kiln.h", port->name);
        const char *path = chosen->inputs[i], *why = npy_load(path, port->dtype, &arrays[i]);
        if (why) quit("cannot use %s as the %s input '%s': %s", path, npy_type_of(port->dtype).name, port->name, why);
    }
    return arrays;
}

/* The items of a sequence go to 0.0.npy, 0.1.npy and so on, and a map's items are its keys and its values. */
static void save(const char *stem, char separator, int number, const kiln_value *value) {
    char *path = zeros((int)strlen(stem) + 32, 1);
    int length = sprintf(path, "%s%c%d", stem, separator, number);
    if (value->kind == KILN_TENSOR) {
        strcpy(path + length, ".npy");
        const char *why = npy_save(path, value);
        if (why) quit("cannot write %s: %s", path, why);
    } else if (value->kind != KILN_ABSENT) {
        for (int i = 0; i < value->count; i++) save(path, '.', i, &value->items[i]);
    }
    free(path);
}

/* A failure shows when the first file is written. */
static void make_folders(const char *folder) {
    char *path = zeros((int)strlen(folder), 1);
    for (size_t i = 0; folder[i]; i++) {
        path[i] = folder[i];
        if (is_separator(folder[i + 1]) || !folder[i + 1]) make_folder(path);
    }
    free(path);
}

static void report(const kiln_model *model, const kiln_value *outputs, const char *folder) {
    if (folder) make_folders(folder);
    for (int i = 0; i < kiln_output_count(model); i++) {
        const char *name = kiln_output_port(model, i)->name;
        const kiln_value *value = &outputs[i];
        if (folder) save(folder, '/', i, value);
        if (value->kind == KILN_TENSOR) describe(stdout, name, value->dtype, value->rank, value->dims, NULL);
        else show(stdout, name), printf(": %lld items\n", value->kind == KILN_ABSENT ? 0 : (long long)value->count);
    }
}

/* Running */

static double timed_run(kiln_context *context, const kiln_value *inputs, kiln_value *outputs) {
    kiln_error error;
    double start = milliseconds();
    if (kiln_run(context, inputs, outputs, &error)) quit("%s", error.message);
    return milliseconds() - start;
}

static int rising(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int main(int count, char **words) {
    words = command_line(words);
    if (!words) quit("out of memory");
    options chosen = parse(words + (count > 0));
    kiln_model *model;
    kiln_error error;
    double start = milliseconds();
    if (kiln_open(chosen.model, chosen.flags, &model, &error)) quit("%s", error.message);
    kiln_context *context = kiln_context_new(model, chosen.threads);
    if (!context) quit("out of memory");
    double opening = milliseconds() - start;

    npy_array *arrays = load_inputs(model, &chosen);
    kiln_value *inputs = zeros(chosen.input_count, sizeof *inputs);
    kiln_value *outputs = zeros(kiln_output_count(model), sizeof *outputs);
    for (int i = 0; i < chosen.input_count; i++) inputs[i] = arrays[i].value;
    double first = timed_run(context, inputs, outputs), *times = zeros(chosen.runs, sizeof *times);
    report(model, outputs, chosen.folder);
    printf("Opening took %.3f ms, and the first run %.3f ms.\n", opening, first);

    for (int i = 0; i < chosen.runs; i++) times[i] = timed_run(context, inputs, outputs);
    qsort(times, (size_t)chosen.runs, sizeof *times, rising);
    if (chosen.runs) printf("One run takes %.4f ms (the median of %d).\n", times[chosen.runs / 2], chosen.runs);

    for (int i = 0; i < chosen.input_count; i++) free(arrays[i].data);
    free(arrays), free(inputs), free(outputs), free(times);
    kiln_context_free(context);
    kiln_close(model);
    return 0;
}
