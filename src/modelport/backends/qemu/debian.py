"""Unpack the distribution's packages into a folder, without root and without touching the system's own."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from modelport.build.targets.environment import run_program


def fetch_packages(names: Sequence[str], target: Path, architecture: str | None = None) -> None:
    """With all that they depend on. Without an `architecture`, they are this machine's."""
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as work:
        lists, archives, status = Path(work, "lists"), Path(work, "archives"), Path(work, "status")
        for folder in (lists, archives):
            (folder / "partial").mkdir(parents=True)
        status.touch()
        settings = {"Dir::State::Lists": lists, "Dir::State::Status": status, "Dir::Cache": work}
        settings |= {"Debug::NoLocking": "true"}
        if architecture:
            settings |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
        apt = ["apt-get", "--quiet", *(f"-o{key}={value}" for key, value in settings.items())]
        # It fails if any source does, even one that has none of these packages. The next step tells what is missing.
        subprocess.run([*apt, "update"], stdin=subprocess.DEVNULL, capture_output=True)
        what = f"Downloading {', '.join(names)}" + (f" for {architecture}" if architecture else "")
        run_program(what, *apt, "install", "--yes", "--download-only", "--no-install-recommends", *names)
        for package in archives.glob("*.deb"):
            run_program("dpkg", "dpkg", "--extract", package, target)
