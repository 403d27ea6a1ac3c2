"""The bundles of one server, and which of them a request means."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from modelport.runtime.core.errors import InputError
from modelport.runtime.server.answers import TaskRoutes
from modelport.runtime.server.limits import Refused
from modelport.runtime.server.responses import reply


class Models:
    """`tasks` has each bundle under its name, and perhaps under others, such as its source's."""

    def __init__(self, tasks: Mapping[str, TaskRoutes]) -> None:
        self._tasks = tasks
        self._all = list(dict.fromkeys(tasks.values()))

    def choose(self, name: Any, task: str | None = None, medium: str | None = None, work: str = "") -> TaskRoutes:
        """A server of one bundle takes any name, since clients often have another server's model written in."""
        able = [each for each in self._all if each.does(task, medium)]
        if len(self._all) == 1:
            chosen = self._all[0]
        elif name not in (None, ""):
            chosen = self._named(name)
        elif len(able) > 1:
            raise InputError(f'Say which "model" is meant: {", ".join(each.name for each in able)}.')
        else:
            chosen = (able or self._all)[0]
        if task and chosen not in able:
            advice = f'Give the "model" {able[0].name}' if able else "Use /predict"
            raise Refused(404, f"The model {chosen.name} does not {work}. {advice}.")
        return chosen

    def _named(self, name: Any) -> TaskRoutes:
        if not isinstance(name, str) or name not in self._tasks:
            known = ", ".join(each.name for each in self._all)
            raise Refused(404, f"There is no such model here. There is {known}.", "model_not_found")
        return self._tasks[name]

    async def listing(self, request: Request, body: bytes) -> Response:
        return reply({"object": "list", "data": list(map(_described, self._all))})

    async def retrieve(self, request: Request, body: bytes) -> Response:
        return reply(_described(self._named(request.path_params["name"])))


def _described(task: TaskRoutes) -> dict[str, Any]:
    return {"id": task.name, "object": "model", "created": 0, "owned_by": ""}
