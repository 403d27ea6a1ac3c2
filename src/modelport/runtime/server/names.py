"""What the KServe protocol calls a bundle's entries, types and shapes. modelport's server and Triton both speak it."""

import re
from collections.abc import Iterable, Sequence

from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError

TYPES = {
    "bool": "BOOL",
    "str": "BYTES",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
}


_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")


def check_entries(bundle: Bundle, names: Iterable[str]) -> None:
    for name in names:
        if name not in bundle.manifest.entries:
            raise InputError(f'The bundle has no entry "{name}". It has {", ".join(bundle.manifest.entries)}.')


def plain_name(text: str) -> str:
    """A name that is safe in a URL or a path."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")[:100]


def dims_of(shape: Iterable[object]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else -1 for size in shape)


def model_names(bundle: Bundle, name: str | None, chosen: Sequence[str] = ()) -> dict[str, str]:
    """Names go into URLs and paths, so they are kept plain."""
    entries = list(bundle.manifest.entries)
    check_entries(bundle, chosen)
    stem = _own_name(bundle) if name is None else _checked(name)
    names = {e: f"{stem}_{plain_name(e) or entries.index(e)}" if entries[1:] else stem for e in chosen or entries}
    if len(set(names.values())) < len(names):
        raise InputError("Two entries would get the same name. Package each with --entry and its own --name.")
    return names


def bundle_names(bundles: Sequence[Bundle], given: Sequence[str]) -> list[str]:
    """The names of one server's bundles. Two from one source are told apart by their folders."""
    names = list(map(_checked, given)) or list(map(_own_name, bundles))
    if not given:
        folders = [plain_name(each.path.resolve().name) or "model" for each in bundles]
        names = [folder if names.count(name) > 1 else name for name, folder in zip(names, folders, strict=True)]
    entries = [each for bundle, name in zip(bundles, names, strict=True) for each in model_names(bundle, name).values()]
    if len(set(names)) < len(names) or len(set(entries)) < len(entries):
        raise InputError(f"Two of the bundles would get the same name: {', '.join(names)}. Give --name once for each.")
    return names


def _own_name(bundle: Bundle) -> str:
    return plain_name(bundle.manifest.source.rpartition("/")[2].removesuffix(".py")) or "model"


def _checked(name: str) -> str:
    if not _PLAIN_NAME.fullmatch(name):
        raise InputError(f'--name "{name}" is not plain. Use letters, digits, "_", "-" and ".".')
    return name
