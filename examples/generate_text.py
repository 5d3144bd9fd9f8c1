"""Chat with SmolLM2, printing tokens as they come.

    pip install '.[zoo]'
    python benchmarks/zoo.py zoo smollm2_decode    # exports the model to ONNX
    python examples/generate_text.py zoo/smollm2_decode/model.onnx "Why is the sky blue?"

One compilation serves the whole prompt at once, and then each new token.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np
import tensorkiln
from transformers import AutoTokenizer, TextStreamer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def greedy_tokens(session: tensorkiln.InferenceSession, prompt: list[int]) -> Iterator[int]:
    """The outputs are the logits, and then the key/value cache in the order of its inputs."""
    past = [port for port in session.get_inputs() if port.name.startswith("past")]
    cache = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in past]
    new = prompt
    while True:
        feeds = {port.name: tensor for port, tensor in zip(past, cache, strict=True)}
        mask = np.ones((1, cache[0].shape[2] + len(new)), np.int64)
        logits, *cache = session.run(None, {"input_ids": [new], "attention_mask": mask, **feeds})
        new = [int(logits[0, -1].argmax())]
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a .onnx or a .kiln")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    args = parser.parse_args()
    tokenizer, session = AutoTokenizer.from_pretrained(REPOSITORY), tensorkiln.InferenceSession(args.model)

    chat = [{"role": "user", "content": args.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    tokens, printer = greedy_tokens(session, prompt), TextStreamer(tokenizer)
    start, count = time.perf_counter(), 0
    for token in islice(takewhile(lambda token: token != tokenizer.eos_token_id, tokens), args.tokens):
        printer.put(np.array([token]))
        count += 1
    printer.end()
    print(f"{count / (time.perf_counter() - start):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
