"""A WeNet model as frozen TorchScript for its C++ decoder, in fp32 or bf16, and in int8."""

import os
from collections.abc import Sequence
from pathlib import Path

from modelport.build.report import wording
from modelport.recipes.flags import Parser
from modelport.recipes.outputs import MODEL_FILES, check_writable, deliver, exported, tell
from modelport.runtime.bundle.manifest import read_manifest
from modelport.runtime.core.errors import InputError, StepError, VerificationError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import read_case
from modelport.runtime.core.tolerance import first_difference
from modelport.runtime.rpc.worker import Worker

CHUNK = "forward_encoder_chunk"
TUNED_WITH = "tuned_with"


def main(arguments: Sequence[str]) -> None:
    parser = Parser("wenet", __doc__)
    parser.add_argument("--config", type=Path, required=True, help="the YAML file that training wrote")
    parser.add_argument("--checkpoint", type=Path, required=True, help="the weights")
    parser.add_argument("--output_file", type=Path, help="where to write the fp32 or bf16 model")
    parser.add_argument("--output_quant_file", type=Path, help="where to write the int8 model")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32", type=str.lower, help="of --output_file")
    flags = parser.parse_args(arguments)
    given = [path for path in (flags.config, flags.checkpoint, flags.samples) if path]
    if missing := [path for path in given if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist. Check the path.")
    files = {kind: path for kind, path in ((flags.dtype, flags.output_file), ("int8", flags.output_quant_file)) if path}
    if not files:
        raise InputError("There is nothing to write. Give --output_file, --output_quant_file, or both.")
    if overwritten := {path.resolve() for path in given} & {path.resolve() for path in files.values()}:
        raise InputError(f"{min(overwritten)} is an input, and would be overwritten. Choose another output.")
    check_writable(list(files.values()))
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    params = {name: str(vars(flags)[name]) for name in ("config", "checkpoint", "samples") if vars(flags)[name]}
    options = {"to": "ts-script", "precision": list(files), "params": params, "synthetic": not flags.samples}
    with exported(MODEL_FILES / "wenet_model.py", None, flags, **options) as done:
        outputs = [done.output(path, f"ts-script-{precision}") for precision, path in files.items()]
        manifest = read_manifest(done.folder)
        chunk = next(golden.path for golden in manifest.artifacts[0].golden if golden.entry == CHUNK)
        initial = str(manifest.entries[CHUNK].initial_state)
        with Worker("first chunk", python=flags.python).limited(600) as worker:
            for output in outputs:
                try:
                    worker.call(check_first_chunk, output.source, done.folder / chunk, done.folder / initial)
                except StepError as error:
                    raise VerificationError(
                        f"Nothing was written: {output.path} fails on a first chunk: {error}"
                    ) from None
        tell(f"Tuned with {manifest.constants[TUNED_WITH]}.")
        for candidate in done.report.candidates:
            for stream in candidate.streams if candidate.path else ():
                tell(f"{candidate.precision}: {wording.stream(stream)}")
        deliver(outputs, flags)


def check_first_chunk(file: Path, chunk: Path, initial: Path) -> None:
    """The decoder starts with caches of shape [0, 0, 0, 0]. The streams were verified from ones of the real shape."""
    import torch

    from modelport.backends.torch.source.call import as_outputs

    method = getattr(torch.jit.load(file), CHUNK)
    features = torch.from_numpy(read_case(chunk).inputs["xs"])
    shaped = {name: torch.from_numpy(array) for name, array in read_case(initial).inputs.items()}
    with torch.no_grad():
        expected = as_outputs(method(features, 0, -1, **shaped))
        got = as_outputs(method(features, 0, -1, torch.zeros(0, 0, 0, 0), torch.zeros(0, 0, 0, 0)))
    if name := first_difference(expected, got, Gate()):
        raise StepError(f'"{name}" changes with the shape of the empty caches')
