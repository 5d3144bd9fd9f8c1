/* What a program needs of QEMU's MPS2 and MPS3 boards. The host's files and terminal are reached by semihosting. */
#include <stddef.h>
#include <stdint.h>

void board_print(const char *text);
void board_print_number(uint32_t number);

/* Each moves a whole file. Reading returns how many bytes there were. */
size_t board_read(const char *path, void *data, size_t room);
void board_write(const char *path, const void *data, size_t size);

/* Ticks of the core's clock since the last call, up to 2**24. */
uint32_t board_ticks(void);

/* The stack grows down towards this. */
extern uint32_t board_stack_limit[];
