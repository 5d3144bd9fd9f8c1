/* Blocks that a context keeps for its later runs. They are sorted into classes of size, four to each power of two.
 * A run that repeats needs as many of each class at once as it did before, so it never calls malloc. */
#include <stdlib.h>

#include "internal.h"

enum { SMALLEST_BLOCK = 64, RUNS_IN_A_PERIOD = 4 };

struct kiln_free_block {
    kiln_free_block *next;
    size_t bytes;
    uint64_t run; /* The last that used it. */
};

int64_t kiln_recent_peak(kiln_peak *peak, int64_t amount) {
    if (peak->count == RUNS_IN_A_PERIOD) *peak = (kiln_peak){.older = peak->newer};
    peak->count++;
    if (amount > peak->newer) peak->newer = amount;
    return peak->older > peak->newer ? peak->older : peak->newer;
}

/* Rounds `bytes` up to the size of its class. */
static int size_class(size_t *bytes) {
    size_t last = (*bytes < SMALLEST_BLOCK ? SMALLEST_BLOCK : *bytes) - 1;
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

static kiln_free_block *unlink_block(kiln_context *context, kiln_free_block **link) {
    kiln_free_block *block = *link;
    *link = block->next;
    context->free_bytes -= (int64_t)block->bytes;
    return block;
}

static void *take_new(kiln_context *context, size_t bytes) {
    int64_t limit = context->call.memory_limit;
    int64_t held = (int64_t)context->arena.size + context->heap_bytes + context->free_bytes;
    if (limit && (int64_t)bytes > limit - held) kiln_empty_free_lists(context);
    void *allocation = malloc(bytes);
    if (allocation) return allocation;
    kiln_empty_free_lists(context);
    return malloc(bytes);
}

void *kiln_take(kiln_context *context, size_t bytes) {
    kiln_free_block **list = &context->free_lists[size_class(&bytes)];
    if (!*list || (*list)->run != context->run) context->touched_bytes += (int64_t)bytes;
    if (*list) return unlink_block(context, list);
    void *returned = take_returned(context, bytes);
    return returned ? returned : take_new(context, bytes);
}

void kiln_give_back(kiln_context *context, void *allocation, size_t bytes) {
    kiln_free_block **list = &context->free_lists[size_class(&bytes)], *block = allocation;
    *block = (kiln_free_block){.next = *list, .bytes = bytes, .run = context->run};
    *list = block;
    context->free_bytes += (int64_t)bytes;
}

void kiln_empty_free_lists(kiln_context *context) {
    for (kiln_free_block **list = context->free_lists; list < context->free_lists + KILN_SIZE_CLASSES; list++)
        while (*list) free(unlink_block(context, list));
}

/* The largest first, of those that the present run has not used. */
static void free_unused(kiln_context *context, int64_t room) {
    for (int class = KILN_SIZE_CLASSES - 1; class >= 0; class--) {
        for (kiln_free_block **link = &context->free_lists[class]; *link && context->free_bytes > room;) {
            if ((*link)->run == context->run) {
                link = &(*link)->next;
                continue;
            }
            kiln_free_block *block = unlink_block(context, link);
            kiln_discard(block, block->bytes);
            free(block);
        }
    }
}

void kiln_trim_free_lists(kiln_context *context) {
    int64_t needed = kiln_recent_peak(&context->recent_heap, context->touched_bytes);
    int64_t room = needed + KILN_SLACK_BYTES - context->heap_bytes;
    if (context->free_bytes > room) free_unused(context, room);
}
