"""A tiny language model's folder, as onnxruntime-genai's builder lays it out. A token is a letter."""

import json
import string

import onnx
from decoders import grouped_decoder

LETTERS = ["<end>", " ", "\x1b", *string.ascii_lowercase]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }} {{ m.content }} {% endfor %}{{ 'a ' if add_generation_prompt }}"


def write_folder(folder, context=40, ends=()):
    from tokenizers import Tokenizer, decoders, models

    folder.mkdir(exist_ok=True)
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"context_length": context, "eos_token_id": list(ends), "decoder": {"filename": "tiny.onnx"}}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    onnx.save(grouped_decoder(), folder / "tiny.onnx")
    return folder
