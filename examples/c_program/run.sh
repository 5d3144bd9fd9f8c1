#!/bin/sh
# Compiles a classifier for this CPU and runs it from C. Works in the current folder.
set -eu
here=$(dirname "$0")
[ -f model.onnx ] || tensorkiln demo -o model.onnx >/dev/null

tensorkiln compile model.onnx -o model.kiln
tensorkiln runtime -o kiln
cc -O2 -pthread -I kiln "$here/classify.c" kiln/kiln.c -ldl -o classify
./classify model.kiln
