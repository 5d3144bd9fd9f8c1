/* Opens and verifies a .kiln. ../format.py writes it, and docs/format.md describes it. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { FORMAT_VERSION = 1 };
static const unsigned char MAGIC[] = {0x89, 'K', 'I', 'L', 'N', '\r', '\n', 0x1a};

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

static uint64_t unaligned_word(const unsigned char *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* Four independent lanes, so that the multiplier's latency does not set the pace. */
uint64_t kiln_checksum(const void *file, size_t size) {
    const header *head = file;
    const unsigned char *at = (const unsigned char *)&head->size, *end = (const unsigned char *)file + size;
    uint64_t lanes[4] = {head->format_version, head->table_version, 2, 3};
    for (; end - at >= 32; at += 32)
        for (int i = 0; i < 4; i++) lanes[i] = mix(lanes[i], unaligned_word(at + 8 * i));
    uint64_t sum = mix(mix(mix(mix(size, lanes[0]), lanes[1]), lanes[2]), lanes[3]);
    while (at < end) sum = mix(sum, *at++);
    return sum;
}

kiln_status kiln_refuse(kiln_error *error, kiln_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

static kiln_status damaged(kiln_error *error) {
    return kiln_refuse(error, KILN_BAD_FILE, "the file is damaged; copy or compile it again");
}

static kiln_status truncated(kiln_error *error) {
    return kiln_refuse(error, KILN_BAD_FILE, "the file is truncated; copy or compile it again");
}

static kiln_status foreign(kiln_error *error) {
    return kiln_refuse(error, KILN_BAD_FILE, "this is not a .kiln file; `tensorkiln compile` makes one");
}

static kiln_status verify(const void *file, size_t size, int flags, kiln_error *error) {
    const header *head = file;
    if (size < sizeof MAGIC || memcmp(file, MAGIC, sizeof MAGIC)) return foreign(error);
    if (size < sizeof *head) return truncated(error);
    if (head->format_version > FORMAT_VERSION || head->table_version > KILN_TABLE_VERSION)
        return kiln_refuse(error, KILN_NEWER_FILE, "the file is from a newer Tensorkiln; upgrade this runtime");
    if (head->size > size) return truncated(error);
    if (head->size < size || head->section_count > (size - sizeof *head) / sizeof(section)) return damaged(error);
    if (!(flags & KILN_SKIP_CHECKSUM) && head->checksum != kiln_checksum(head, size)) return damaged(error);
    for (uint64_t i = 0; i < head->section_count; i++) {
        const section *part = &head->sections[i];
        if (part->offset > size || part->size > size - part->offset || part->offset % KILN_ALIGNMENT)
            return damaged(error);
    }
    return KILN_OK;
}

static const section *find(const header *head, const char *tag) {
    for (uint64_t i = 0; i < head->section_count; i++)
        if (!memcmp(head->sections[i].tag, tag, 4)) return &head->sections[i];
    return NULL;
}

/* The one that is tuned for this very core, or else the first that it runs: images come best first. */
static const section *best_image(const header *head) {
    const section *best = NULL;
    for (const section *part = head->sections; part < head->sections + head->section_count; part++) {
        if (memcmp(part->tag, "CODE", 4) || !kiln_cpu_runs(part->cpu)) continue;
        if (!best || kiln_cpu_is_tuned_for(part->cpu)) best = part;
    }
    return best;
}

static kiln_status wrong_cpu(const header *head, kiln_error *error) {
    char listed[256] = "";
    for (const section *part = head->sections; part < head->sections + head->section_count; part++) {
        size_t used = strlen(listed);
        if (!memcmp(part->tag, "CODE", 4))
            snprintf(listed + used, sizeof listed - used, "%s%s", used ? " or " : "", kiln_cpu_name(part->cpu));
    }
    const char *format = "the model needs %s, but this CPU is %s; compile it with another --target";
    return kiln_refuse(error, KILN_WRONG_CPU, format, listed, kiln_cpu_name(kiln_this_cpu()));
}

static kiln_status no_memory(kiln_error *error) { return kiln_refuse(error, KILN_OUT_OF_MEMORY, "out of memory"); }

static const char FORBIDDEN[] =
    "the system forbids this process to load code, as systemd's MemoryDenyWriteExecute, SELinux, macOS's hardened "
    "runtime and Windows's Arbitrary Code Guard can; allow it, or link the model in with `tensorkiln compile --emit "
    "object`";

static kiln_status load(kiln_model *model, const char *file, size_t size, int flags, kiln_error *error) {
    kiln_status status = verify(file, size, flags, error);
    if (status) return status;
    const header *head = (const header *)file;
    const section *signature = find(head, "SIGN"), *weights = find(head, "WGHT"), *image = best_image(head);
    if (!signature || !weights || !find(head, "CODE") || (image && image->entry >= image->size)) return damaged(error);
    status = kiln_read_ports(model, file + signature->offset, (size_t)signature->size);
    if (status) return status == KILN_BAD_FILE ? damaged(error) : no_memory(error);
    if (!image) return wrong_cpu(head, error);

    model->code = kiln_map_code(file + image->offset, (size_t)image->size);
    if (!model->code.start && errno == EACCES) return kiln_refuse(error, KILN_SYSTEM_ERROR, FORBIDDEN);
    if (!model->code.start)
        return kiln_refuse(error, KILN_SYSTEM_ERROR, "cannot map the model's code: %s", strerror(errno));
    model->entry = (kiln_entry *)((uintptr_t)model->code.start + (uintptr_t)image->entry);
    model->weights = file + weights->offset;
    model->stamp = &head->checksum;
    model->first_stamp = head->checksum;
    return KILN_OK;
}

/* `cp` writes into the very pages that are mapped, and starts with the header. */
kiln_status kiln_check_stamp(const kiln_model *model, kiln_error *error) {
    if (*model->stamp == model->first_stamp) return KILN_OK;
    return kiln_refuse(error, KILN_BAD_FILE,
                       "the model's file was written over while in use; open it again, and replace it by renaming");
}

/* Sharing a small file saves little, and a copy is safe from whatever happens to the file. */
kiln_mapping kiln_read_file(const char *path, size_t *size) {
    enum { SMALLEST_SHARED = 128 << 10 };
    kiln_mapping file = kiln_map_file(path), copy = {0};
    *size = file.size;
    if (file.start && file.size < SMALLEST_SHARED) copy = kiln_map_memory(file.size);
    if (!copy.start) return file;
    memcpy(copy.start, file.start, file.size);
    kiln_unmap(file);
    return copy;
}

/* Takes over `owned`, whatever comes of it. */
static kiln_status open_model(const void *file, size_t size, kiln_mapping owned, int flags, kiln_model **model,
                              kiln_error *error) {
    kiln_model *opened = calloc(1, sizeof *opened);
    if (!opened) return kiln_unmap(owned), no_memory(error);
    opened->file = owned;
    kiln_status status = load(opened, file, size, flags, error);
    if (status) kiln_close(opened);
    else *model = opened;
    return status;
}

kiln_status kiln_open_memory(const void *bytes, size_t size, int flags, kiln_model **model, kiln_error *error) {
    *model = NULL;
    if (!bytes || !size) return foreign(error);
    if ((uintptr_t)bytes % KILN_ALIGNMENT == 0) return open_model(bytes, size, (kiln_mapping){0}, flags, model, error);
    kiln_mapping copy = kiln_map_memory(size);
    if (!copy.start) return no_memory(error);
    return open_model(memcpy(copy.start, bytes, size), size, copy, flags, model, error);
}

kiln_status kiln_open(const char *path, int flags, kiln_model **model, kiln_error *error) {
    *model = NULL;
    size_t size;
    kiln_mapping file = kiln_read_file(path, &size);
    if (file.start) return open_model(file.start, size, file, flags, model, error);
    if (errno == EINVAL) return foreign(error);
    return kiln_refuse(error, KILN_SYSTEM_ERROR, "cannot read %s: %s", path, strerror(errno));
}

void kiln_close(kiln_model *model) {
    if (!model) return;
    kiln_unmap(model->code);
    kiln_unmap(model->file);
    free(model->ports);
    free(model->signature);
    free(model);
}
