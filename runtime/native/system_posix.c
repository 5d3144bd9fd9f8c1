/* What the runtime needs from Linux, Android and macOS. */
#define _GNU_SOURCE
#include "internal.h"

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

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

/* Takes over `file`, which is empty and has no name. */
static kiln_mapping map_code_from(FILE *file, const void *code, size_t size) {
    if (!file) return (kiln_mapping){0};
    bool is_written = fwrite(code, 1, size, file) == size && !fflush(file);
    kiln_mapping mapping = {0};
    if (is_written) mapping = map_pages(size, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(file));
    fclose(file);
    return mapping;
}

static FILE *file_in_memory(void) {
#ifdef SYS_memfd_create
    enum { CLOSE_ON_EXEC = 1 };
    int descriptor = (int)syscall(SYS_memfd_create, "kiln", CLOSE_ON_EXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (descriptor >= 0 && !file) close(descriptor);
    return file;
#else
    return NULL;
#endif
}

kiln_mapping kiln_map_code(const void *code, size_t size) {
    kiln_mapping mapping = kiln_map_memory(size);
    if (!mapping.start) return mapping;
    memcpy(mapping.start, code, size);
    __builtin___clear_cache((char *)mapping.start, (char *)mapping.start + size);
    if (!mprotect(mapping.start, mapping.size, PROT_READ | PROT_EXEC)) return mapping;
    bool is_forbidden = errno == EACCES || errno == EPERM;
    kiln_unmap(mapping);
    if (!is_forbidden) return (kiln_mapping){0};
    /* systemd's MemoryDenyWriteExecute still lets a file be mapped, as a library is. A temporary one is tried first,
     * since a filter of system calls may end a process that asks for the other kind. */
    mapping = map_code_from(tmpfile(), code, size);
    if (!mapping.start) mapping = map_code_from(file_in_memory(), code, size);
    if (!mapping.start) errno = EACCES;
    return mapping;
}

void kiln_discard(void *start, size_t size) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t first = ((uintptr_t)start + page - 1) / page * page;
    uintptr_t end = ((uintptr_t)start + size) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

void kiln_unmap(kiln_mapping mapping) {
    if (mapping.start) munmap(mapping.start, mapping.size);
}

#if defined(__linux__)
/* Reading the topology takes milliseconds on a large machine, so it is done again only if the affinity changes size. */
int kiln_core_count(void) {
    enum { CPUS_SHIFT = 16 };
    static atomic_int known;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    int cpus = CPU_COUNT(&allowed);
    int answer = known;
    if (answer >> CPUS_SHIFT != cpus) {
        bool is_allowed[KILN_MAX_CPUS];
        for (int cpu = 0; cpu < KILN_MAX_CPUS; cpu++) is_allowed[cpu] = cpu < CPU_SETSIZE && CPU_ISSET(cpu, &allowed);
        int cores = kiln_performance_cores("", is_allowed);
        int quota = kiln_cpu_quota("");
        known = answer = cpus << CPUS_SHIFT | (cores < quota ? cores : quota);
    }
    return answer % (1 << CPUS_SHIFT);
}
#elif defined(__APPLE__)
int kiln_system_number(const char *name) {
    int number = 0;
    size_t size = sizeof number;
    return sysctlbyname(name, &number, &size, NULL, 0) ? 0 : number;
}

int kiln_core_count(void) {
    int cores = 0;
    for (int level = 0; level < kiln_system_number("hw.nperflevels"); level++) {
        char key[48], kind[32] = "";
        size_t size = sizeof kind - 1;
        snprintf(key, sizeof key, "hw.perflevel%d.name", level);
        sysctlbyname(key, kind, &size, NULL, 0);
        snprintf(key, sizeof key, "hw.perflevel%d.physicalcpu", level);
        if (level == 0 || (*kind && strcmp(kind, "Efficiency"))) cores += kiln_system_number(key);
    }
    if (!cores) cores = kiln_system_number("hw.physicalcpu");
    return cores > 0 ? cores : 1;
}
#else
int kiln_core_count(void) {
    long cpus = sysconf(_SC_NPROCESSORS_ONLN);
    return cpus > 0 ? (int)cpus : 1;
}
#endif

int64_t kiln_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

typedef struct native_monitor {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} native_monitor;

_Static_assert(sizeof(native_monitor) <= sizeof(kiln_monitor), "a monitor has room for this system's");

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
#endif
