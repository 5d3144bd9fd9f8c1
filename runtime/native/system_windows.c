/* What the runtime needs from Windows. */
#include "internal.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

/* A path is UTF-8, or if it cannot be, in the system's code page. */
static HANDLE open_for_reading(const char *path) {
    UINT page = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0) ? CP_UTF8 : CP_ACP;
    int length = MultiByteToWideChar(page, 0, path, -1, NULL, 0);
    wchar_t *wide = calloc((size_t)length + 1, sizeof *wide);
    if (!wide) return errno = ENOMEM, INVALID_HANDLE_VALUE;
    MultiByteToWideChar(page, 0, path, -1, wide, length);
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_DELETE;
    HANDLE file = CreateFileW(wide, GENERIC_READ, sharing, NULL, OPEN_EXISTING, FILE_FLAG_SEQUENTIAL_SCAN, NULL);
    DWORD cause = GetLastError();
    DWORD attributes = GetFileAttributesW(wide);
    free(wide);
    if (attributes != INVALID_FILE_ATTRIBUTES && (attributes & FILE_ATTRIBUTE_DIRECTORY)) errno = EINVAL;
    else errno = cause == ERROR_ACCESS_DENIED || cause == ERROR_SHARING_VIOLATION ? EACCES : ENOENT;
    return file;
}

static kiln_mapping read_whole(HANDLE file) {
    enum { LARGEST_READ = 1 << 24 };
    LARGE_INTEGER size;
    if (!GetFileSizeEx(file, &size) || !size.QuadPart) return errno = EINVAL, (kiln_mapping){0};
    kiln_mapping copy = kiln_map_memory((size_t)size.QuadPart);
    DWORD count;
    for (size_t done = 0; done < copy.size; done += count) {
        DWORD wanted = copy.size - done < LARGEST_READ ? (DWORD)(copy.size - done) : LARGEST_READ;
        if (ReadFile(file, (char *)copy.start + done, wanted, &count, NULL) && count) continue;
        kiln_unmap(copy);
        return errno = EIO, (kiln_mapping){0};
    }
    return copy;
}

/* A copy, since Windows lets nobody replace a file that is mapped. */
kiln_mapping kiln_map_file(const char *path) {
    HANDLE file = open_for_reading(path);
    if (file == INVALID_HANDLE_VALUE) return (kiln_mapping){0};
    kiln_mapping copy = read_whole(file);
    CloseHandle(file);
    return copy;
}

kiln_mapping kiln_map_memory(size_t size) {
    void *start = VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!start) errno = ENOMEM;
    return (kiln_mapping){start, start ? size : 0};
}

kiln_mapping kiln_map_code(const void *code, size_t size) {
    kiln_mapping mapping = kiln_map_memory(size);
    if (!mapping.start) return mapping;
    memcpy(mapping.start, code, size);
    DWORD former;
    if (VirtualProtect(mapping.start, size, PAGE_EXECUTE_READ, &former)) {
        FlushInstructionCache(GetCurrentProcess(), mapping.start, size);
        return mapping;
    }
    kiln_unmap(mapping);
    return errno = EACCES, (kiln_mapping){0};
}

void kiln_unmap(kiln_mapping mapping) {
    if (mapping.start) VirtualFree(mapping.start, 0, MEM_RELEASE);
}

/* Its heap gives large blocks back of itself. */
void kiln_discard(void *start, size_t size) {
    (void)start;
    (void)size;
}

/* The cores of the fastest class that the process may use. With several groups of CPUs, it has no mask. */
int kiln_core_count(void) {
    DWORD_PTR allowed = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    DWORD size = 0;
    GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &size);
    char *records = malloc(size);
    if (!records || !GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &size)) size = 0;
    int cores = 0, fastest = 0;
    for (DWORD at = 0; at < size;) {
        const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *record = (void *)(records + at);
        at += record->Size;
        if (allowed != all && !(record->Processor.GroupMask[0].Mask & allowed)) continue;
        int class = ((const BYTE *)&record->Processor)[1]; /* EfficiencyClass, which older headers do not name. */
        if (class > fastest) cores = 0;
        if (class < fastest) continue;
        fastest = class;
        cores++;
    }
    free(records);
    return cores > 0 ? cores : 1;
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

_Static_assert(sizeof(native_monitor) <= sizeof(kiln_monitor), "a monitor has room for this system's");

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
