"""From a file's bytes to its text."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from charset_normalizer import from_bytes
from charset_normalizer.constant import IANA_SUPPORTED

from .hints import Hints, Unreadable

_SAMPLE_BYTES = 1 << 16
_SAMPLE_WORDS = 32
# Where several code pages spell the same words, Excel's are the likeliest.
_LIKELIEST_PAGES = ["cp1252", *(name for name in IANA_SUPPORTED if name.startswith("cp125")), "mac_roman", "cp850"]
# A byte that is not UTF-8, as `surrogateescape` keeps it.
STRAY_BYTE = re.compile("[\ud800-\udfff]")


def decode(data: bytes, hints: Hints) -> str:
    """Any bytes make sense in some code page, so one is taken only if it spells words that the model knows.

    Otherwise stray bytes are kept, and are an error only in a cell that is used.
    """
    text = data.decode(errors="surrogateescape")
    if hints.encoding or "\0" in text or (STRAY_BYTE.search(text) and not _known_words(text, hints)):
        text = _reread(data, hints) or text
    if "\0" in text:
        raise Unreadable("it is not text, nor an .npz, .npy or .pb file")
    return text.lstrip("\ufeff")


def _reread(data: bytes, hints: Hints) -> str | None:
    guesses = from_bytes(data, threshold=math.inf, language_threshold=math.inf, preemptive_behaviour=False)
    if marked := next((guess for guess in guesses if guess.bom), None):
        return str(marked)
    if hints.encoding:
        return _as_told(data, hints.encoding)
    if b"\0" in data:
        # In the wrong byte order, or from a file that is not text, nothing comes out as ASCII.
        wide = (str(guess) for guess in guesses if guess.encoding.startswith("utf_16"))
        return next((text for text in wide if re.search(r"[\n -~]", text)), None)
    # The guesses leave out the right page for one short file in six, so they only break ties.
    pages = [*_LIKELIEST_PAGES, *(guess.encoding for guess in guesses), *IANA_SUPPORTED]
    return _in_code_page(data, pages, hints)


def _as_told(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise Unreadable(f"--encoding {encoding} is unknown; try utf-8, utf-16, cp1252 or shift_jis") from None
    except UnicodeError as error:
        raise Unreadable(f"it is not {encoding} text: {error}") from None


def _in_code_page(data: bytes, pages: list[str], hints: Hints) -> str | None:
    counts = {}
    for page in dict.fromkeys(pages):
        with suppress(UnicodeError, LookupError):
            counts[page] = _known_words(data.decode(page), hints)
    if not any(counts.values()):
        return None
    page = max(counts, key=counts.__getitem__)
    hints.note(f"it is not UTF-8, and was read as {page}, in which it has words that the model knows")
    return data.decode(page)


def _known_words(text: str, hints: Hints) -> int:
    cells = dict.fromkeys(cell.strip() for cell in re.split(r'[,;|"\t\r\n]', text[:_SAMPLE_BYTES]))
    words = [cell for cell in cells if not cell.isascii() and not STRAY_BYTE.search(cell)]
    return sum(map(hints.is_known, words[:_SAMPLE_WORDS]))
