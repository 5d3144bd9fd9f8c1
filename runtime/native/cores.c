/* How many threads are worth having, by Linux's files. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { LONGEST_PATH = 1024 };

/* The number in the given column of a file of one line. The word "max" gives 0. */
static long long read_number(const char *folder, const char *name, int column, int if_missing) {
    char path[2 * LONGEST_PATH + 32], line[64] = "", *at = line;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (!file) return if_missing;
    bool is_read = fgets(line, sizeof line, file);
    fclose(file);
    if (column) at += strcspn(line, " ");
    return is_read ? strtoll(at, NULL, 10) : if_missing;
}

/* A limit on any group above counts too. In a container the group's own folder may be mounted at the top. */
static int tightest(int cpus, const char *root, const char *group, bool is_unified) {
    char folder[2 * LONGEST_PATH];
    snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, is_unified ? "" : "/cpu");
    char *below = folder + strlen(folder);
    snprintf(below, sizeof folder - strlen(folder), "%s", group);
    for (char *end = below + strlen(below); end; end = strrchr(below, '/')) {
        *end = 0;
        long long quota = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us", 0, 0);
        if (quota <= 0) continue;
        long long period = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_period_us", is_unified, 0);
        if (period > 0 && (quota - 1) / period < cpus) cpus = (int)((quota - 1) / period + 1);
    }
    return cpus;
}

/* A container sees all the host's CPUs, but a thread for each would spend its quota early in every period and then
 * stand still. */
int kiln_cpu_quota(const char *root) {
    char line[LONGEST_PATH];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "r");
    int cpus = INT_MAX;
    while (groups && fgets(line, sizeof line, groups)) { /* number:controllers:path */
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group) continue;
        bool is_unified = group == controllers + 1;
        *controllers = *group = ',';
        char *cpu = strstr(controllers, ",cpu,");
        if (is_unified || (cpu && cpu < group)) cpus = tightest(cpus, root, group + 1, is_unified);
    }
    if (groups) fclose(groups);
    return cpus;
}

/* Whether a file such as "0-3,8" lists `cpu`. */
static bool is_listed(const char *path, int cpu) {
    FILE *file = fopen(path, "r");
    bool is_found = false;
    for (int first, last; file && !is_found && fscanf(file, "%d", &first) == 1; fgetc(file)) {
        if (fscanf(file, "-%d", &last) != 1) last = first;
        is_found = first <= cpu && cpu <= last;
    }
    if (file) fclose(file);
    return is_found;
}

/* A second thread on a core adds no arithmetic, and every loop would wait for the items on a slow core. */
int kiln_performance_cores(const char *root, const bool is_allowed[KILN_MAX_CPUS]) {
    enum { FULL_CAPACITY = 1024, ATOM_CAPACITY = 1 };
    short capacities[KILN_MAX_CPUS] = {0}; /* Of each core, by the first of its CPUs. */
    char folder[LONGEST_PATH], atoms[LONGEST_PATH];
    snprintf(atoms, sizeof atoms, "%s/sys/devices/cpu_atom/cpus", root);
    int fastest = 0;
    for (int cpu = 0; cpu < KILN_MAX_CPUS; cpu++) {
        if (!is_allowed[cpu]) continue;
        snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%d", root, cpu);
        long long core = read_number(folder, "topology/thread_siblings_list", 0, cpu);
        long long capacity = is_listed(atoms, cpu) ? ATOM_CAPACITY : read_number(folder, "cpu_capacity", 0, 0);
        if (capacity < 1 || capacity > FULL_CAPACITY) capacity = FULL_CAPACITY;
        capacities[core >= 0 && core < KILN_MAX_CPUS ? core : cpu] = (short)capacity;
        if (capacity > fastest) fastest = (int)capacity;
    }
    int cores = 0;
    for (int core = 0; core < KILN_MAX_CPUS; core++)
        if (2 * capacities[core] > fastest) cores++;
    return cores > 0 ? cores : 1;
}
