/* A run's memory: the arena, and counted blocks for what cannot be planned on entry. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* Lies just before its payload, whose address is the block's handle. */
struct kiln_block {
    void *allocation;
    kiln_block *previous, *next;
    int64_t bytes, references;
    kiln_word held; /* Another block, which this one keeps alive. */
    bool is_sequence;
    void (*finalise)(kiln_call *, kiln_word block);
};

typedef struct sequence {
    kiln_value value;
    kiln_value items[];
} sequence;

static kiln_block *block_of(kiln_word handle) { return (kiln_block *)KILN_POINTER(handle) - 1; }

static size_t footprint(kiln_word bytes) { return (size_t)bytes + sizeof(kiln_block) + KILN_ALIGNMENT; }

static kiln_word out_of_memory(kiln_call *call, kiln_word bytes) {
    const char *message = "out of memory: the run needs \1 more bytes; try smaller inputs";
    return kiln_fail(call, KILN_OUT_OF_MEMORY, KILN_WORD(message), bytes, 0, 0, 0);
}

/* Only what this run has asked for counts, so that earlier runs do not decide whether it fits. */
bool kiln_may_take(kiln_call *call, kiln_word bytes) {
    const kiln_context *context = kiln_context_of(call);
    kiln_word limit = call->memory_limit, used = context->arena_bytes + context->heap_bytes;
    if ((uint64_t)bytes >= SIZE_MAX / 2) return out_of_memory(call, bytes);
    if (!limit || bytes <= limit - used) return true;
    const char *message = "out of memory: the run has \1 bytes and needs \1 more, but its limit is \1; "
                          "raise the limit, or try smaller inputs";
    return kiln_fail(call, KILN_OUT_OF_MEMORY, KILN_WORD(message), used, bytes, limit, 0);
}

void kiln_free_arena(kiln_context *context) {
    kiln_unmap(context->arena);
    context->arena = (kiln_mapping){0};
}

KILN_ABI kiln_word kiln_arena(kiln_call *call, kiln_word bytes) {
    kiln_context *context = kiln_context_of(call);
    if (!kiln_may_take(call, bytes)) return 0;
    context->arena_bytes = bytes;
    int64_t size = (int64_t)context->arena.size;
    int64_t peak = kiln_recent_peak(&context->recent_arena, bytes);
    bool is_too_large = size - peak > peak / 2 + KILN_SLACK_BYTES;
    if (context->arena.start && bytes <= size && !is_too_large) return KILN_WORD(context->arena.start);
    kiln_free_arena(context);
    if (call->memory_limit) kiln_empty_free_lists(context);
    context->arena = kiln_map_memory((size_t)bytes + KILN_ALIGNMENT);
    return context->arena.start ? KILN_WORD(context->arena.start) : out_of_memory(call, bytes);
}

KILN_ABI kiln_word kiln_allocate(kiln_call *call, kiln_word bytes) {
    kiln_context *context = kiln_context_of(call);
    if (!kiln_may_take(call, bytes)) return 0;
    void *allocation = kiln_take(context, footprint(bytes));
    if (!allocation) return out_of_memory(call, bytes);
    kiln_word handle = (KILN_WORD(allocation) + (kiln_word)sizeof(kiln_block) + KILN_ALIGNMENT - 1) & -KILN_ALIGNMENT;
    kiln_block *block = block_of(handle);
    *block = (kiln_block){.allocation = allocation, .next = context->blocks, .bytes = bytes, .references = 1};
    if (block->next) block->next->previous = block;
    context->blocks = block;
    context->heap_bytes += bytes;
    return handle;
}

void kiln_finalise_with(kiln_word handle, void (*finalise)(kiln_call *, kiln_word)) {
    block_of(handle)->finalise = finalise;
}

kiln_loan *kiln_detach(kiln_context *context, kiln_word handle) {
    kiln_block *block = block_of(handle);
    if (block->finalise) block->finalise(&context->call, handle);
    *(block->previous ? &block->previous->next : &context->blocks) = block->next;
    if (block->next) block->next->previous = block->previous;
    context->heap_bytes -= block->bytes;
    kiln_loan *loan = block->allocation, header = {.bytes = footprint(block->bytes)};
    return memcpy(loan, &header, sizeof header); /* It may lie over the block's own. */
}

static void retire(kiln_context *context, kiln_word handle) {
    kiln_loan *loan = kiln_detach(context, handle);
    kiln_give_back(context, loan, loan->bytes);
}

