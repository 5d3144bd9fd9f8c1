/* What the runtime needs from the operating system and the CPU. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

static kiln_mapping map(size_t size, int protection, int flags, int file) {
    void *start = mmap(NULL, size, protection, flags, file, 0);
    return start == MAP_FAILED ? (kiln_mapping){0} : (kiln_mapping){start, size};
}

kiln_mapping kiln_map_file(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return (kiln_mapping){0};
    struct stat facts;
    kiln_mapping mapping = fstat(file, &facts) ? (kiln_mapping){0} : map(facts.st_size, PROT_READ, MAP_SHARED, file);
    close(file);
    return mapping;
}

kiln_mapping kiln_map_memory(size_t size) {
    enum { HUGE_PAGE = 2 << 20 };
    bool huge = size >= HUGE_PAGE / 2;
    if (huge) size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    kiln_mapping mapping = map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
#ifdef MADV_HUGEPAGE
    if (huge && mapping.start) madvise(mapping.start, size, MADV_HUGEPAGE);
#endif
    return mapping;
}

kiln_mapping kiln_map_code(const void *code, size_t size) {
    kiln_mapping mapping = kiln_map_memory(size);
    if (!mapping.start) return mapping;
    memcpy(mapping.start, code, size);
    __builtin___clear_cache((char *)mapping.start, (char *)mapping.start + size);
    if (!mprotect(mapping.start, mapping.size, PROT_READ | PROT_EXEC)) return mapping;
    kiln_unmap(mapping);
    return (kiln_mapping){0};
}

void kiln_unmap(kiln_mapping mapping) {
    if (mapping.start) munmap(mapping.start, mapping.size);
}

int kiln_cpu_count(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (int)online : 1;
}

int64_t kiln_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static kiln_cpu x86_level(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 }; /* The operating system must keep the registers too. */
    unsigned basic = 0, structured = 0, extended = 0, saved, a, b, c, d;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid_count(7, 0, &a, &structured, &c, &d);
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    if (!has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return 0;
    if (!has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE)) return KILN_X86_64_V2;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, SAVES_YMM) || !has(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !has(extended, bit_LZCNT))
        return KILN_X86_64_V2;
    unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return has(saved, SAVES_ZMM) && has(structured, avx512) ? KILN_X86_64_V4 : KILN_X86_64_V3;
}

bool kiln_cpu_runs(kiln_cpu cpu) { return cpu <= x86_level(); }

enum { IEEE_MODE = 0x1f80, STICKY_FLAGS = 0x3f };

uint64_t kiln_enter_float_mode(void) {
    unsigned mode = _mm_getcsr();
    if ((mode & ~STICKY_FLAGS) != IEEE_MODE) _mm_setcsr(IEEE_MODE);
    return mode;
}

void kiln_restore_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }

#elif defined(__aarch64__)
bool kiln_cpu_runs(kiln_cpu cpu) { return cpu == KILN_AARCH64; }

uint64_t kiln_enter_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode) __asm__ volatile("msr fpcr, xzr");
    return mode;
}

void kiln_restore_float_mode(uint64_t mode) {
    if (mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}

#else
#error "The Tensorkiln runtime needs an x86-64 or aarch64 CPU."
#endif
