"""Files named hf://owner/repo/path, fetched into Hugging Face's own cache."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..compiler.frontend.reading import read_model, tensors_in
from ..runtime.errors import Error, FileError, ModelError
from ..runtime.format import is_compiled

if TYPE_CHECKING:
    from huggingface_hub import HfUri


class AbsentFileError(FileError):
    """The repository is there, but has no such file."""


def fetch(address: str) -> str:
    """The path of the model, with its external data beside it. A revision follows the repo, as in owner/repo@v2."""
    form = f"{address!r} must be hf://OWNER/REPO/FILE.onnx, or hf://OWNER/REPO@REVISION/FILE.onnx"
    uri = parse_address(address, form)
    if not uri.path_in_repo:
        raise Error(form)
    return download_model(uri, posixpath.normpath(uri.path_in_repo), uri.revision)


def parse_address(address: str, refusal: str) -> HfUri:
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        raise Error("hf:// needs huggingface_hub 1.15 or later; install Tensorkiln with its extra `hub`") from None
    try:
        uri = parse_hf_uri(address)
    except ValueError:
        raise Error(refusal) from None
    if uri.is_bucket or not is_inside(uri.path_in_repo):
        raise Error(refusal)
    return uri


def download_model(uri: HfUri, name: str, revision: str | None) -> str:
    path = download(uri, name, revision)
    if is_compiled(path):
        raise Error(
            f"{name!r} of {uri.id!r} is a .kiln, which is native code; download it yourself if you trust its author"
        )
    entries = (entry for tensor in tensors_in(read_model(path)[0]) for entry in tensor.external_data)
    for location in sorted({str(entry.value) for entry in entries if entry.key == "location"}):
        if not is_inside(location):
            raise ModelError(f"the model's external data {location!r} lies outside its folder")
        download(uri, posixpath.normpath(posixpath.join(posixpath.dirname(name), location)), commit_of(path, name))
    return path


def commit_of(path: str, name: str) -> str:
    """Of a file that was downloaded. Further files come from it, since a branch could move between two downloads."""
    return Path(path).parents[name.count("/")].name


def is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in re.split(r"[/\\]", name)


def download(uri: HfUri, name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    failure = FileError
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
        if try_to_load_from_cache(uri.id, name, repo_type=uri.type, revision=revision) is not None:
            failure = AbsentFileError  # The cache remembers which files the Hub lacked.
    except errors.EntryNotFoundError:
        cause = "it has no such file; models are often under onnx/"
        failure = AbsentFileError
    except Exception as error:  # The errors of its HTTP client have no base class that lasts across versions.
        cause = " ".join(str(error).split())
    raise failure(f"cannot download {name!r} from {uri.id!r}: {cause}")
