/* Which images this CPU runs, and its floating-point mode. */
#include "internal.h"

/* As ../format.py numbers them. Within a family of sixteen, each includes those before it. */
enum { X86_64 = 1, X86_64_V2, X86_64_V3, X86_64_V4, AARCH64 = 16, AARCH64_DOTPROD, AARCH64_I8MM, ARM = 32, ARMV7 };
/* A CPU may have any of these without the others, so they are flags. bfloat16 counts only where it is fast. */
enum { AVX_VNNI = 0x100, AVX512_VNNI = 0x200, BF16 = 0x400, EXTENSIONS = 0xff00 };
enum { FAMILY_SIZE = 16, CORE_SHIFT = 16 };

#define HAS(bits, wanted) (((bits) & (wanted)) == (wanted))

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

static uint32_t detect_cpu(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 }; /* The operating system must keep the registers too. */
    unsigned basic = 0, structured = 0, more_structured = 0, later = 0, last_leaf = 0, extended = 0;
    unsigned saved, a, b = 0, c, d;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid_count(7, 0, &last_leaf, &structured, &more_structured, &d);
    if (last_leaf >= 1) __get_cpuid_count(7, 1, &later, &b, &c, &d);
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    if (!HAS(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return X86_64;
    if (!HAS(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE)) return X86_64_V2;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!HAS(saved, SAVES_YMM) || !HAS(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !HAS(extended, bit_LZCNT))
        return X86_64_V2;
    unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    uint32_t vnni = HAS(later, 1u << 4) ? AVX_VNNI : 0; /* Older compilers have no name for this bit. */
    if (!HAS(saved, SAVES_ZMM) || !HAS(structured, avx512)) return X86_64_V3 | vnni;
    if (!HAS(more_structured, bit_AVX512VNNI)) return X86_64_V4 | vnni;
    __get_cpuid(0, &a, &b, &c, &d);
    return X86_64_V4 | vnni | AVX512_VNNI | (b == signature_AMD_ebx && HAS(later, 1u << 5) ? BF16 : 0);
}

enum { IEEE_MODE = 0x1f80, STICKY_FLAGS = 0x3f };

uint64_t kiln_enter_float_mode(void) {
    unsigned mode = _mm_getcsr();
    if ((mode & ~STICKY_FLAGS) != IEEE_MODE) _mm_setcsr(IEEE_MODE);
    return mode;
}

void kiln_restore_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }

#elif defined(__aarch64__)
/* Arm's own cores go by their part numbers, which have twelve bits. Apple's are tuned alike. */
enum { APPLE_CORE = 0x6100 };

#if defined(__linux__)
#include <sys/auxv.h>

static uint32_t detect_cpu(void) {
    enum { HALF_VECTORS = 3 << 9, ID_REGISTERS = 1 << 11, DOTPROD = 1 << 20, I8MM = 1 << 13, BFLOAT = 1 << 14 };
    enum { MADE_BY_ARM = 0x41, MADE_BY_APPLE = 0x61 };
    unsigned long basic = getauxval(AT_HWCAP), identity = 0;
    if (HAS(basic, ID_REGISTERS)) __asm__("mrs %0, midr_el1" : "=r"(identity));
    uint32_t maker = identity >> 24 & 0xff, core = 0;
    if (maker == MADE_BY_ARM) core = (identity >> 4 & 0xfff) << CORE_SHIFT;
    if (maker == MADE_BY_APPLE) core = APPLE_CORE << CORE_SHIFT;
    if (!HAS(basic, HALF_VECTORS | DOTPROD)) return core | AARCH64;
    unsigned long later = getauxval(AT_HWCAP2);
    if (!HAS(later, I8MM)) return core | AARCH64_DOTPROD;
    return core | AARCH64_I8MM | (HAS(later, BFLOAT) ? BF16 : 0);
}
#elif defined(__APPLE__)
static uint32_t detect_cpu(void) { /* Every Mac has the dot product. */
    if (!kiln_system_number("hw.optional.arm.FEAT_I8MM")) return APPLE_CORE << CORE_SHIFT | AARCH64_DOTPROD;
    return APPLE_CORE << CORE_SHIFT | AARCH64_I8MM | (kiln_system_number("hw.optional.arm.FEAT_BF16") ? BF16 : 0);
}
#else
static uint32_t detect_cpu(void) { return AARCH64; }
#endif

uint64_t kiln_enter_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode) __asm__ volatile("msr fpcr, xzr");
    return mode;
}

void kiln_restore_float_mode(uint64_t mode) {
    if (mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}

#elif defined(__arm__) && defined(__linux__)
#include <sys/auxv.h>

static uint32_t detect_cpu(void) {
    enum { NEON = 1 << 12, VFPV4 = 1 << 16 };
    return HAS(getauxval(AT_HWCAP), NEON | VFPV4) ? ARMV7 : ARM;
}

uint64_t kiln_enter_float_mode(void) {
    uint32_t mode;
    __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
    __asm__ volatile("vmsr fpscr, %0" : : "r"(0));
    return mode;
}

void kiln_restore_float_mode(uint64_t mode) { __asm__ volatile("vmsr fpscr, %0" : : "r"((uint32_t)mode)); }

#else
#error "The Tensorkiln runtime needs x86-64, aarch64, or Linux on armv7."
#endif

/* Remembered, since asking traps to the hypervisor or the kernel. */
uint32_t kiln_this_cpu(void) {
    static _Atomic uint32_t known;
    if (!known) known = detect_cpu();
    return known;
}

bool kiln_cpu_runs(uint32_t cpu) {
    uint8_t needed = (uint8_t)cpu, present = (uint8_t)kiln_this_cpu();
    return needed / FAMILY_SIZE == present / FAMILY_SIZE && needed <= present && HAS(kiln_this_cpu(), cpu & EXTENSIONS);
}

bool kiln_cpu_is_tuned_for(uint32_t cpu) { return cpu >> CORE_SHIFT && (cpu | BF16) == (kiln_this_cpu() | BF16); }

const char *kiln_cpu_name(uint32_t cpu) {
    switch ((uint16_t)cpu) {
    case X86_64: return "x86-64 without SSE4.2";
    case X86_64_V2: return "x86-64-v2";
    case X86_64_V3: return "x86-64-v3";
    case X86_64_V3 | AVX_VNNI: return "x86-64-v3-vnni";
    case X86_64_V4:
    case X86_64_V4 | AVX_VNNI: return "x86-64-v4";
    case X86_64_V4 | AVX512_VNNI:
    case X86_64_V4 | AVX512_VNNI | AVX_VNNI: return "x86-64-v4-vnni";
    case X86_64_V4 | AVX512_VNNI | BF16:
    case X86_64_V4 | AVX512_VNNI | AVX_VNNI | BF16: return "znver4";
    case AARCH64: return "aarch64";
    case AARCH64_DOTPROD: return "aarch64 with dotprod";
    case AARCH64_I8MM: return "aarch64 with i8mm";
    case AARCH64_I8MM | BF16: return "aarch64 with i8mm and bf16";
    case ARM: return "32-bit Arm without NEON and VFPv4";
    case ARMV7: return "armv7";
    default: return "a CPU that this runtime does not know";
    }
}
