/* Blocks that a context keeps for its later runs. They are sorted into classes of size, four to each power of two.
 * A run that repeats needs as many of each class at once as it did before, so it never calls malloc. */
#include <stdlib.h>

#include "internal.h"

enum { SMALLEST_SPARE = 64 };

/* Rounds `bytes` up to the size of its class. */
static int size_class(size_t *bytes) {
    size_t last = (*bytes < SMALLEST_SPARE ? SMALLEST_SPARE : *bytes) - 1;
    int dropped = 61 - __builtin_clzll(last);
    *bytes = ((last >> dropped) + 1) << dropped;
    return 4 * dropped + (int)(last >> dropped & 3);
}

static void *take_returned(kiln_context *context, size_t rounded_bytes) {
    for (kiln_loan **link = &context->returned, *loan; (loan = *link); link = &loan->next) {
        size_t bytes = loan->bytes;
        size_class(&bytes);
        if (bytes != rounded_bytes) continue;
        *link = loan->next;
        return loan;
    }
    return NULL;
}

void *kiln_take(kiln_context *context, size_t bytes) {
    void **list = &context->spares[size_class(&bytes)], **spare = *list;
    if (spare) {
        *list = *spare;
        context->spare_bytes -= (int64_t)bytes;
        return spare;
    }
    if ((spare = take_returned(context, bytes))) return spare;
    int64_t limit = context->call.memory_limit;
    int64_t held = (int64_t)context->arena.size + context->heap_bytes + context->spare_bytes;
    if (limit && (int64_t)bytes > limit - held) kiln_free_spares(context);
    if ((spare = malloc(bytes))) return spare;
    kiln_free_spares(context);
    return malloc(bytes);
}

void kiln_give_back(kiln_context *context, void *allocation, size_t bytes) {
    void **list = &context->spares[size_class(&bytes)];
    *(void **)allocation = *list;
    *list = allocation;
    context->spare_bytes += (int64_t)bytes;
}

void kiln_free_spares(kiln_context *context) {
    for (void **list = context->spares; list < context->spares + KILN_SIZE_CLASSES; list++) {
        while (*list) {
            void **spare = *list;
            *list = *spare;
            free(spare);
        }
    }
    context->spare_bytes = 0;
}
