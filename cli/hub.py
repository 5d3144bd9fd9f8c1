"""Models named hf://owner/repo/file.onnx, fetched into Hugging Face's own cache."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..compiler.frontend.reading import read_model, tensors_in
from ..runtime.errors import Error, FileError, ModelError
from .models import is_compiled

if TYPE_CHECKING:
    from huggingface_hub import HfUri


def fetch(address: str) -> str:
    """The path of the model, with its external data beside it. A revision follows the repo, as in owner/repo@v2."""
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        raise Error("hf:// needs huggingface_hub 1.15 or later; install Tensorkiln with its extra `hub`") from None
    form = f"{address!r} must be hf://OWNER/REPO/FILE.onnx, or hf://OWNER/REPO@REVISION/FILE.onnx"
    try:
        uri = parse_hf_uri(address)
    except ValueError:
        raise Error(form) from None
    if uri.is_bucket or not uri.path_in_repo or not _is_inside(uri.path_in_repo):
        raise Error(form)
    name = posixpath.normpath(uri.path_in_repo)
    path = _download(uri, name, uri.revision)
    if is_compiled(path):
        raise Error(f"{address!r} is a .kiln, which is native code; download it yourself if you trust its author")
    # The cache names the folder by the commit. A branch could move between two downloads.
    commit = Path(path).parents[name.count("/")].name
    entries = (entry for tensor in tensors_in(read_model(path)[0]) for entry in tensor.external_data)
    for location in sorted({str(entry.value) for entry in entries if entry.key == "location"}):
        if not _is_inside(location):
            raise ModelError(f"the model's external data {location!r} lies outside its folder")
        _download(uri, posixpath.normpath(posixpath.join(posixpath.dirname(name), location)), commit)
    return path


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in re.split(r"[/\\]", name)


def _download(uri: HfUri, name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        return str(hf_hub_download(uri.id, name, repo_type=uri.type, revision=revision))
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
    raise FileError(f"cannot download {name!r} from {uri.id!r}: {cause}")
