"""The examples that download a model, run as a user would."""

import os
import sys
from pathlib import Path

import pytest
from devices import call

pytestmark = pytest.mark.long
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_generation_answers_the_question():
    pytest.importorskip("transformers")
    zoo = Path(os.environ.get("TENSORKILN_ZOO") or pytest.skip("needs the zoo, in TENSORKILN_ZOO"))
    model, question = zoo / "smollm2_decode" / "model.onnx", "What is the capital of France?"
    assert "Paris" in call(sys.executable, EXAMPLES / "generate_text.py", model, question, "--tokens", 20)


def test_search_ranks_by_meaning():
    pytest.importorskip("transformers")
    best, *_ = call(sys.executable, EXAMPLES / "search_sentences.py", "How do I get my money back?").splitlines()
    assert "Refunds" in best
