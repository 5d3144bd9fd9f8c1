/* The contract between generated code and the runtime; ../abi.py is its other half.
 * Saved models depend on all of it: fields and functions may be appended, never changed. */
#ifndef KILN_ABI_H
#define KILN_ABI_H

#include <stdatomic.h>

#include "kiln.h"

/* An integer or an address. */
typedef int64_t kiln_word;
#define KILN_WORD(pointer) ((kiln_word)(uintptr_t)(pointer))
#define KILN_POINTER(word) ((void *)(uintptr_t)(word))

#ifdef __x86_64__
#define KILN_ABI __attribute__((sysv_abi))
#else
#define KILN_ABI
#endif

/* The state of a run that generated code can see. */
typedef struct kiln_call {
    kiln_word table;
    kiln_word weights;
    kiln_word threads;
    _Atomic kiln_word status;
    _Atomic kiln_word cancelled;
    kiln_word memory_limit; /* In bytes; 0 for none. */
    kiln_word random_seed;
    kiln_word random_counter;
    kiln_word device; /* The context's state on a GPU, which only the runtime reads. */
} kiln_call;

/* Zeros in a new stream. Of each pair, a run reads the one at `runs % 2` and writes the other. The runtime counts
 * the runs that succeed, and lowers the present `length` to truncate the stream. */
typedef struct kiln_stream_header {
    kiln_word runs;
    kiln_word length[2];
    kiln_word can_truncate[2];
} kiln_stream_header;

/* The whole model. `inputs` and `outputs` are arrays of kiln_value; the result is in `status`. */
typedef KILN_ABI void kiln_entry(kiln_call *call, kiln_word inputs, kiln_word outputs);

/* Items [begin, end) of a parallel loop. No two tasks run at once with the same `worker`, which is
 * below both the threads of the call and the items of the loop. */
typedef KILN_ABI void kiln_task(kiln_call *call, kiln_word closure, kiln_word begin, kiln_word end, kiln_word worker);

/* Those that allocate return 0 and set the status when they cannot. */
typedef struct kiln_table {
    /* `cost` estimates one item in cycles, so that small loops stay on the calling thread. */
    KILN_ABI kiln_word (*parallel)(kiln_call *, kiln_word task, kiln_word closure, kiln_word count, kiln_word cost);
    /* Each byte 0x01 in the message stands for the next of the numbers. The first failure wins. */
    KILN_ABI kiln_word (*fail)(kiln_call *, kiln_word status, kiln_word message, kiln_word a, kiln_word b,
                               kiln_word c, kiln_word d);
    KILN_ABI kiln_word (*arena)(kiln_call *, kiln_word bytes);
    /* A block with one reference. Its address is its handle, and handle 0 is ignored. */
    KILN_ABI kiln_word (*allocate)(kiln_call *, kiln_word bytes);
    KILN_ABI kiln_word (*retain)(kiln_call *, kiln_word block);
    KILN_ABI kiln_word (*release)(kiln_call *, kiln_word block);
    /* Describes `output` as the tensor `like`, and returns where its bytes go. */
    KILN_ABI kiln_word (*output)(kiln_call *, kiln_word output, kiln_word like, kiln_word bytes);
    /* `sequence` (0 for an empty one) less `erase` items at `position`, with `item` there if not 0.
     * It takes over the reference `owner`, and returns a block that starts with the new kiln_value. */
    KILN_ABI kiln_word (*splice)(kiln_call *, kiln_word sequence, kiln_word owner, kiln_word position,
                                 kiln_word erase, kiln_word item);
    KILN_ABI kiln_word (*clock)(kiln_call *); /* In nanoseconds. */
    /* One of the operations that gpu.h lists. */
    KILN_ABI kiln_word (*device)(kiln_call *, kiln_word operation, kiln_word a, kiln_word b, kiln_word c);
    /* Inside a model a string is a handle: 0 for an empty one, or the address of two words, which are the offset
     * from there to its bytes and their count. These two copy a value, and all in it, from and to a caller's form. */
    KILN_ABI kiln_word (*import_strings)(kiln_call *, kiln_word input);
    KILN_ABI kiln_word (*export_strings)(kiln_call *, kiln_word output, kiln_word value);
    /* Of an int64, a uint64 or a float64. The first writes under 32 bytes and counts them; the second gives 0 or 1. */
    KILN_ABI kiln_word (*format_number)(kiln_call *, kiln_word text, kiln_word dtype, kiln_word bits);
    KILN_ABI kiln_word (*parse_number)(kiln_call *, kiln_word text, kiln_word length, kiln_word dtype, kiln_word out);
    /* Between the trips of a loop. If the run is to stop, it sets the status and returns 1. */
    KILN_ABI kiln_word (*poll)(kiln_call *);
    /* After a request for memory has failed: `origin` is text that says whom it was for. */
    KILN_ABI kiln_word (*blame)(kiln_call *, kiln_word origin);
    /* The stream's buffer of that number, aligned, with at least `bytes` and all that it held. 0 is the header. */
    KILN_ABI kiln_word (*state)(kiln_call *, kiln_word number, kiln_word bytes);
} kiln_table;

/* The table only grows, so its length is its version. */
enum { KILN_TABLE_VERSION = sizeof(kiln_table) / sizeof(void (*)(void)) };

#endif
