"""The examples that download a model, run as a user would."""

import sys
from pathlib import Path

import pytest
from devices import call

pytestmark = pytest.mark.long
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_search_ranks_by_meaning():
    pytest.importorskip("transformers")
    best, *_ = call(sys.executable, EXAMPLES / "search_sentences.py", "How do I get my money back?").splitlines()
    assert "Refunds" in best
