/* The memory that mps2-an386, mps2-an500 and mps3-an547 all have. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    RAM (rw)   : ORIGIN = 0x20000000, LENGTH = 512K
}
ENTRY(board_reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : { board_data = .; *(.data*) . = ALIGN(4); board_zeros = .; } > RAM AT > FLASH
    .bss : { *(.bss*) . = ALIGN(4); board_stack_limit = .; } > RAM
    board_data_source = LOADADDR(.data);
    board_stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
