/* What the runtime needs from the operating system: POSIX first, and then Windows. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>

#include "internal.h"

#ifndef _WIN32
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

static kiln_mapping map_pages(size_t size, int protection, int flags, int file) {
    void *start = mmap(NULL, size, protection, flags, file, 0);
    if (start == MAP_FAILED) return (kiln_mapping){0};
#ifdef MADV_HUGEPAGE
    /* Weights and the arena are streamed in every run, and would not fit the TLB in small pages. */
    if (size >= HUGE_PAGE || file >= 0) madvise(start, size, MADV_HUGEPAGE);
#endif
    return (kiln_mapping){start, size};
}

kiln_mapping kiln_map_file(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return (kiln_mapping){0};
    struct stat facts;
    bool is_file = !fstat(file, &facts) && S_ISREG(facts.st_mode);
    kiln_mapping mapping = is_file ? map_pages((size_t)facts.st_size, PROT_READ, MAP_SHARED, file) : (kiln_mapping){0};
    int cause = is_file ? errno : EINVAL;
    close(file);
    errno = cause;
    return mapping;
}

kiln_mapping kiln_map_memory(size_t size) {
    if (size >= HUGE_PAGE / 2) size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    return map_pages(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

static bool make_executable(kiln_mapping code) {
    __builtin___clear_cache((char *)code.start, (char *)code.start + code.size);
    return !mprotect(code.start, code.size, PROT_READ | PROT_EXEC);
}

void kiln_unmap(kiln_mapping mapping) {
    if (mapping.start) munmap(mapping.start, mapping.size);
}

int kiln_cpu_count(void) {
    long cpus = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    static atomic_int quota;
    if (!quota) quota = kiln_cpu_quota("");
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) cpus = CPU_COUNT(&allowed);
    if (cpus > quota) cpus = quota;
#endif
    return cpus > 0 ? (int)cpus : 1;
}

int64_t kiln_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

typedef struct native_monitor {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} native_monitor;

static native_monitor *native(kiln_monitor *monitor) { return (native_monitor *)monitor->storage; }

void kiln_monitor_init(kiln_monitor *monitor) {
    pthread_mutex_init(&native(monitor)->mutex, NULL);
    pthread_cond_init(&native(monitor)->condition, NULL);
}

void kiln_lock(kiln_monitor *monitor) { pthread_mutex_lock(&native(monitor)->mutex); }
void kiln_unlock(kiln_monitor *monitor) { pthread_mutex_unlock(&native(monitor)->mutex); }
void kiln_wait(kiln_monitor *monitor) { pthread_cond_wait(&native(monitor)->condition, &native(monitor)->mutex); }
void kiln_signal(kiln_monitor *monitor) { pthread_cond_signal(&native(monitor)->condition); }
void kiln_yield(void) { sched_yield(); }
void kiln_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

bool kiln_start_thread(void *(*function)(void *), void *argument) {
    sigset_t all, former;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &former);
    pthread_t thread;
    bool started = !pthread_create(&thread, NULL, function, argument);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    if (started) pthread_detach(thread);
    return started;
}

#else
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* Files and memory are both views of a section, so that one call frees either. */
static kiln_mapping map_view(HANDLE file, uint64_t size, DWORD protection, DWORD access) {
    HANDLE section = size ? CreateFileMappingW(file, NULL, protection, (DWORD)(size >> 32), (DWORD)size, NULL) : NULL;
    void *start = section ? MapViewOfFile(section, access, 0, 0, 0) : NULL;
    if (section) CloseHandle(section);
    if (!start) errno = size ? ENOMEM : EINVAL;
    return (kiln_mapping){start, start ? size : 0};
}

kiln_mapping kiln_map_file(const char *path) {
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_DELETE;
    HANDLE file = CreateFileA(path, GENERIC_READ, sharing, NULL, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
    if (file == INVALID_HANDLE_VALUE) {
        errno = GetLastError() == ERROR_ACCESS_DENIED ? EACCES : ENOENT;
        return (kiln_mapping){0};
    }
    LARGE_INTEGER size;
    kiln_mapping mapping = map_view(file, GetFileSizeEx(file, &size) ? size.QuadPart : 0, PAGE_READONLY, FILE_MAP_READ);
    CloseHandle(file);
    return mapping;
}

/* A view can never gain a right that it was mapped without, so it starts with that of executing and drops it. */
kiln_mapping kiln_map_memory(size_t size) {
    kiln_mapping view = map_view(INVALID_HANDLE_VALUE, size, PAGE_EXECUTE_READWRITE, FILE_MAP_WRITE | FILE_MAP_EXECUTE);
    DWORD former;
    if (view.start) VirtualProtect(view.start, view.size, PAGE_READWRITE, &former);
    return view;
}

static bool make_executable(kiln_mapping code) {
    DWORD former;
    if (!VirtualProtect(code.start, code.size, PAGE_EXECUTE_READ, &former)) return errno = EACCES, false;
    return FlushInstructionCache(GetCurrentProcess(), code.start, code.size);
}

void kiln_unmap(kiln_mapping mapping) {
    if (mapping.start) UnmapViewOfFile(mapping.start);
}

int kiln_cpu_count(void) {
    DWORD_PTR allowed = 0, all;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    return allowed ? __builtin_popcountll(allowed) : (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

int64_t kiln_nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

typedef struct native_monitor {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
} native_monitor;

static native_monitor *native(kiln_monitor *monitor) { return (native_monitor *)monitor->storage; }

void kiln_monitor_init(kiln_monitor *monitor) {
    *native(monitor) = (native_monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT};
}

void kiln_wait(kiln_monitor *monitor) {
    SleepConditionVariableSRW(&native(monitor)->condition, &native(monitor)->lock, INFINITE, 0);
}

void kiln_lock(kiln_monitor *monitor) { AcquireSRWLockExclusive(&native(monitor)->lock); }
void kiln_unlock(kiln_monitor *monitor) { ReleaseSRWLockExclusive(&native(monitor)->lock); }
void kiln_signal(kiln_monitor *monitor) { WakeConditionVariable(&native(monitor)->condition); }
void kiln_yield(void) { SwitchToThread(); }
void kiln_after_fork(void (*in_child)(void)) { (void)in_child; }

bool kiln_start_thread(void *(*function)(void *), void *argument) {
    /* The two types of function differ only in a result that nothing reads. */
    HANDLE thread = CreateThread(NULL, 0, (LPTHREAD_START_ROUTINE)(void (*)(void))function, argument, 0, NULL);
    return thread && CloseHandle(thread);
}
#endif

_Static_assert(sizeof(native_monitor) <= sizeof(kiln_monitor), "a monitor has room for this system's");

kiln_mapping kiln_map_code(const void *code, size_t size) {
    kiln_mapping mapping = kiln_map_memory(size);
    if (!mapping.start) return mapping;
    memcpy(mapping.start, code, size);
    if (make_executable(mapping)) return mapping;
    kiln_unmap(mapping);
    return (kiln_mapping){0};
}
