"""Open a device profile from a path or a URL."""

import hashlib
import os
import re
import time
import warnings
from pathlib import Path

import requests
import urllib3
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from modelport.build.system.cache import Cache
from modelport.build.system.staging import staged_file
from modelport.latency.profile import MAX_PROFILE_BYTES, DeviceProfile, read_profile
from modelport.runtime.core.errors import InputError

_ATTEMPTS = 4
_PAUSES = wait_exponential(0.5)
_SILENCE_SECONDS, _ATTEMPT_SECONDS = 10.0, 120.0
_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)


class _Unreachable(InputError):
    pass


def open_profile(location: str | os.PathLike[str], sha256: str | None = None) -> DeviceProfile:
    """A URL may carry its checksum as `#sha256=`."""
    text = os.fspath(location)
    is_url = bool(re.match(r"(?i)https?://", text))
    if is_url:
        text, _, fragment = text.partition("#")
        sha256 = sha256 or fragment.removeprefix("sha256=") or None
    elif re.match(r"\w+://", text):
        raise InputError(f"{text} is neither a path nor an http or https URL.")
    if sha256 is not None and not re.fullmatch("[0-9a-f]{64}", sha256 := sha256.strip().lower()):
        raise InputError(f'The checksum "{sha256}" is not a SHA-256. Give the 64 digits that sha256sum prints.')
    if is_url:
        return _open_url(text, sha256)
    path = Path(text).expanduser()
    if path.is_file():
        _check(path, text, sha256)
    return read_profile(path, text)


def _open_url(url: str, sha256: str | None) -> DeviceProfile:
    """With a checksum, a cached copy is used. Without, it is used only when the server cannot be reached."""
    name, cache = re.sub(r"(?<=//)[^/]*@|\?.*", "", url), Cache()  # Errors do not repeat a password or a token.
    kept = cache.place(f"profile {sha256 or url}") / "profile.json"
    if sha256 and kept.is_file() and _sha256(kept) == sha256:
        return read_profile(kept, name)
    try:
        with staged_file(kept) as staged:
            _download(url, name, staged)
            _check(staged, name, sha256)
            return read_profile(staged, name)
    except _Unreachable as error:
        problem = f"Cannot download {name} in {_ATTEMPTS} attempts: {error}."
        if sha256 or not kept.is_file():
            raise InputError(f"{problem} Check the address, or give a path.") from None
        warnings.warn(f"{problem} Using the copy from an earlier download.", stacklevel=4)
        return read_profile(kept, name)


class _Session(requests.Session):
    def should_strip_auth(self, old_url: str, new_url: str) -> bool:
        """A user name and password in the URL do not go along any redirect."""
        return True


@retry(retry=retry_if_exception_type(_Unreachable), stop=stop_after_attempt(_ATTEMPTS), wait=_PAUSES, reraise=True)
def _download(url: str, name: str, target: Path) -> None:
    deadline = time.monotonic() + _ATTEMPT_SECONDS
    try:
        with _Session().get(url, stream=True, timeout=_SILENCE_SECONDS) as answer, target.open("wb") as file:
            problem = f"the server answers {answer.status_code} {answer.reason}"
            if answer.status_code in _WORTH_RETRYING:
                raise _Unreachable(problem)
            if not answer.ok:
                raise InputError(f"Cannot download {name}: {problem}. Check the address.")
            while file.write(answer.raw.read1(1 << 16, decode_content=True)):
                if file.tell() > MAX_PROFILE_BYTES:
                    raise InputError(f"{name} is over the limit of {MAX_PROFILE_BYTES >> 20} MiB for a device profile.")
                if time.monotonic() > deadline:
                    raise _Unreachable(f"it takes over {_ATTEMPT_SECONDS:.0f} s")
    except requests.exceptions.InvalidURL:
        raise InputError(f"{name} is not a valid URL. Check the address.") from None
    except requests.RequestException as error:  # Its own text has the URL's query, which may hold a token.
        raise _Unreachable(f"it cannot be reached ({type(error).__name__})") from None
    except urllib3.exceptions.HTTPError:
        raise _Unreachable("the download was cut short") from None


def _check(path: Path, name: str, sha256: str | None) -> None:
    if sha256 and (found := _sha256(path)) != sha256:
        raise InputError(f"{name} has the SHA-256 checksum {found}, not {sha256}. It is damaged, or another file.")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
