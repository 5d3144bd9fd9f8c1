/* A GPU's memory and its scheduling, with the checks of a sanitizer. Threads run one at a time, the last first,
 * each as far as it can go: an order that any missing barrier shows in. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"
#include "races.c"

enum { ALLOCATION_BITS = 34, MOST_ALLOCATIONS = 1 << 19, MOST_SHARED = 48 << 10 };
enum { INVALID_VALUE = 1, ILLEGAL_ADDRESS = 700 };

/* Work is done at once, but what a GPU could reorder is tracked, with vector clocks. A stream numbers its operations,
 * and a clock has for each stream the last of them that is known to be complete. */
enum { MOST_STREAMS = 64 };
typedef struct order { u32 done[MOST_STREAMS]; } order;

typedef struct allocation {
    u8 *bytes;
    u64 size, last_operation;
    order *reads, *writes;
    history *histories; /* Of each byte, once a kernel has written any. */
} allocation;

static allocation allocations[MOST_ALLOCATIONS];
static u64 allocation_count;
/* The operation that is being done: its number among all, its stream's, and what it comes after. */
static struct { u64 serial; int stream; const order *after; } operation;
s64 bank_conflicts;
static u64 bytes_read; /* From global memory, by this launch. */

/* The first breach of a rule, for the tests to read. */
char violation[256];

static int violate(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (!*violation) vsnprintf(violation, sizeof violation, format, arguments);
    va_end(arguments);
    return INVALID_VALUE;
}

/* Fresh memory holds NaNs, and no address is ever used twice. */
static u64 allocate(u64 size) {
    u8 *bytes = allocation_count < MOST_ALLOCATIONS ? malloc(size) : NULL;
    if (!bytes) return 0;
    allocations[allocation_count].bytes = memset(bytes, 0xff, size);
    allocations[allocation_count].size = size;
    allocations[allocation_count].reads = calloc(1, sizeof(order));
    allocations[allocation_count].writes = calloc(1, sizeof(order));
    return GLOBAL_BASE + (allocation_count++ << ALLOCATION_BITS);
}

static int is_after(const order *later, const order *earlier) {
    for (int i = 0; i < MOST_STREAMS; i++)
        if (later->done[i] < earlier->done[i]) return 0;
    return 1;
}

static void note_order(allocation *memory, int writes) {
    if (memory->last_operation == 2 * operation.serial + 1 || memory->last_operation == 2 * operation.serial + writes) return;
    memory->last_operation = 2 * operation.serial + writes;
    if (!is_after(operation.after, memory->writes) || (writes && !is_after(operation.after, memory->reads)))
        violate("memory is used before another stream has finished with it");
    (writes ? memory->writes : memory->reads)->done[operation.stream] = operation.after->done[operation.stream];
}

static u64 offset_of(u64 address) { return address & ((1ull << ALLOCATION_BITS) - 1); }

static allocation *allocation_at(u64 address, u64 bytes) {
    u64 number = (address - GLOBAL_BASE) >> ALLOCATION_BITS, offset = offset_of(address);
    int is_inside = number < allocation_count && offset + bytes <= allocations[number].size && allocations[number].bytes;
    return is_inside ? &allocations[number] : NULL;
}

static u8 *global_bytes(u64 address, u64 bytes, int writes) {
    allocation *memory = allocation_at(address, bytes);
    if (!memory) return NULL;
    note_order(memory, writes);
    return memory->bytes + offset_of(address);
}

static const kernel *running;
static jmp_buf trap;
static _Alignas(16) u8 shared[MOST_SHARED];
static history shared_histories[MOST_SHARED];
static u8 is_in_flight[MOST_SHARED];

#define TRAP(...) (violate(__VA_ARGS__), longjmp(trap, 1))

static enum space space_of(u64 address) { return address >= GLOBAL_BASE ? GLOBAL : address >= SHARED_BASE ? SHARED : LOCAL; }

/* Of a generic address. */
static u8 *bytes_at(thread *t, u64 address, u32 bytes, int writes) {
    switch (space_of(address)) {
    case GLOBAL: return global_bytes(address, bytes, writes);
    case SHARED: return address - SHARED_BASE + bytes <= running->shared_bytes ? shared + (address - SHARED_BASE) : NULL;
    default: return address >= LOCAL_BASE && address - LOCAL_BASE + bytes <= running->local_bytes ? t->local + (address - LOCAL_BASE) : NULL;
    }
}

