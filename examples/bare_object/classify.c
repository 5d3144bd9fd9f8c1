/* Runs a classifier that is linked in. Only the printing needs a library. */
#include <stdio.h>

#include "classifier.h"

static unsigned char arena[CLASSIFIER_ARENA_BYTES];
static float image[CLASSIFIER_IN_IMAGE_ELEMENTS], scores[CLASSIFIER_OUT_PROBABILITIES_ELEMENTS];

int main(void) {
    for (int i = 0; i < CLASSIFIER_IN_IMAGE_ELEMENTS; i++) image[i] = 0.5f;

    classifier_error error;
    if (classifier_run(image, scores, arena, sizeof arena, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    int best = 0;
    for (int i = 0; i < CLASSIFIER_OUT_PROBABILITIES_ELEMENTS; i++) best = scores[i] > scores[best] ? i : best;
    printf("class %d scores %.4f\n", best, scores[best]);
    return 0;
}
