#!/bin/sh
# Finds speech with Silero VAD, whose silero_vad.onnx is in its package silero-vad. Works in the current folder.
#     ffmpeg -i talk.mp3 -ac 1 -ar 16000 -f f32le - | sh run.sh silero_vad.onnx
set -eu
here=$(dirname "$0")

tensorkiln compile "$1" --state auto -o vad.kiln
tensorkiln runtime -o kiln
cc -O2 -pthread -I kiln "$here/detect_speech.c" kiln/kiln.c -ldl -o detect_speech
./detect_speech vad.kiln