static void check_shared(thread *t, u64 first, u32 bytes, enum access access) {
    for (u32 at = (u32)first; at < first + bytes; at++) {
        if (is_in_flight[at]) TRAP("thread %u touches shared byte %u before its cp.async is waited for", t->tid, at);
        if (races(&shared_histories[at], (s16)t->tid, access, first_epoch_of_block))
            TRAP("thread %u races with another on shared byte %u", t->tid, at);
    }
}

static void check_global(thread *t, u64 address, u32 bytes, enum access access) {
    allocation *memory = allocation_at(address, bytes);
    if (access == READ) bytes_read += bytes;
    if (!memory->histories && access != READ) memory->histories = calloc(memory->size, sizeof(history));
    for (u64 first = offset_of(address), at = first; memory->histories && at < first + bytes; at++)
        if (races(&memory->histories[at], (s16)t->tid, access, first_epoch_of_launch))
            TRAP("thread %u of block %u races with another on global byte %llu", t->tid, t->ctaid, (unsigned long long)at);
}

/* A store gives its `value`. */
static void *use(thread *t, enum space space, u64 address, u32 bytes, enum access access, const void *value) {
    if (space == SHARED) address += SHARED_BASE;
    if (address & (bytes - 1)) TRAP("a misaligned access of %u bytes", bytes);
    u8 *found = bytes_at(t, address, bytes, access != READ);
    if (!found || (space != GENERIC && space != space_of(address)))
        TRAP("thread %u of block %u is out of bounds at %#llx", t->tid, t->ctaid, (unsigned long long)address);
    if (space_of(address) == SHARED) check_shared(t, address - SHARED_BASE, bytes, access);
    if (space_of(address) == GLOBAL)
        check_global(t, address, bytes, value && !memcmp(found, value, bytes) ? WRITE_OF_WHAT_IS_THERE : access);
    return value ? memcpy(found, value, bytes) : found;
}

void *to_read(thread *t, enum space space, u64 address, u32 bytes) { return use(t, space, address, bytes, READ, NULL); }
void *to_update(thread *t, enum space space, u64 address, u32 bytes) { return use(t, space, address, bytes, ATOMIC, NULL); }
void store(thread *t, enum space space, u64 address, u32 bytes, const void *value) { use(t, space, address, bytes, WRITE, value); }

/* To the warp's next barrier or its end. `stops` starts as AT_BARRIER for the lanes that have not exited. */
static void run_warp(thread *lanes, enum stop *stops, u32 count) {
    static u32 seen[WARP][OFFER_WORDS];
    for (;;) {
        u32 meeting = 0;
        for (u32 i = count; i--;) {
            lanes[i].seen = seen;
            if (stops[i] != EXITED) stops[i] = running->run(&lanes[i]);
            meeting += stops[i] == AT_COLLECTIVE;
        }
        if (!meeting) return;
        for (u32 i = 0; i < count; i++) {
            if (meeting < WARP || lanes[i].resume != lanes->resume) TRAP("a warp diverges at a shuffle, an ldmatrix or an mma");
            memcpy(seen[i], lanes[i].offer, sizeof seen[i]);
        }
    }
}

static void run_block(thread *threads, u32 count) {
    enum stop stops[1024];
    for (u32 i = 0; i < count; i++) stops[i] = AT_BARRIER;
    memset(shared, 0xff, running->shared_bytes);
    first_epoch_of_block = epoch + 1;
    do {
        epoch++;
        for (u32 warp = (count + WARP - 1) / WARP; warp--;) {
            u32 first = warp * WARP;
            run_warp(threads + first, stops + first, count - first < WARP ? count - first : WARP);
        }
        for (u32 i = 0; i < count; i++)
            if (stops[i] != *stops || (*stops == AT_BARRIER && threads[i].resume != threads->resume))
                TRAP("not every thread of a block reaches a barrier");
    } while (*stops == AT_BARRIER);
    for (u32 i = 0; i < count; i++)
        if (threads[i].copies) TRAP("a block ends with a cp.async in flight");
}

