"""The files of a Hugging Face model, in a folder or on the Hub."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from modelport.runtime.core.errors import InputError, first_line

STOCK_PREFIX = "transformers:"  # Before a model's name, it chooses transformers' classes over the model's own code.


class UnreachableFile(InputError):
    """The model may have the file: the Hub cannot be asked, and its cache does not say."""


class CommitFolder(str):
    """The cache's folder for one commit of a repository. A file that is not in it may still be in the repository."""

    repository: str


def find_file(name: str, file: str) -> Path | None:
    """A file of the model that has this name or folder, or None if it has no such file. Raises UnreachableFile."""
    if (path := Path(name, file)).is_file():
        return path
    if Path(name).is_dir() and not isinstance(name, CommitFolder):
        return None
    from huggingface_hub import errors, hf_hub_download

    repository, commit = (name.repository, Path(name).name) if isinstance(name, CommitFolder) else (name, None)
    try:
        return Path(hf_hub_download(repository, file, revision=commit))
    except (errors.RemoteEntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None  # Loading the model says what is wrong with its name.
    except OSError as error:
        # A mirror answers a plain 404, without the header by which the client knows a missing file.
        is_missing = isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404
        if is_missing or _is_known_absent(repository, commit, file):
            return None
        raise UnreachableFile(
            f"Cannot tell whether {repository} has the file {file}, which would change its answers: it is not cached, "
            f"and the Hub cannot be asked ({type(error).__name__}). Run once with the Hub in reach and without "
            "HF_HUB_OFFLINE, or name a folder that has all of the model's files."
        ) from error


def _is_known_absent(repository: str, commit: str | None, file: str) -> bool:
    """The cache notes each file that was asked for in vain, and the listing of each snapshot that was downloaded."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    if try_to_load_from_cache(repository, file, revision=commit) is not None:
        return True
    try:
        return all(each.path != file for each in get_cached_repo_tree(repository, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return False


def file_at_hand(name: str, file: str) -> Path | None:
    """For a file whose absence cannot pass unnoticed."""
    try:
        return find_file(name, file)
    except UnreachableFile:
        return None


def read_json(path: Path | None, kind: type = dict) -> Any:
    """Empty if there is no file."""
    try:
        data = json.loads(path.read_bytes()) if path else kind()
    except ValueError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Copy it again.") from None
    if not isinstance(data, kind):
        raise InputError(f"{path} is damaged: it holds no {kind.__name__}. Copy it again.")
    return data


def refuse_own_code(name: str, files: Iterable[str]) -> None:
    """transformers would load its own class of that name instead, which may fit the weights and answer otherwise."""
    for file in files:
        settings = read_json(file_at_hand(name, file))
        if key := next((key for key in ("auto_map", "custom_pipelines") if settings.get(key)), None):
            raise InputError(
                f'{name} brings code of its own ("{key}" in {file}), and modelport never runs that. Load it with '
                f"trust_remote_code=True in a model file. If you call it without that code, write {STOCK_PREFIX}{name}."
            )
