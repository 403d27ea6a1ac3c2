"""Keep an ONNX file to what any runtime reads."""

from collections.abc import Sequence
from pathlib import Path

from modelport.runtime.core.errors import VerificationError, first_line
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import read_case
from modelport.runtime.core.tolerance import first_difference


def check_standard(path: Path) -> None:
    if problem := _problem(path):
        raise VerificationError(f"Nothing was written: {path.name} {problem}")


def _problem(path: Path) -> str | None:
    import onnx
    import onnx_ir as ir

    try:
        onnx.checker.check_model(path, full_check=True)
    except Exception as error:
        return f"fails the ONNX checker: {first_line(error)}"
    foreign = [node for node in ir.traversal.RecursiveGraphIterator(ir.load(path).graph) if node.domain]
    return f"has the non-standard operator {foreign[0].op_type}." if foreign else None


def simplified(source: Path, target: Path, cases: Sequence[Path]) -> str | None:
    """Write `source` with ONNX Runtime's basic rewrites applied. Returns why the result must not be used, if so."""
    import onnx
    import onnxruntime

    from modelport.runtime.engines.onnx.runner import open_session
    from modelport.runtime.engines.runner import Settings

    basic = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        open_session(source, Settings(threads=1), graph_optimization_level=basic, optimized_model_filepath=str(target))
        model = onnx.load(target)
        standard = [each for each in model.opset_import if not each.domain]  # It declares every domain that it knows.
        del model.opset_import[:]
        model.opset_import.extend(standard)
        onnx.save(model, target)
        if problem := _problem(target):
            return problem
        session = open_session(target, Settings(threads=1))
        for case in map(read_case, cases):
            got = dict(zip(case.outputs, session.run(None, case.inputs), strict=True))
            if name := first_difference(case.outputs, got, Gate()):
                return f'gives another "{name}".'
    except Exception as error:
        return f"cannot be made: {first_line(error)}"
    return None
