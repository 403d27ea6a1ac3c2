"""Find every way from a source to an exact artifact of a format."""

import dataclasses
from collections.abc import Sequence

from modelport.build.core.plan import Move, Route
from modelport.build.core.request import Request
from modelport.build.core.table import Backend, Format, Step, backends, records
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner
from modelport.runtime.bundle.build_record import Setting, plain_options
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


def with_earlier_first(routes: Sequence[Route], earlier: Sequence[Route]) -> list[Route]:
    """The route that an earlier build took comes first, with its mends, and with this run's options."""
    found = []
    for taken in earlier:
        usual = [move for move in taken if not records(Step)[move.step].mends]
        for route in routes:
            if list(map(_spelt, route)) == list(map(_spelt, usual)):
                own = iter(route)
                found.append(tuple(next(own) if move in usual else move for move in taken))
    return [*found, *(route for route in routes if route not in found)]


def _spelt(move: Move) -> tuple[str, dict[str, Setting]]:
    """Without the options that the request decides."""
    reads = records(Step)[move.step].reads
    return move.step, {name: value for name, value in plain_options(move.options).items() if name not in reads}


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
