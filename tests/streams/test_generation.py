"""`tensorkiln.generate` and its command."""

import os
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorkiln
from click.testing import CliRunner
from decoders import decoder, grouped_decoder
from language_folders import LETTERS, write_folder
from support import oracle
from tensorkiln.cli.main import main
from tensorkiln.integrations.generation import decoding
from tensorkiln.integrations.generation.sampling import Sampler


@cache
def _compiled(source):
    return tensorkiln.compile(source, state="auto", last={"logits": 1})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "compile", lambda path, **_: _compiled(path.read_bytes()))
    return write_folder(tmp_path / "model")


def greedy(text, count):
    """By ONNX Runtime, from the whole text each time."""
    ids, empty = [LETTERS.index(letter) for letter in text], np.zeros((1, 2, 0, 16), np.float32)
    for _ in range(count):
        feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        feeds |= {f"past_key_values.0.{part}": empty for part in ("key", "value")}
        ids.append(int(oracle(grouped_decoder(), feeds)[0][0, -1].argmax()))
    return [LETTERS[token] for token in ids[len(text) :]]


def test_greedy_text_from_a_prompt_in_chunks(folder, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK", 4)
    expected = greedy("u hello a ", 12)
    assert list(tensorkiln.generate(folder, "hello", max_tokens=12)) == expected
    assert list(tensorkiln.generate(folder / "tiny.onnx", "u hello a ", max_tokens=12, chat=False)) == expected


def test_it_stops_at_an_end_or_when_the_context_is_full(folder):
    generation = tensorkiln.generate(folder, "hello", max_tokens=None)
    letters = list(generation)
    assert (generation.prompt_length, len(letters), generation.is_complete) == (10, 31, False)
    last = max(letters, key=letters.index)
    generation = tensorkiln.generate(write_folder(folder, ends=[LETTERS.index(last)]), "hello")
    assert list(generation) == letters[: letters.index(last)] and generation.is_complete


def test_a_seed_repeats_the_draws(folder):
    first, again, other = (list(tensorkiln.generate(folder, "hi", temperature=9, top_p=0.9, seed=n)) for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0, 0.3]),
        (1, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (0.5, 1, [1 / 46, 36 / 46, 0, 9 / 46]),
        (1e-320, 1, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(temperature, top_p, expected):
    sampler, logits = Sampler(temperature, top_p, 0), np.float32([np.log(0.1), np.log(0.6), -np.inf, np.log(0.3)])
    counts = Counter(sampler.choose(logits) for _ in range(2000))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert {*counts} == {*np.flatnonzero(expected)}


def test_the_command(folder):
    options = ["--system", "be", "--temperature", "50", "--seed", "0"]
    result = CliRunner().invoke(main, ["generate", str(write_folder(folder, 150)), "-", *options], input="hello")
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "hello"}]
    text = "".join(tensorkiln.generate(folder, messages, temperature=50, seed=0))
    assert "\x1b" in text and result.stdout == text.replace("\x1b", r"\x1b") + "\n"
    assert "context is full" in result.stderr and "Answer: 136 tokens" in result.stderr


def test_refusals(folder):
    def refused(cause, prompt="hi", source=folder, **options):
        with pytest.raises(tensorkiln.Error, match=cause):
            list(tensorkiln.generate(source, prompt, **options))

    refused("has 55 tokens, but the model's context holds 40", "a" * 50)
    refused("prompt is empty", "", chat=False)
    refused("refuses the prompt", 7)
    for name, value in {"temperature": -1, "top_p": 0, "seed": 0.5, "max_tokens": 0}.items():
        refused(f"{name} must be", **{name: value})
    refused("no folder", source=folder / "absent")
    onnx.save(decoder(1), folder / "tiny.onnx")
    refused(r"needs more than tokens: \['probe'\]")
    (folder / "tiny.onnx").unlink()
    refused("has no tiny.onnx")
    (folder / "genai_config.json").write_text("[]")
    refused("cannot read .*genai_config.json")
    (folder / "genai_config.json").unlink()
    refused("neither a config.json")
    (folder / "tokenizer.json").unlink()
    refused("has no tokenizer.json")


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "repository", "prompt"),
    [
        ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "Once upon a time"),
        ("t5", "google-t5/t5-small", "translate English to German: The house is small, but the garden is large."),
    ],
)
def test_greedy_text_is_that_of_transformers(name, repository, prompt):
    pytest.importorskip("torch", reason="needs torch")
    import transformers

    exports = Path(
        os.environ.get("TENSORKILN_OPTIMUM") or pytest.skip("needs Optimum's exports, in TENSORKILN_OPTIMUM")
    )
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    tokens = kind.from_pretrained(repository, dtype="float32").generate(ids, max_new_tokens=64, do_sample=False)[0]
    expected = tokenizer.decode(tokens[1 if name == "t5" else ids.shape[1] :], skip_special_tokens=True)
    assert "".join(tensorkiln.generate(exports / name, prompt, max_tokens=64, chat=False)) == expected
