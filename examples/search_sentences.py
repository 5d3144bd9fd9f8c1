"""Find the sentences that are nearest in meaning to a query, with MiniLM.

    pip install . transformers
    python examples/search_sentences.py "How do I get my money back?" [--file one_sentence_a_line.txt]

The model is downloaded and compiled in the first run; later ones find both in their caches.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import tensorkiln
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH, MOST_TOKENS = 32, 256
SAMPLE = [
    "Parcels leave our warehouse within two working days.",
    "Refunds reach your card a week after we receive the item.",
    "You can reset your password from the sign-in page.",
    "The battery lasts ten hours on one charge.",
    "Our shops are closed on public holidays.",
]


def embed(model: tensorkiln.Model, tokenizer: PreTrainedTokenizerBase, sentences: list[str]) -> np.ndarray:
    """A unit vector for each: the mean over its tokens. Any number and length of them takes the same compilation."""
    feeds = dict(tokenizer(sentences, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="np"))
    sums = (model.run(feeds)["last_hidden_state"] * feeds["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("--file", type=Path, help="the sentences to search; by default a few built-in ones")
    args = parser.parse_args()
    sentences = [line for line in args.file.read_text("utf-8").splitlines() if line.strip()] if args.file else SAMPLE

    model = tensorkiln.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)

    texts = [args.query, *sentences]
    query, *vectors = np.vstack([embed(model, tokenizer, texts[n : n + BATCH]) for n in range(0, len(texts), BATCH)])
    for score, sentence in sorted(zip((x @ query for x in vectors), sentences, strict=True), reverse=True)[:3]:
        print(f"{score:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
