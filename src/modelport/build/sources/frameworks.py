"""Tell a model's framework from its classes, so that none is imported to ask."""

from typing import Any

from modelport.build.core.model import Model
from modelport.build.core.table import Framework, records


def parts_of(model: Any) -> list[Any]:
    return list(model.entries.values()) if isinstance(model, Model) else [model]


def framework_of(part: Any) -> Framework | None:
    """A method belongs to its owner's framework."""
    packages = packages_of(getattr(part, "__self__", part))
    return next((each for each in records(Framework).values() if packages.intersection(each.packages)), None)


def packages_of(value: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(value).__mro__}
