"""The Jinja environment for chat templates. A template is a stranger's program, so it runs in a sandbox."""

import datetime
import json
from collections.abc import Sized
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MOST_CHARACTERS = 8_000_000


class Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja sandbox with the filters and functions that transformers gives a template."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        self.globals["raise_exception"] = _refuse
        self.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        # Through the class itself, `dict.update(message, ...)` would change what the sandbox holds immutable.
        self.globals["dict"] = _DictMaker()
        self.globals["namespace"] = _PublicNamespace

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(each) if isinstance(each, Sized) else abs(each) for each in (left, right)]
        if max(sizes) > 1000 if operator == "**" else sizes[0] * sizes[1] > MOST_CHARACTERS:
            raise SecurityError("it computes something too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _DictMaker:
    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


class _PublicNamespace(Namespace):
    """Python and libraries call attributes such as `__html__` by themselves, past the sandbox's checks."""

    def __init__(self, /, *pairs: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"it sets the private attribute {name!r} of a namespace")
        super().__setitem__(name, value)
