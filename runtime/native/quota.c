/* The CPU quota of Linux's control groups. A container sees all the host's CPUs, but a thread for each would spend
 * its quota early in every period and then stand still. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { LONGEST_PATH = 1024 };

/* The number in the given column of a file of one line. What is missing, and the word "max", give 0. */
static long long read_number(const char *folder, const char *name, int column) {
    char path[2 * LONGEST_PATH + 32], line[64] = "", *at = line;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    bool is_read = fgets(line, sizeof line, file);
    fclose(file);
    if (column) at += strcspn(line, " ");
    return is_read ? strtoll(at, NULL, 10) : 0;
}

/* A limit on any group above counts too. In a container the group's own folder may be mounted at the top. */
static int tightest(int cpus, const char *root, const char *group, bool is_unified) {
    char folder[2 * LONGEST_PATH];
    snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, is_unified ? "" : "/cpu");
    char *below = folder + strlen(folder);
    snprintf(below, sizeof folder - strlen(folder), "%s", group);
    for (char *end = below + strlen(below); end; end = strrchr(below, '/')) {
        *end = 0;
        long long quota = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
        if (quota <= 0) continue;
        long long period = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_period_us", is_unified);
        if (period > 0 && (quota - 1) / period < cpus) cpus = (int)((quota - 1) / period + 1);
    }
    return cpus;
}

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