static int run_grid(const kernel *code, u32 blocks, u32 count, const u64 *parameters) {
    thread *threads = calloc(count, sizeof *threads);
    u64 *registers = calloc((u64)count * code->registers + 1, sizeof *registers);
    u64 local_pitch = (code->local_bytes + 15) / 16 * 16;
    u8 *local = calloc(count * local_pitch + 1, 1);
    running = code;
    first_epoch_of_launch = epoch + 1;
    memset(is_in_flight, 0, code->shared_bytes);
    int result = setjmp(trap) ? ILLEGAL_ADDRESS : 0;
    for (u32 block = blocks; !result && block--;) {
        for (u32 i = 0; i < count; i++)
            threads[i] = (thread){registers + i * code->registers, local + i * local_pitch, parameters, i, block};
        run_block(threads, count);
    }
    free(threads), free(registers), free(local);
    return result;
}

/* Instructions */

f32 from_half(u16 bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    f32 size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? ldexpf((f32)(1024 + fraction), exponent - 25)
                              : ldexpf((f32)fraction, -24);
    return bits >> 15 ? -size : size;
}

u16 to_half(f32 x) {
    u16 sign = signbit(x) ? 0x8000 : 0;
    if (!(fabsf(x) < 65520)) return isnan(x) ? 0x7fff : sign | 0x7c00;
    int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
    return sign | (u16)(((exponent + 14) << 10) + (int)rintf(ldexpf(fabsf(x), 10 - exponent)));
}

/* To the nearest, and of two to the even one. */
u16 to_bfloat(f32 x) {
    u32 upper = OF_f32(x) >> 16, rest = OF_f32(x) & 0xffff;
    return isnan(x) ? 0x7fff : (u16)(upper + (rest > 0x8000 || (rest == 0x8000 && upper % 2)));
}

/* `mode` is the last letter of rz, rm or rp. */
f32 narrowed(f64 x, char mode) {
    f32 near = (f32)x;
    int down = mode == 'm' || (mode == 'z' && x > 0);
    return (down ? near > x : near < x) ? nextafterf(near, down ? -INFINITY : INFINITY) : near;
}

