#!/bin/sh
# Builds the C example for a Raspberry Pi 4 or 5, and tries it under qemu. Works in the current folder.
# On Debian it needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -eu
here=$(dirname "$0")
[ -f model.onnx ] || tensorkiln demo -o model.onnx >/dev/null

tensorkiln compile model.onnx -o model.kiln --target cortex-a72 --target cortex-a76
tensorkiln runtime -o kiln
aarch64-linux-gnu-gcc -O2 -pthread -static -DKILN_NO_GPU -I kiln \
    "$here/../c_program/classify.c" kiln/kiln.c -o classify
# A real device needs just these two files.
qemu-aarch64 -cpu cortex-a72 ./classify model.kiln