void kiln_free_blocks(kiln_context *context) {
    while (context->blocks) retire(context, KILN_WORD(context->blocks + 1));
}

KILN_ABI kiln_word kiln_retain(kiln_call *call, kiln_word handle) {
    (void)call;
    if (handle) block_of(handle)->references++;
    return handle;
}

KILN_ABI kiln_word kiln_release(kiln_call *call, kiln_word handle) {
    if (!handle || --block_of(handle)->references) return 0;
    const sequence *list = KILN_POINTER(handle);
    if (block_of(handle)->is_sequence)
        for (int64_t i = 0; i < list->value.count; i++) kiln_release(call, list->items[i].owner);
    kiln_release(call, block_of(handle)->held);
    retire(kiln_context_of(call), handle);
    return 0;
}

/* Gives `tensor` a copy of its dims, in a block that also keeps its data alive. */
static kiln_word keep_dims(kiln_call *call, kiln_value *tensor) {
    kiln_word bytes = tensor->rank * (kiln_word)sizeof(int64_t), block = kiln_allocate(call, bytes);
    if (!block) return 0;
    if (bytes) memcpy(KILN_POINTER(block), tensor->dims, (size_t)bytes);
    block_of(block)->held = kiln_retain(call, tensor->owner);
    return tensor->dims_word = block;
}

static kiln_word too_small(kiln_call *call, const kiln_value *output, kiln_word bytes) {
    const kiln_context *context = kiln_context_of(call);
    const char *message = "an output needs \1 bytes, but its buffer holds \1";
    kiln_fail(call, KILN_BUFFER_TOO_SMALL, KILN_WORD(message), bytes, output->capacity, 0, 0);
    for (int i = 0; i < context->model->outputs; i++)
        if (output == &context->outputs[i]) kiln_preface(context->error, kiln_output_port(context->model, i)->name);
    return 0;
}

KILN_ABI kiln_word kiln_output(kiln_call *call, kiln_word output_word, kiln_word like, kiln_word bytes) {
    kiln_value *output = KILN_POINTER(output_word), tensor = *(const kiln_value *)KILN_POINTER(like);
    if (!keep_dims(call, &tensor)) return 0;
    if (output->data) {
        if (bytes > output->capacity) return too_small(call, output, bytes);
        tensor.owner = 0;
        tensor.data = output->data;
        tensor.capacity = output->capacity;
    } else {
        tensor.data_word = tensor.owner = kiln_allocate(call, bytes);
    }
    *output = tensor;
    return KILN_WORD(tensor.data);
}

/* `old` itself where nothing else sees it and it has room, so that appending in a loop is linear. */
static sequence *writable(kiln_call *call, const kiln_value *old, kiln_word owner, int64_t room) {
    if (owner && block_of(owner)->references == 1 && old->capacity >= room) return KILN_POINTER(owner);
    kiln_word handle = kiln_allocate(call, (2 * room + 1) * (kiln_word)sizeof(kiln_value));
    if (!handle) return NULL;
    block_of(handle)->is_sequence = true;
    sequence *list = KILN_POINTER(handle);
    list->value = (kiln_value){.kind = KILN_SEQUENCE, .dtype = old->dtype, .capacity = 2 * room, .owner = handle};
    list->value.items = list->items;
    for (; list->value.count < old->count; list->value.count++) {
        list->items[list->value.count] = old->items[list->value.count];
        kiln_retain(call, old->items[list->value.count].owner);
    }
    kiln_release(call, owner);
    return list;
}

KILN_ABI kiln_word kiln_splice(kiln_call *call, kiln_word source, kiln_word owner, kiln_word position,
                               kiln_word erase, kiln_word item) {
    static const kiln_value EMPTY = {.kind = KILN_SEQUENCE};
    const kiln_value *old = source ? KILN_POINTER(source) : &EMPTY;
    int64_t insert = item != 0, after = old->count - position - erase;
    sequence *list = writable(call, old, owner, old->count + insert);
    if (!list) return 0;
    kiln_value *at = list->items + position;
    for (int64_t i = 0; i < erase; i++) kiln_release(call, at[i].owner);
    memmove(at + insert, at + erase, (size_t)after * sizeof *at);
    list->value.count += insert - erase;
    if (insert) {
        *at = *(const kiln_value *)KILN_POINTER(item);
        list->value.dtype = at->dtype;
        if (!(at->owner = keep_dims(call, at))) return 0;
    }
    return KILN_WORD(list);
}
