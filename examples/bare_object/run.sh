#!/bin/sh
# Links a classifier into a program, with no runtime. Works in the current folder.
set -eu
here=$(dirname "$0")
[ -f model.onnx ] || tensorkiln demo -o model.onnx >/dev/null

tensorkiln compile model.onnx --emit object -o classifier.o --dim batch=1
cc -O2 -I . "$here/classify.c" classifier.o -o classify
./classify