f32 flushed(f32 x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

u32 permuted(u32 a, u32 b, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        u8 byte = (u8)(((u64)b << 32 | a) >> 8 * (selectors & 7));
        result |= (u32)(selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return result;
}

/* Element `i` of the fragment that starts at `words`. `type` is h for f16, b for bf16 and t for tf32. */
static f32 fragment_element(const u32 *words, int i, char type) {
    if (type == 't') return AS_f32(words[i] & 0xffffe000);
    u16 bits = (u16)(words[i / 2] >> 16 * (i % 2));
    return type == 'h' ? from_half(bits) : AS_f32((u32)bits << 16);
}

/* The layouts are those of the PTX manual's sections "Matrix Fragments for mma.m16n8k4", "k8" and "k16", in its
 * terms. An offer is the 2 * `words` registers of A, and then the `words` of B. */
void mma(thread *t, char type, int words, f32 sums[4]) {
    static f32 a[16][16], b[16][8];
    int per_word = type == 't' ? 1 : 2, depth = 4 * words * per_word;
    for (int lane = 0; t->tid % WARP == WARP - 1 && lane < WARP; lane++) { /* The first to resume unpacks for all. */
        int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < depth / 2; i++) {
            int row = group + (type == 't' ? i % 2 : i / 2 % 2) * 8;
            int column = type == 't' ? in_group + i / 2 * 4 : in_group * 2 + (i & 1) + i / 4 * 8;
            a[row][column] = fragment_element(t->seen[lane], i, type);
        }
        for (int i = 0; i < depth / 4; i++) {
            int row = type == 't' ? in_group + i * 4 : in_group * 2 + (i & 1) + i / 2 * 8;
            b[row][group] = fragment_element(t->seen[lane] + 2 * words, i, type);
        }
    }
    for (int i = 0, lane = t->tid % WARP; i < 4; i++)
        for (int k = 0; k < depth; k++) sums[i] += a[(lane >> 2) + i / 2 * 8][k] * b[k][lane % 4 * 2 + (i & 1)];
}

/* From "Matrix Fragments for mma.m16n8k32", for .u8 and .s8. Without .satfinite, the sums wrap. */
void mma_bytes(thread *t, int a_is_signed, int b_is_signed, u32 sums[4]) {
    static int a[16][32], b[32][8];
    for (int lane = 0; t->tid % WARP == WARP - 1 && lane < WARP; lane++) {
        int group = lane >> 2, in_group = lane % 4;
        const u8 *elements = (const u8 *)t->seen[lane];
        for (int i = 0; i < 16; i++) {
            int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
            int column = in_group * 4 + (i & 3) + (i < 8 ? 0 : 16);
            a[row][column] = a_is_signed ? (s8)elements[i] : elements[i];
        }
        for (int i = 0; i < 8; i++)
            b[in_group * 4 + (i & 3) + (i < 4 ? 0 : 16)][group] = b_is_signed ? (s8)elements[16 + i] : elements[16 + i];
    }
    for (int i = 0, lane = t->tid % WARP; i < 4; i++)
        for (int k = 0; k < 32; k++) sums[i] += (u32)(a[(lane >> 2) + i / 2 * 8][k] * b[k][lane % 4 * 2 + (i & 1)]);
}

/* From "Matrix Fragments for mma.m8n8k16". Lane 4g + q has elements 4q to 4q + 3 of row g of A and of column g of B,
 * and columns 2q and 2q + 1 of row g of the sums. */
void mma_bytes_of_turing(thread *t, int a_is_signed, int b_is_signed, u32 sums[2]) {
    for (int i = 0, lane = t->tid % WARP; i < 2; i++)
        for (int k = 0; k < 16; k++) {
            u8 a = (u8)(t->seen[lane / 4 * 4 + k / 4][0] >> 8 * (k % 4));
            u8 b = (u8)(t->seen[(lane % 4 * 2 + i) * 4 + k / 4][1] >> 8 * (k % 4));
            sums[i] += (u32)((a_is_signed ? (s8)a : a) * (b_is_signed ? (s8)b : b));
        }
}

/* From "Warp-level matrix load instruction: ldmatrix". Lanes 8m to 8m + 7 have offered the addresses of the rows of
 * matrix m, each of eight 16-bit elements and aligned to its size. Four consecutive lanes receive a row, or with .trans
 * a column. The eight rows take one pass if no two start in the same of the 32 banks. */
void load_matrices(thread *t, int count, int transposes, u32 fragments[4]) {
    int lane = t->tid % WARP;
    if (t->seen[lane][0] % 16 || t->seen[lane][0] + 16 > running->shared_bytes) TRAP("ldmatrix is given a bad row");
    for (int m = 0; m < count; m++) {
        fragments[m] = 0;
        for (int i = 0; i < 2; i++) {
            int line = lane / 4, along = lane % 4 * 2 + i;
            u32 address = t->seen[8 * m + (transposes ? along : line)][0] + 2 * (transposes ? line : along);
            fragments[m] |= (u32) * (u16 *)to_read(t, SHARED, address, 2) << 16 * i;
        }
    }
    for (int other = lane / 8 * 8; lane < 8 * count && other < lane; other++)
        bank_conflicts += t->seen[other][0] != t->seen[lane][0] && t->seen[other][0] % 128 == t->seen[lane][0] % 128;
}

/* From "cp.async" and "cp.async.wait_group". Until its own thread has waited for its group, a copy may land at any
 * time; and then it is like a store by that thread. What the source lacks is zeros. */
typedef struct copy {
    struct copy *next;
    u32 group, to, size;
    u8 bytes[16];
} copy;

void start_copy(thread *t, u64 to, u64 from, u32 bytes, u32 source_bytes) {
    if (source_bytes > bytes || (source_bytes && from % bytes)) TRAP("a cp.async has a bad source");
    use(t, SHARED, to, bytes, WRITE, NULL);
    copy started = {t->copies, t->groups, (u32)to, bytes};
    for (u32 i = 0; i < source_bytes; i++) started.bytes[i] = *(u8 *)to_read(t, GLOBAL, from + i, 1);
    memset(is_in_flight + to, 1, bytes);
    t->copies = memcpy(malloc(sizeof started), &started, sizeof started);
}

void await_copies(thread *t, u32 pending_groups) {
    for (copy **link = &t->copies, *one; (one = *link);) {
        if (one->group + pending_groups >= t->groups) {
            link = &one->next;
            continue;
        }
        *link = one->next;
        memset(is_in_flight + one->to, 0, one->size);
        store(t, SHARED, one->to, one->size, one->bytes);
        free(one);
    }
}
