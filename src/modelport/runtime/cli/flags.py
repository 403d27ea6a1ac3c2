"""The arguments and flags of the commands that open a bundle."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's folder, or its .tar.gz.")]
ArtifactName = Annotated[
    str | None, Option("--artifact", metavar="NAME", help="An artifact's name or format, in place of the default one.")
]
Device = Annotated[
    str | None, Option(metavar="cpu|cuda", help="Where artifacts run. Default: the fastest that this machine has.")
]
Threads = Annotated[int | None, Option(metavar="N", min=1, help="Threads for inference. Default: the physical cores.")]
