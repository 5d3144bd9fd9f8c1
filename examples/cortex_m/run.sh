#!/bin/sh
# Quantizes a keyword spotter, links it for a Cortex-M4, and runs it under QEMU. Works in the current folder.
set -eu
here=$(dirname "$0")
python "$here/make_spotter.py"

tensorkiln quantize float.onnx --input samples.npz --target cortex-m4 -o spotter.onnx
tensorkiln compile spotter.onnx --target cortex-m4 --ram 16K --flash 64K
arm-none-eabi-gcc -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard -O1 -ffreestanding -nostdlib \
    -I . -T "$here/board.ld" "$here/board.c" "$here/spot.c" spotter.o -o spot.elf
qemu-system-arm -M mps2-an386 -nographic -nic none -semihosting -icount shift=0,sleep=off -kernel spot.elf 2>&1
