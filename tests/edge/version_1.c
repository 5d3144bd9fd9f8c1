/* An image as version 1 of the format has it, with every number spelt out. Never change this file: it stands for
 * the models that users have saved.
 *
 * From x, it gives the tensor y = 2 * x + w, and a sequence that holds 2 * x. */
typedef long long word;
typedef word service(word *call, word, word, word, word, word, word);

#define REQUEST(number, ...) SIX(((service **)call[0])[number], __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SIX(function, a, b, c, d, e, f, ...) function(call, (word)(a), (word)(b), (word)(c), (word)(d), (word)(e), f)

static void twice(word *call, word closure, word begin, word end, word worker) {
    const word *pointers = (const word *)closure;
    for (word i = begin; i < end && worker < call[2]; i++) ((int *)pointers[1])[i] = 2 * ((const int *)pointers[0])[i];
}

void entry(word *call, word *inputs, word *outputs) {
    if (inputs[0] != 1 || inputs[1] != 6 || inputs[2] != 0 || inputs[3] != 1) return;
    word count = *(const word *)inputs[4], start = REQUEST(8, 0);
    if (count == 1) REQUEST(1, 1, "\1 \1 \1 \1", count, -2, 3, 4);
    if (call[3] || call[4]) return;

    word *pointers = (word *)REQUEST(2, 16), block = REQUEST(3, 4 * count);
    pointers[0] = inputs[5], pointers[1] = block;
    REQUEST(0, twice, pointers, count, 100000);
    REQUEST(5, REQUEST(4, block));

    word like[8] = {1, 6, 0, 1, inputs[4], 0, 0, 0};
    int *y = (int *)REQUEST(6, outputs, like, 4 * count);
    for (word i = 0; i < count; i++) y[i] = ((int *)block)[i] + *(const int *)call[1];

    like[5] = like[7] = block;
    const volatile word *sequence = (const word *)REQUEST(7, 0, 0, 0, 0, like);
    REQUEST(5, block);
    for (int i = 0; i < 8; i++) outputs[8 + i] = sequence[i];
    if (REQUEST(8, 0) < start) REQUEST(1, 1, "the clock ran backwards");
}
