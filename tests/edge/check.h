#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

/* Needs an `error` in scope. */
#define REFUSED(call, status, words) CHECK((call) == (status) && strstr(error.message, words))
