/* Names the word in each clip of clips.bin. On a real board, the spectrograms would come from a microphone. */
#include "board.h"
#include "spotter.h"

enum { MOST_CLIPS = 8 };
static const char *const WORDS[SPOTTER_OUT_SCORES_ELEMENTS] = {"up", "down", "level"};

static uint8_t arena[SPOTTER_ARENA_BYTES];
static float clips[MOST_CLIPS][SPOTTER_IN_SPECTROGRAM_ELEMENTS], scores[SPOTTER_OUT_SCORES_ELEMENTS];

int main(void) {
    size_t count = board_read("clips.bin", clips, sizeof clips) / sizeof *clips;
    for (size_t clip = 0; clip < count; clip++) {
        static spotter_error error;
        board_ticks();
        if (spotter_run(clips[clip], scores, arena, sizeof arena, &error)) {
            board_print(error.message);
            return 1;
        }
        uint32_t ticks = board_ticks();

        int best = 0;
        for (int word = 0; word < SPOTTER_OUT_SCORES_ELEMENTS; word++) best = scores[word] > scores[best] ? word : best;
        board_print("heard ");
        board_print(WORDS[best]);
        board_print(" in ");
        board_print_number(ticks);
        board_print(" ticks\n");
    }
    return 0;
}
