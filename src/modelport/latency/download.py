"""Open a device profile from a path or a URL."""

from __future__ import annotations

import base64
import hashlib
import http.client
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
import warnings
from pathlib import Path

from modelport.build.system.cache import Cache
from modelport.build.system.staging import staged_file
from modelport.latency.profile import MAX_PROFILE_BYTES, DeviceProfile, read_profile
from modelport.runtime.core.errors import InputError

_PAUSES = (0.5, 1.0, 2.0)  # Between the attempts.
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
        if sha256 or not kept.is_file():
            raise InputError(f"{error} Check the address, or give a path.") from None
        warnings.warn(f"{error} Using the copy from an earlier download.", stacklevel=4)
        return read_profile(kept, name)


def _download(url: str, name: str, target: Path) -> None:
    for pause in (*_PAUSES, None):
        try:
            return _attempt(url, name, target)
        except urllib.error.HTTPError as error:
            problem = f"the server answers {error.code} {error.reason}"
            if error.code not in _WORTH_RETRYING:
                raise InputError(f"Cannot download {name}: {problem}. Check the address.") from None
        except InputError:
            raise
        except (ValueError, http.client.InvalidURL):
            raise InputError(f"{name} is not a valid URL. Check the address.") from None
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            problem = str(getattr(error, "reason", error)) or type(error).__name__
        if pause:
            time.sleep(pause)
    raise _Unreachable(f"Cannot download {name} in {len(_PAUSES) + 1} attempts: {problem}.")


def _attempt(url: str, name: str, target: Path) -> None:
    deadline = time.monotonic() + _ATTEMPT_SECONDS
    with urllib.request.urlopen(_request(url), timeout=_SILENCE_SECONDS) as answer, target.open("wb") as file:
        promised = answer.length or 0
        while max(promised, file.tell()) <= MAX_PROFILE_BYTES:
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {_ATTEMPT_SECONDS:.0f} s")
            if not file.write(answer.read1(1 << 16)):
                if file.tell() < promised:
                    raise ConnectionError("the download was cut short")
                return
    raise InputError(f"{name} is over the limit of {MAX_PROFILE_BYTES >> 20} MiB for a device profile.")


def _request(url: str) -> urllib.request.Request:
    """A user name and password in the URL go to its own server, and not along a redirect."""
    parts = urllib.parse.urlsplit(urllib.parse.quote(url, safe="%/:=&?~+!$,;'@()*[]"))
    request = urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
    if parts.username is not None:
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login).decode()}")
    return request


def _check(path: Path, name: str, sha256: str | None) -> None:
    if sha256 and (found := _sha256(path)) != sha256:
        raise InputError(f"{name} has the SHA-256 checksum {found}, not {sha256}. It is damaged, or another file.")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
