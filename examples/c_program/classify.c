/* Opens an image classifier, and runs it on a grey image into the program's own buffer. */
#include <stdio.h>
#include <stdlib.h>

#include "kiln.h"

static int fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    return 1;
}

static int classify(const kiln_model *model, kiln_context *context) {
    const kiln_port *in = kiln_input_port(model, 0), *out = kiln_output_port(model, 0);
    if (kiln_input_count(model) != 1 || kiln_output_count(model) != 1 || in->rank != 4 || out->rank != 2)
        return fail("expected a model from images to scores");

    int64_t dims[4] = {1, in->dims[1], in->dims[2], in->dims[3]};
    size_t pixels = (size_t)(dims[1] * dims[2] * dims[3]), classes = (size_t)out->dims[1], best = 0;
    float *image = calloc(pixels + classes, sizeof *image);
    if (!image) return fail("out of memory");
    float *scores = image + pixels;
    for (size_t i = 0; i < pixels; i++) image[i] = 0.5f;

    kiln_value input = kiln_tensor(KILN_FLOAT32, 4, dims, image);
    kiln_value output = kiln_buffer(scores, classes * sizeof *scores);
    kiln_error error;
    kiln_status status = kiln_run(context, &input, &output, &error);
    for (size_t i = 0; i < classes; i++) best = scores[i] > scores[best] ? i : best;
    if (!status) printf("class %zu scores %.4f\n", best, scores[best]);
    free(image);
    return status ? fail(error.message) : 0;
}

int main(int count, char **arguments) {
    kiln_model *model;
    kiln_error error;
    if (count != 2) return fail("usage: classify MODEL.kiln");
    if (kiln_open(arguments[1], 0, &model, &error)) return fail(error.message);
    kiln_context *context = kiln_context_new(model, 0);
    int result = context ? classify(model, context) : fail("out of memory");
    kiln_context_free(context);
    kiln_close(model);
    return result;
}
