"""Find every way from a source to an exact artifact of a format."""

import dataclasses

from modelport.build.core.plan import Move, Route
from modelport.build.core.request import Request
from modelport.build.core.table import Backend, Format, Step, backends, records
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner
from modelport.runtime.engines.table import resolve


def planner_of(backend: Backend) -> type[Planner]:
    planner: type[Planner] = resolve(backend.planner) if backend.planner else Planner
    return planner


def find_routes(framework: str, format: str, code: Code, request: Request) -> list[Route]:
    """Those that the backends name come first. Then come the steps from the framework, and from other formats."""
    steps = records(Step)

    def with_request(move: Move) -> Move:
        read = {name: getattr(request, name) for name in steps[move.step].reads}
        return dataclasses.replace(move, options=read | move.options)

    return [tuple(map(with_request, route)) for route in _routes(framework, format, code, frozenset())]


def _routes(framework: str, format: str, code: Code, visited: frozenset[str]) -> list[Route]:
    named = [route for backend in backends() for route in planner_of(backend).routes(framework, format, code)]
    used = {move.step for route in named for move in route}
    steps = [step for step in records(Step).values() if step.gives == format and step.name not in used]
    direct: list[Route] = [(Move(step.name),) for step in steps if step.takes == framework]
    others = records(Format).keys() - visited - {format}
    onward = [
        (*route, Move(step.name))
        for step in steps
        if step.takes in others
        for route in _routes(framework, step.takes, code, visited | {format})
    ]
    return [*named, *direct, *onward]
