/* Runs Silero VAD as a stream. It reads float32 samples at 16 kHz, and prints the chance of speech for each 32 ms. */
#include <stdio.h>
#include <string.h>

#include "kiln.h"

enum { CONTEXT = 64, CHUNK = 512 };

static int fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    return 1;
}

static int detect(kiln_stream *stream, kiln_context *context) {
    float samples[CONTEXT + CHUNK] = {0}, chance;
    int64_t dims[2] = {1, CONTEXT + CHUNK}, rate = 16000;
    kiln_value inputs[2] = {kiln_tensor(KILN_FLOAT32, 2, dims, samples), kiln_tensor(KILN_INT64, 0, NULL, &rate)};
    kiln_error error;
    while (fread(samples + CONTEXT, sizeof *samples, CHUNK, stdin) == CHUNK) {
        kiln_value output = kiln_buffer(&chance, sizeof chance);
        if (kiln_stream_run(stream, context, inputs, &output, &error)) return fail(error.message);
        printf("%.6f\n", chance);
        /* The model expects to hear the end of the last chunk again. */
        memcpy(samples, samples + CHUNK, CONTEXT * sizeof *samples);
    }
    return 0;
}

int main(int count, char **arguments) {
    kiln_model *model;
    kiln_error error;
    if (count != 2) return fail("usage: detect_speech MODEL.kiln < SAMPLES");
    if (kiln_open(arguments[1], 0, &model, &error)) return fail(error.message);
    if (kiln_input_count(model) != 2 || kiln_output_count(model) != 1) {
        kiln_close(model);
        return fail("expected Silero VAD, compiled with --state auto");
    }
    kiln_context *context = kiln_context_new(model, 1);
    kiln_stream *stream = kiln_stream_new(model);
    int result = context && stream ? detect(stream, context) : fail("out of memory");
    kiln_stream_free(stream);
    kiln_context_free(context);
    kiln_close(model);
    return result;
}
