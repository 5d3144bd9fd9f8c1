"""Writes real photographs and sentences for the zoo's models: one set to quantize by, and another to judge by.

    python benchmarks/real_samples.py SAMPLES [PHOTOGRAPHS]

writes SAMPLES/MODEL/{given,unseen}/NN.npz. No photograph or sentence is in both sets. It needs Pillow and transformers.

The photographs are those of Debian's mate-backgrounds, lomiri-wallpapers-16.04 and lomiri-wallpapers-20.04, by the
photographers that each package's copyright file names. The text is Python's own reference manual (the Python Software
Foundation's) and the licences in /usr/share/common-licenses.
"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from transformers import AutoConfig, AutoTokenizer

NORMALISATIONS = {"resnet50": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), "vit_base": (0.5, 0.5)}
SIDE = 224
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def photographs(folder, model, crops=2):
    """Of each photograph the middle square, and then smaller ones at seeded places."""
    mean, deviation = NORMALISATIONS[model]
    paths = [*Path(folder).glob("*.jpg"), *Path(folder).glob("mate/nature/*.jpg")]
    if not paths:
        raise SystemExit(f"{folder} has no photographs; install the Debian packages that {__file__} names")
    random, sets = np.random.default_rng(0), ([], [])
    for number, path in enumerate(sorted(paths)):
        image = Image.open(path)
        image.draft("RGB", (3 * SIDE, 3 * SIDE))
        size = np.array(image.size)
        for crop in range(crops):
            side = size.min() * (random.uniform(0.4, 0.7) if crop else 1)
            corner = (size - side) * (random.uniform(size=2) if crop else 0.5)
            square = image.convert("RGB").resize((SIDE, SIDE), box=(*corner, *(corner + side)))
            pixels = (np.asarray(square) / 255 - mean) / deviation
            sets[number % 2].append({"image": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")})
    return sets


def licences():
    names = ("GPL-3", "Apache-2.0", "MPL-2.0", "GFDL-1.3")
    return " ".join(" ".join(Path("/usr/share/common-licenses", name).read_text().split()) for name in names)


def manual():
    return " ".join((topics["execmodel"] + topics["types"]).split())


def sentences(count=48, tokens=128):
    """Passages of whole sentences for MiniLM, of up to so many tokens."""
    encode = AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2").encode
    passages = []
    for text in (manual(), licences()):
        passages.append("")
        for sentence in re.split(r"(?<=\.) ", text):
            if len(encode(f"{passages[-1]} {sentence}")) <= tokens:
                passages[-1] += f" {sentence}"
            elif len(encode(sentence)) <= tokens:
                passages.append(sentence)
    feeds = []
    for number in np.random.default_rng(0).permutation(len(passages))[: 2 * count]:
        ids = np.array([encode(passages[number])])
        feeds.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    return feeds[::2], feeds[1::2]


def prompts(count=12, tokens=384, scored=192):
    """For SmolLM2, with an empty KV cache: pieces of the licences, and the start of the manual."""
    encode, config = AutoTokenizer.from_pretrained(SMOLLM2).encode, AutoConfig.from_pretrained(SMOLLM2)
    empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
    past = {f"past.{layer}.{kind}": empty for layer in range(config.num_hidden_layers) for kind in ("key", "value")}
    pieces = np.array_split(np.array(encode(licences())), count)
    rows = [*(piece[None, :tokens] for piece in pieces), np.array([encode(manual())[:scored]])]
    feeds = [{"input_ids": ids, "attention_mask": np.ones_like(ids), **past} for ids in rows]
    return feeds[:-1], feeds[-1:]


def main(destination, pictures="/usr/share/backgrounds"):
    models = {name: photographs(pictures, name) for name in NORMALISATIONS}
    for name, sets in (models | {"minilm": sentences(), "smollm2_decode": prompts()}).items():
        for kind, samples in zip(("given", "unseen"), sets, strict=True):
            (folder := Path(destination, name, kind)).mkdir(parents=True, exist_ok=True)
            for number, feeds in enumerate(samples):
                np.savez(folder / f"{number:02}.npz", **feeds)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
