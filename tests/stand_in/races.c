/* Finds two threads of a launch that use one byte with nothing to order them. A barrier orders the threads of a block,
 * and nothing orders blocks. Time is counted in epochs: a new one starts with each block and at each barrier. */

enum access { READ, WRITE, WRITE_OF_WHAT_IS_THERE, ATOMIC };
/* In place of a thread's number. */
enum { SEVERAL = -1, ATOMICS = -2 };

typedef struct touch { u32 epoch; s16 thread; } touch;
typedef struct history { touch read, write; } history;

static u32 epoch, first_epoch_of_block, first_epoch_of_launch;

/* Touches before `since` do not count. */
static int is_unordered(touch earlier, s16 thread, u32 since) {
    if (earlier.epoch < since) return 0;
    return earlier.epoch < first_epoch_of_block || (earlier.epoch == epoch && earlier.thread != thread);
}

/* Another block's touch is kept, since no barrier will put it behind. */
static void note_touch(touch *last, s16 thread, u32 since, s16 crowd) {
    if (is_unordered(*last, thread, since)) last->thread = crowd;
    else *last = (touch){epoch, thread};
}

/* Notes the access, unless it races. Threads may all store the same value, and may all use atomics. */
static int races(history *byte, s16 thread, enum access access, u32 since) {
    int agrees = access == WRITE_OF_WHAT_IS_THERE || (access == ATOMIC && byte->write.thread == ATOMICS);
    if (!agrees && is_unordered(byte->write, thread, since)) return 1;
    if (access != READ && is_unordered(byte->read, thread, since)) return 1;
    if (access == READ) note_touch(&byte->read, thread, since, SEVERAL);
    else if (access == ATOMIC) note_touch(&byte->write, ATOMICS, since, ATOMICS);
    else note_touch(&byte->write, thread, since, SEVERAL);
    return 0;
}
