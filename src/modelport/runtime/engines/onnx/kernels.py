"""The compiled kernels. They come with modelport's installation, and never out of a bundle."""

import ctypes
import functools
import itertools
import os
from pathlib import Path

from modelport.runtime.core.errors import InputError

DOMAIN = "ai.modelport"
VERSION = 1
LIBRARY_VARIABLE = "MODELPORT_KERNELS_LIBRARY"  # For this very code under an emulator of another architecture.
LIBRARY = Path(os.environ.get(LIBRARY_VARIABLE) or Path(__file__).with_name("libmodelport_kernels.so"))

PATH_VARIABLE = "MODELPORT_KERNELS"
_REBUILD = "Install a C++ compiler, such as g++, and then install modelport again"


@functools.cache
def usable_paths() -> tuple[str, ...]:
    """The instruction sets that the library has and this CPU runs, the fastest first. Raises OSError."""
    name_of = ctypes.CDLL(str(LIBRARY)).modelport_path_name
    name_of.argtypes, name_of.restype = [ctypes.c_size_t], ctypes.c_char_p
    return tuple(name.decode() for name in itertools.takewhile(bool, map(name_of, itertools.count())))


def why_no_kernels() -> str | None:
    if os.environ.get(PATH_VARIABLE) == "off":
        return f"modelport's kernels are switched off by {PATH_VARIABLE}"
    if not LIBRARY.exists():
        return f"modelport was installed without its kernels. {_REBUILD}"
    try:
        usable_paths()
    except OSError as error:
        return f"modelport's kernels do not load here ({error}). {_REBUILD}"
    return None


def sources() -> Path:
    """The folder of the kernels' C++, which a wheel has beside the library, and a checkout at its top."""
    in_wheel = Path(__file__).with_name("native")
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[5] / "native"


def chosen_path() -> str:
    """The instruction set that the library uses."""
    paths = usable_paths()
    chosen = os.environ.get(PATH_VARIABLE) or paths[0]
    if chosen not in paths:
        raise InputError(f'{PATH_VARIABLE} is "{chosen}", which this CPU cannot run. Use {", ".join(paths)} or off.')
    return chosen
