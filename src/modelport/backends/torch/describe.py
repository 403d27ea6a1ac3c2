"""What a TorchScript file or an exported program holds."""

from collections import Counter
from pathlib import Path
from typing import Any

from modelport.backends.torch.source.files import open_program, open_script
from modelport.build.core.contents import Contents
from modelport.build.sources.source import Context
from modelport.runtime.core.signature import Signature, TensorSpec


def read_script(path: Path) -> Contents:
    entry: Any = open_script(path, Context()).entries["forward"]
    kinds = (node.kind() for node in entry.module.inlined_graph.nodes())
    operators = Counter(kind for kind in kinds if not kind.startswith("prim::"))
    # TorchScript records neither dtypes nor shapes.
    signature = Signature(tuple(TensorSpec(name, "tensor", ("...",)) for name in entry.parameters()))
    return Contents("TorchScript", {"forward": signature}, operators)


def read_program(path: Path) -> Contents:
    entry: Any = open_program(path, Context()).entries["forward"]
    operators = Counter(str(node.target) for node in entry.module.graph.nodes if node.op == "call_function")
    return Contents("torch.export program", {"forward": entry.declared}, operators)
