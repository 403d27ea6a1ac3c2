"""An environment that `modelport env` creates, for a framework whose versions clash with everything else's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Environment:
    """`python` is the version that it runs on, and `imports` are the modules that show that it works.

    `overrides` are installed last, without their dependencies and against the pins of what came before. `links` are
    then made in its site-packages, each from a new path to a file that is there.
    """

    purpose: str
    python: str
    requirements: tuple[str, ...]
    imports: tuple[str, ...]
    overrides: tuple[str, ...] = ()
    links: tuple[tuple[str, str], ...] = ()
