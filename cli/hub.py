"""Models named hf://owner/repo/file.onnx, fetched into Hugging Face's own cache."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from ..compiler.frontend.reading import read_model, tensors_in
from ..runtime.errors import Error, FileError, ModelError
from .models import is_compiled


def fetch(address: str) -> str:
    """The path of the model, with its external data beside it. A revision follows the repo, as in owner/repo@v2."""
    if not (match := re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)) or not _is_inside(match[3]):
        raise Error(f"{address!r} must be hf://OWNER/REPO/FILE.onnx, or hf://OWNER/REPO@REVISION/FILE.onnx")
    repo, revision, name = match[1], match[2] and unquote(match[2]), posixpath.normpath(match[3])
    path = _download(repo, name, revision)
    if is_compiled(path):
        raise Error(f"{address!r} is a .kiln, which is native code; download it yourself if you trust its author")
    # The cache names the folder by the commit. A branch could move between two downloads.
    commit = Path(path).parents[name.count("/")].name
    entries = (entry for tensor in tensors_in(read_model(path)[0]) for entry in tensor.external_data)
    for location in sorted({str(entry.value) for entry in entries if entry.key == "location"}):
        if not _is_inside(location):
            raise ModelError(f"the model's external data {location!r} lies outside its folder")
        _download(repo, posixpath.normpath(posixpath.join(posixpath.dirname(name), location)), commit)
    return path


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in re.split(r"[/\\]", name)


def _download(repo: str, name: str, revision: str | None) -> str:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise Error("hf:// needs huggingface_hub; install Tensorkiln with its extra `hub`") from None
    try:
        return str(hf_hub_download(repo, name, revision=revision))
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the Hub, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "there is no such repository; if it is private, set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except errors.LocalEntryNotFoundError:
        cause = "the Hub cannot be reached or refused, and the file is not in the cache"
    except errors.EntryNotFoundError:
        cause = "it has no such file; models are often under onnx/"
    except Exception as error:  # The errors of its HTTP client have no base class that lasts across versions.
        cause = " ".join(str(error).split())
    raise FileError(f"cannot download {name!r} from {repo!r}: {cause}")
