#include "board.h"

#define CPACR (*(volatile uint32_t *)0xE000ED88)
#define SYSTICK ((volatile uint32_t *)0xE000E010)
enum { CONTROL, RELOAD, CURRENT };
enum { MOST_TICKS = 0xFFFFFF, COUNT_THE_CORE_CLOCK = 5, FULL_ACCESS_TO_THE_FPU = 0xF << 20 };
enum { OPEN = 1, CLOSE = 2, PRINT = 4, WRITE = 5, READ = 6, EXIT = 0x20 };
enum { FOR_READING = 1, FOR_WRITING = 5, APPLICATION_EXIT = 0x20026, STATUS_OF_A_FAULT = 70 };

int main(void);
extern uint32_t board_data_source[], board_data[], board_zeros[], board_stack_top[];

static uint32_t ask_host(uint32_t operation, const void *arguments) {
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

void board_print(const char *text) { ask_host(PRINT, text); }

void board_print_number(uint32_t number) {
    if (number >= 10) board_print_number(number / 10);
    board_print((char[]){'0' + number % 10, 0});
}

static size_t move_file(const char *path, uint32_t mode, uint32_t operation, const void *data, size_t size) {
    size_t length = 0;
    while (path[length]) length++;
    uint32_t file = ask_host(OPEN, (uint32_t[]){(uint32_t)path, mode, length});
    size_t left = ask_host(operation, (uint32_t[]){file, (uint32_t)data, size});
    ask_host(CLOSE, &file);
    return size - left;
}

size_t board_read(const char *path, void *data, size_t room) { return move_file(path, FOR_READING, READ, data, room); }

void board_write(const char *path, const void *data, size_t size) { move_file(path, FOR_WRITING, WRITE, data, size); }

uint32_t board_ticks(void) {
    static uint32_t before;
    uint32_t now = SYSTICK[CURRENT], passed = (before - now) & MOST_TICKS;
    before = now;
    return passed;
}

static void leave(uint32_t status) { ask_host(EXIT, (uint32_t[]){APPLICATION_EXIT, status}); }

static void fault(void) {
    board_print("the core faulted\n");
    leave(STATUS_OF_A_FAULT);
}

void board_reset(void) {
    CPACR |= FULL_ACCESS_TO_THE_FPU;
    __asm__ volatile("dsb; isb");
    for (size_t i = 0; board_data + i < board_zeros; i++) board_data[i] = board_data_source[i];
    for (uint32_t *word = board_zeros; word < board_stack_limit; word++) *word = 0;
    SYSTICK[RELOAD] = MOST_TICKS;
    SYSTICK[CONTROL] = COUNT_THE_CORE_CLOCK;
    leave(main());
}

__attribute__((used, section(".vectors"))) static const struct {
    uint32_t *stack;
    void (*reset)(void), (*non_maskable)(void), (*hard_fault)(void);
} vectors = {board_stack_top, board_reset, fault, fault};
