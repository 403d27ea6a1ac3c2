"""A chain of elementwise operators, as an expression and as the steps that the kernels run.

A chain has one value, which each step changes, and a few registers. `native/path.h` has the same numbers.
"""

import enum
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

MOST_REGISTERS, MOST_OPERANDS, MOST_STEPS, MOST_AXES = 8, 12, 256, 8

Operation = enum.IntEnum(
    "Operation",
    "LOAD ADD SUBTRACT SUBTRACT_FROM MULTIPLY DIVIDE DIVIDE_INTO MIN MAX PRELU GREATER GREATER_OR_EQUAL KEEP_IF "
    "KEEP_UNLESS SAVE AFFINE CLIP ABS LEAKY_RELU HARD_SWISH SWISH GELU SIGMOID TANH EXP LOG SQRT ERF SOFTPLUS ELU SIN "
    "COS END",
    start=0,
)
# What gives the same result with the value and the operand changed over.
_SWAPPED = {
    Operation.ADD: Operation.ADD,
    Operation.MULTIPLY: Operation.MULTIPLY,
    Operation.MIN: Operation.MIN,
    Operation.MAX: Operation.MAX,
    Operation.SUBTRACT: Operation.SUBTRACT_FROM,
    Operation.DIVIDE: Operation.DIVIDE_INTO,
}


@dataclass(frozen=True)
class Leaf:
    """A tensor, or `count` of its channels from `first`."""

    value: ir.Value
    first: int = 0
    count: int = 0


@dataclass(frozen=True, eq=False)
class Apply:
    operation: Operation
    terms: tuple["Term", ...]
    numbers: tuple[float, float] = (0.0, 0.0)


Term: TypeAlias = Leaf | Apply


@dataclass(frozen=True)
class Step:
    """The `operand` is a tensor's number, or else -1 minus a register's."""

    operation: Operation
    operand: int = 0
    first: int = 0
    count: int = 0
    numbers: tuple[float, float] = (0.0, 0.0)


Chain: TypeAlias = tuple[Step, ...]  # Each part ends with END, and their results lie side by side.
UNCHANGED: Chain = (Step(Operation.LOAD), Step(Operation.END))


class ChainTooLongError(Exception):
    """It needs more steps, registers or operands than the kernels have."""


def chain_attributes(name: str, chain: Chain) -> dict[str, list[int] | list[float]]:
    integers = [int(each) for step in chain for each in (step.operation, step.operand, step.first, step.count)]
    return {f"{name}_steps": integers, f"{name}_numbers": [float(each) for step in chain for each in step.numbers]}


def read_chain(name: str, attributes: Mapping[str, Any]) -> Chain:
    integers, numbers = attributes[f"{name}_steps"], attributes[f"{name}_numbers"]
    steps = zip(integers[::4], integers[1::4], integers[2::4], integers[3::4], numbers[::2], numbers[1::2], strict=True)
    return tuple(Step(Operation(code), operand, first, count, (a, b)) for code, operand, first, count, a, b in steps)


def walk(root: Term) -> Iterator[Term]:
    """Each term once, after those that it reads."""
    seen: set[Term] = set()

    def visit(term: Term) -> Iterator[Term]:
        if term not in seen:
            seen.add(term)
            for inner in term.terms if isinstance(term, Apply) else ():
                yield from visit(inner)
            yield term

    return visit(root)


def leaves(root: Term) -> list[Leaf]:
    return [term for term in walk(root) if isinstance(term, Leaf)]


def compile_chain(parts: Sequence[Term], tensors: list[ir.Value]) -> Chain:
    """The tensors that it reads are added to the list. Raises ChainTooLongError."""
    chain = tuple(step for part in parts for step in _Compiler(part, tensors).steps)
    if len(chain) > MOST_STEPS or any(len(leaves(part)) > MOST_OPERANDS for part in parts):
        raise ChainTooLongError
    return chain


class _Compiler:
    """A term is saved if it is read again, or while the other operand of its reader is computed."""

    def __init__(self, root: Term, tensors: list[ir.Value]) -> None:
        self.steps: list[Step] = []
        self._tensors, self._saved = tensors, dict[Term, int]()
        self._readers = Counter(inner for term in walk(root) if isinstance(term, Apply) for inner in term.terms)
        self._compute(root)
        self.steps.append(Step(Operation.END))

    def _is_ready(self, term: Term) -> bool:
        return isinstance(term, Leaf) or term in self._saved

    def _read(self, operation: Operation, term: Term) -> None:
        if isinstance(term, Leaf):
            if term.value not in self._tensors:
                self._tensors.append(term.value)
            self.steps.append(Step(operation, self._tensors.index(term.value), term.first, term.count))
            return
        self.steps.append(Step(operation, -1 - self._saved[term]))
        self._readers[term] -= 1
        if not self._readers[term]:
            del self._saved[term]

    def _save(self, term: Term) -> None:
        free = set(range(MOST_REGISTERS)) - set(self._saved.values())
        if not free:
            raise ChainTooLongError
        self._saved[term] = min(free)
        self.steps.append(Step(Operation.SAVE, -1 - min(free)))

    def _compute(self, term: Term) -> None:
        """For one of its readers."""
        if self._is_ready(term):
            self._read(Operation.LOAD, term)
            return
        self._apply(term)
        self._readers[term] -= 1
        if self._readers[term] > 0:
            self._save(term)

    def _apply(self, term: Term) -> None:
        assert isinstance(term, Apply)
        if len(term.terms) == 1:
            self._compute(term.terms[0])
            self.steps.append(Step(term.operation, numbers=term.numbers))
            return
        operation, (value, operand) = term.operation, term.terms
        if operation in _SWAPPED and self._is_ready(value) and not self._is_ready(operand):
            operation, value, operand = _SWAPPED[operation], operand, value
        if not self._is_ready(operand):
            self._apply(operand)
            self._save(operand)
        self._compute(value)
        self._read(operation, operand)
