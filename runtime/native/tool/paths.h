/* Paths in UTF-8 on every system. Windows's own `argv` and `fopen` know only the characters of one code page. */
#ifndef KILN_PATHS_H
#define KILN_PATHS_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <direct.h>
#include <windows.h>

#include <shellapi.h>

enum { LONGEST_WIDE_PATH = 32768 };

/* It is empty, and so names no file, if `text` is too long. */
static inline const wchar_t *widened(const char *text, wchar_t *wide, int room) {
    return MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, room) ? wide : L"";
}

static inline FILE *open_file(const char *path, bool is_written) {
    wchar_t wide[LONGEST_WIDE_PATH];
    return _wfopen(widened(path, wide, LONGEST_WIDE_PATH), is_written ? L"wb" : L"rb");
}

static inline void make_folder(const char *path) {
    wchar_t wide[LONGEST_WIDE_PATH];
    _wmkdir(widened(path, wide, LONGEST_WIDE_PATH));
}

static inline bool is_separator(char letter) { return letter == '/' || letter == '\\'; }

/* In place of `argv`, for the life of the process. Null when memory runs out. */
static inline char **command_line(char **words) {
    int count;
    wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), &count);
    words = wide ? calloc((size_t)count + 1, sizeof *words) : NULL;
    for (int i = 0; words && i < count; i++) {
        int size = WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, NULL, 0, NULL, NULL);
        if (!(words[i] = malloc((size_t)size))) return NULL;
        WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, words[i], size, NULL, NULL);
    }
    return words;
}
#else
#include <sys/stat.h>

static inline FILE *open_file(const char *path, bool is_written) { return fopen(path, is_written ? "wb" : "rb"); }
static inline void make_folder(const char *path) { mkdir(path, 0777); }
static inline bool is_separator(char letter) { return letter == '/'; }
static inline char **command_line(char **words) { return words; }
#endif

#endif
