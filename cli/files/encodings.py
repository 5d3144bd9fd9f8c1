"""From a file's bytes to its text."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress

from .hints import Hints, Unreadable

# UTF-32's first mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What Excel's plain "CSV" is in the larger locales, and its two older kinds.
_CODE_PAGES = "cp1252 cp1250 cp1251 cp1253 cp1254 cp1257 cp932 gbk cp949 cp950 mac_roman cp850".split()  # noqa: SIM905
_SAMPLE_BYTES, _SAMPLE_WORDS = 1 << 16, 32
# A byte that is not UTF-8, as `surrogateescape` keeps it.
STRAY_BYTE = re.compile("[\ud800-\udfff]")


def decode(data: bytes, hints: Hints) -> str:
    """Any bytes make sense in some code page, so one is taken only if it spells words that the model knows.

    Otherwise stray bytes are kept, and are an error only in a cell that is used.
    """
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), hints.encoding or _wide(data))
    try:
        text = data.decode(encoding) if encoding else data.decode(errors="surrogateescape")
    except LookupError:
        raise Unreadable(f"--encoding {encoding} is unknown; try utf-8, utf-16, cp1252 or shift_jis") from None
    except UnicodeError as error:
        raise Unreadable(f"it is not {encoding} text: {error}") from None
    if "\0" in text:
        raise Unreadable("it is not text, nor an .npz, .npy or .pb file")
    if STRAY_BYTE.search(text) and not _known_words(text, hints):
        text = _in_code_page(data, hints) or text
    return text.lstrip("\ufeff")


def _wide(data: bytes) -> str | None:
    """UTF-16 without a mark, in which digits and separators have a zero byte each."""
    sample = data[:_SAMPLE_BYTES]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) * 8 <= len(sample) or min(even, odd) * 4 > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _in_code_page(data: bytes, hints: Hints) -> str | None:
    most, best = 0, None
    for name in _CODE_PAGES:
        with suppress(UnicodeError):
            if (count := _known_words(text := data.decode(name), hints)) > most:
                most, best = count, (name, text)
    if best is None:
        return None
    hints.note(f"it is not UTF-8, and was read as {best[0]}, in which it has words that the model knows")
    return best[1]


def _known_words(text: str, hints: Hints) -> int:
    cells = dict.fromkeys(cell.strip() for cell in re.split(r'[,;|"\t\r\n]', text[:_SAMPLE_BYTES]))
    words = [cell for cell in cells if not cell.isascii() and not STRAY_BYTE.search(cell)]
    return sum(map(hints.is_known, words[:_SAMPLE_WORDS]))
