/* Opens and verifies a .kiln. ../format.py writes it, and docs/format.md describes it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { FORMAT_VERSION = 1 };
static const char MAGIC[8] = "\x89KILN\r\n\x1a";

typedef struct section {
    char tag[4];
    uint32_t cpu;
    uint64_t offset, size, entry;
} section;

typedef struct header {
    char magic[8];
    uint32_t format_version, table_version;
    uint64_t checksum, size, section_count;
    section sections[];
} header;

static uint64_t mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15u;
    return state << 29 | state >> 35;
}

/* Four independent lanes, so that the multiplier's latency does not set the pace. */
uint64_t kiln_checksum(const void *file, size_t size) {
    const header *head = file;
    const unsigned char *at = (const unsigned char *)&head->size, *end = (const unsigned char *)file + size;
    uint64_t lanes[4] = {head->format_version, head->table_version, 2, 3}, word;
    for (; end - at >= 32; at += 32)
        for (int i = 0; i < 4; i++) lanes[i] = mix(lanes[i], (memcpy(&word, at + 8 * i, 8), word));
    uint64_t sum = mix(mix(mix(mix(size, lanes[0]), lanes[1]), lanes[2]), lanes[3]);
    while (at < end) sum = mix(sum, *at++);
    return sum;
}

static kiln_status refuse(kiln_error *error, kiln_status status, const char *message) {
    snprintf(error->message, sizeof error->message, "%s", message);
    return status;
}

static kiln_status damaged(kiln_error *error) {
    return refuse(error, KILN_BAD_FILE, "the file is damaged; copy or compile it again");
}

kiln_status kiln_verify(const void *file, size_t size, int flags, kiln_error *error) {
    const header *head = file;
    if (size < sizeof *head || memcmp(head->magic, MAGIC, sizeof MAGIC))
        return refuse(error, KILN_BAD_FILE, "this is not a .kiln file; `tensorkiln compile` makes one");
    if (head->format_version > FORMAT_VERSION || head->table_version > KILN_TABLE_VERSION)
        return refuse(error, KILN_NEWER_FILE, "the file is from a newer Tensorkiln; upgrade this one");
    if (head->size > size) return refuse(error, KILN_BAD_FILE, "the file is truncated; copy or compile it again");
    if (head->size < size || head->section_count > (size - sizeof *head) / sizeof(section)) return damaged(error);
    if (!(flags & KILN_SKIP_CHECKSUM) && head->checksum != kiln_checksum(head, size)) return damaged(error);
    for (uint64_t i = 0; i < head->section_count; i++) {
        const section *part = &head->sections[i];
        if (part->offset > size || part->size > size - part->offset || part->offset % KILN_ALIGNMENT)
            return damaged(error);
    }
    return KILN_OK;
}

/* Images come best first, so the first that this CPU runs is the one to take. */
static const section *find(const header *head, const char *tag) {
    for (uint64_t i = 0; i < head->section_count; i++) {
        const section *part = &head->sections[i];
        if (!memcmp(part->tag, tag, 4) && (!part->cpu || kiln_cpu_runs(part->cpu))) return part;
    }
    return NULL;
}

static kiln_status system_error(kiln_error *error, const char *what) {
    snprintf(error->message, sizeof error->message, "cannot %s: %s", what, strerror(errno));
    return KILN_SYSTEM_ERROR;
}

kiln_status kiln_open_memory(const void *bytes, size_t size, int flags, kiln_model **model, kiln_error *error) {
    if ((uintptr_t)bytes % KILN_ALIGNMENT)
        return refuse(error, KILN_BAD_INPUT, "the model's bytes must be aligned to 64");
    kiln_status status = kiln_verify(bytes, size, flags, error);
    if (status) return status;
    const section *signature = find(bytes, "SIGN"), *weights = find(bytes, "WGHT"), *image = find(bytes, "CODE");
    if (!image) return refuse(error, KILN_WRONG_CPU, "the model is for another CPU; compile it for this one");
    if (!signature || !weights || signature->size < 16 || image->entry >= image->size) return damaged(error);

    const char *start = bytes;
    const int64_t *counts = (const int64_t *)(start + signature->offset);
    kiln_mapping code = kiln_map_code(start + image->offset, image->size);
    if (!code.start) return system_error(error, "map the model's code");
    if (!(*model = malloc(sizeof **model))) {
        kiln_unmap(code);
        return refuse(error, KILN_OUT_OF_MEMORY, "out of memory");
    }
    **model = (kiln_model){
        .code = code,
        .entry = (kiln_entry *)((uintptr_t)code.start + (uintptr_t)image->entry),
        .weights = start + weights->offset,
        .inputs = (int)counts[0],
        .outputs = (int)counts[1],
    };
    return KILN_OK;
}

kiln_status kiln_open(const char *path, int flags, kiln_model **model, kiln_error *error) {
    kiln_mapping file = kiln_map_file(path);
    if (!file.start) return system_error(error, "open the model");
    kiln_status status = kiln_open_memory(file.start, file.size, flags, model, error);
    if (status) kiln_unmap(file);
    else (*model)->file = file;
    return status;
}

void kiln_close(kiln_model *model) {
    if (!model) return;
    kiln_unmap(model->code);
    kiln_unmap(model->file);
    free(model);
}

int kiln_input_count(const kiln_model *model) { return model->inputs; }
int kiln_output_count(const kiln_model *model) { return model->outputs; }
