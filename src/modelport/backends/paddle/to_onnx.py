"""A Paddle inference model to ONNX."""

import contextlib
import io
import re
from pathlib import Path

import paddle
import paddle2onnx

from modelport.backends.onnx.finish import finish
from modelport.backends.onnx.graph.files import load_model
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import scratch
from modelport.runtime.core.errors import StepError
from modelport.runtime.engines.paddle.files import PaddleFiles, find_paddle_files

# Paddle 3.3 writes an interpolation's factors as doubles, and paddle2onnx reads only floats there.
_DOUBLE_SCALES = re.compile(rb'\{"#":"0\.a_array","D":\[(\{"#":"0\.a_f64","D":[^}]*\},?)+\]\},"N":"scale"')


def run(job: Job) -> Built:
    assert job.parent is not None
    files = find_paddle_files(job.parent)
    assert files is not None
    with scratch(job) as folder:
        files = _as_json(files, folder) if files.is_legacy else files
        program, path, log = folder / "floats.json", folder / "model.onnx", io.StringIO()
        program.write_bytes(
            _DOUBLE_SCALES.sub(lambda found: found[0].replace(b"f64", b"f32"), files.program.read_bytes())
        )
        # paddle2onnx prints the error that stopped it, and exits. Its optimizers would install packages.
        with contextlib.redirect_stdout(log), contextlib.suppress(SystemExit):
            paddle2onnx.export(
                str(program), str(files.params or ""), str(path), job.options["opset"], False, optimize_tool=None
            )
        if not path.exists() or not path.stat().st_size:
            cause = re.search(r"Failed to convert PaddlePaddle model: (.*)", log.getvalue())
            said = cause[1][:200] if cause else "it lacks one of the operators at this opset; -v shows which"
            raise StepError(f"paddle2onnx fails: {said}\n  Use --to paddle.")
        finish(load_model(path), job)
    return Built("paddle2onnx")


def _as_json(files: PaddleFiles, folder: Path) -> PaddleFiles:
    with paddle.pir_utils.OldIrGuard():
        executor = paddle.static.Executor(paddle.CPUPlace())
        legacy = paddle.static.load_inference_model(str(files.program.with_suffix("")), executor)[0]
    program = paddle.pir.translate_to_pir(legacy.desc)
    paddle2onnx.load_parameter(program)
    paddle2onnx.save_program(program, str(folder / "model"))
    return PaddleFiles(folder / "model.json", files.params and folder / "model.pdiparams")
