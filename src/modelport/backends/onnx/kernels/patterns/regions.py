"""Find the elementwise operators that can run as one chain."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import dims, is_op, operand
from modelport.backends.onnx.kernels.chains import ChainTooLongError, Leaf, Term, compile_chain
from modelport.backends.onnx.kernels.patterns.elementwise import COMPARISONS, leaf_of, read_node

_MOST_NODES = 32


@dataclass(frozen=True)
class Region:
    """The first node makes the result. Nothing outside reads what the others make."""

    nodes: tuple[ir.Node, ...]

    @property
    def result(self) -> ir.Value:
        return self.nodes[0].outputs[0]

    def term(self, given: Mapping[ir.Value, Term] = {}) -> Term:
        """The `given` terms take the place of some of the values that it reads."""
        known = dict(given)

        def term_of(value: ir.Value) -> Term:
            if value not in known:
                node = value.producer()
                known[value] = (read_node(node, term_of) if node and node in self.nodes else None) or leaf_of(value)
            return known[value]

        return term_of(self.result)

    def holds_all_readers(self, value: ir.Value) -> bool:
        return not value.is_graph_output() and all(reader in self.nodes for reader in value.consumers())


def is_elementwise(node: ir.Node) -> bool:
    return read_node(node, Leaf) is not None


def is_stretched(value: ir.Value, result: ir.Value) -> bool:
    """Whether it is repeated along an axis of the result, as far as its sizes are known."""
    own, whole = dims(value), dims(result)
    if own is None or whole is None:
        return False
    padded = [1] * (len(whole) - len(own)) + own
    return any(size == 1 and other != 1 for size, other in zip(padded, whole, strict=False))


def region_ending_at(last: ir.Node) -> Region | None:
    """It grows backwards while it fits. What would be repeated is left out, since it is cheaper computed once."""
    if not is_elementwise(last) or not _fits(region := Region((last, *_comparison_of(last)))):
        return None
    while len(region.nodes) < _MOST_NODES:
        read = (value for node in region.nodes for value in node.inputs if value is not None)
        grown = (_grown(region, value) for value in read if value.producer() not in region.nodes)
        if (larger := next(filter(None, grown), None)) is None:
            break
        region = larger
    return region


def _comparison_of(node: ir.Node) -> list[ir.Node]:
    test = operand(node, 0).producer() if is_op(node, "Where") else None
    return [test] if test and is_op(test, *COMPARISONS) else []


def _grown(region: Region, value: ir.Value) -> Region | None:
    node = value.producer()
    if node is None or node.graph is not region.nodes[0].graph or not region.holds_all_readers(value):
        return None
    if not is_elementwise(node) or is_stretched(value, region.result):
        return None
    larger = Region((*region.nodes, node, *_comparison_of(node)))
    return larger if _fits(larger) else None


def _fits(region: Region) -> bool:
    """The comparison of a Where may have no reader outside, which would keep what it reads alive."""
    tests = [node.outputs[0] for node in region.nodes if is_op(node, *COMPARISONS)]
    try:
        compile_chain([region.term()], [])
    except ChainTooLongError:
        return False
    return all(map(region.holds_all_readers, tests))


def find_regions(graph: ir.Graph) -> list[Region]:
    """In the graph's order. No node is in two."""
    regions, taken = [], set[ir.Node]()
    for node in reversed(list(graph.all_nodes())):
        if node not in taken and (region := region_ending_at(node)):
            regions.append(region)
            taken.update(region.nodes)
    return regions[::-1]
