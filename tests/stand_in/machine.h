/* What a translated kernel sees of the simulated GPU. Every register holds its bits in a uint64_t. */
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

/* None of these addresses is mapped, so the host cannot touch the GPU's memory and live. */
#define GLOBAL_BASE (1ull << 54)
#define SHARED_BASE ((1ull << 53) + (1 << 24)) /* So that a generic address, cut to 32 bits, is no shared one. */
#define LOCAL_BASE (1ull << 52)

enum space { GENERIC, GLOBAL, SHARED, LOCAL };
enum stop { EXITED, AT_BARRIER, AT_COLLECTIVE };
enum { WARP = 32, OFFER_WORDS = 6 };

/* A lane leaves an `offer` before a shuffle, an ldmatrix or an mma, and finds all 32 in `seen` when it resumes. */
typedef struct thread {
    u64 *registers;
    u8 *local;
    const u64 *parameters;
    u32 tid, ctaid, resume, offer[OFFER_WORDS];
    u32 (*seen)[OFFER_WORDS];
    struct copy *copies; /* Those of its cp.async that have not been waited for, and how many groups it has committed. */
    u32 groups;
} thread;

typedef struct kernel {
    enum stop (*run)(thread *);
    u32 registers, shared_bytes, local_bytes, parameters, most_threads;
} kernel;

void *to_read(thread *t, enum space space, u64 address, u32 bytes);
void *to_update(thread *t, enum space space, u64 address, u32 bytes); /* Atomically. */
void store(thread *t, enum space space, u64 address, u32 bytes, const void *value);
void mma(thread *t, char type, int words, f32 sums[4]);
void mma_bytes(thread *t, int a_is_signed, int b_is_signed, u32 sums[4]);
void mma_bytes_of_turing(thread *t, int a_is_signed, int b_is_signed, u32 sums[2]);
void load_matrices(thread *t, int count, int transposes, u32 fragments[4]);
void start_copy(thread *t, u64 to, u64 from, u32 bytes, u32 source_bytes);
void await_copies(thread *t, u32 pending_groups);
f32 from_half(u16 bits);
u16 to_half(f32 x);
u16 to_bfloat(f32 x);
f32 narrowed(f64 x, char mode);
f32 flushed(f32 x);
u32 permuted(u32 a, u32 b, u32 selectors);

#define AS_f32(bits) ((union { u32 u; f32 f; }){.u = (u32)(bits)}.f)
#define AS_f64(bits) ((union { u64 u; f64 f; }){.u = (bits)}.f)
#define OF_f32(value) ((union { u32 u; f32 f; }){.f = (value)}.u)
#define OF_f64(value) ((union { u64 u; f64 f; }){.f = (value)}.u)
