"""A DeepFilterNet model as the three ONNX parts, and the archive, that its Rust runtime reads."""

import argparse
import contextlib
import os
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import modelport
from modelport.recipes.flags import Parser
from modelport.recipes.outputs import MODEL_FILES, Exported, Output, check_writable, deliver, exported, tell
from modelport.recipes.standard_onnx import check_standard, simplified
from modelport.runtime.core.errors import InputError

FULL = "deepfilternet2"
INPUTS = {"enc": ("feat_erb", "feat_spec"), "erb_dec": ("emb", "e3", "e2", "e1", "e0"), "df_dec": ("emb", "c0")}
OUTPUTS = {
    "enc": ("e0", "e1", "e2", "e3", "emb", "c0", "lsnr"),
    "erb_dec": ("m",),
    "df_dec": ("coefs",),
    FULL: ("enh", "m", "lsnr", "coefs"),
}
_PRETRAINED = ("DeepFilterNet", "DeepFilterNet2", "DeepFilterNet3")
_QUIET = ("warning", "error", "critical", "none")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("deepfilternet", __doc__)
    parser.add_argument("export_dir", type=Path, help="where to write")
    parser.add_argument("--model-base-dir", "-m", default=_PRETRAINED[-1], help="has config.ini and checkpoints/")
    parser.add_argument("--epoch", "-e", default="best", type=str.lower, help="best, latest, a number, or none")
    parser.add_argument("--pf", action="store_true", help="add the post-filter, which only the full model has")
    parser.add_argument("--full", action="store_true", help=f"also write the whole model, as {FULL}.onnx")
    parser.add_argument("--opset", type=int, default=12, help="the ONNX opset")
    parser.add_argument("--simplify", action="store_true", help="also apply ONNX Runtime's portable rewrites")
    parser.add_argument("--no-check", dest="check", action="store_false", help="verify nothing")
    levels = ("trace", "debug", "info", *_QUIET)
    parser.add_argument("--log-level", default="info", type=str.lower, choices=levels, help="how much to say")
    parser.add_argument("--debug", "-d", dest="log_level", action="store_const", const="debug", help="say everything")
    parser.add_argument("--output-dir", "-o", help="accepted; as in the original, the files go to export_dir")
    parser.add_argument("--version", "-v", action="version", version=_versions())
    flags = parser.parse_args(arguments)
    if not flags.epoch.isdigit() and flags.epoch not in ("best", "latest", "none"):
        parser.error(f'--epoch takes best, latest, a number or none, not "{flags.epoch}"')
    return flags


def _versions() -> str:
    try:
        theirs = metadata.version("deepfilternet")
    except metadata.PackageNotFoundError:
        theirs = "is not installed"
    return f"DeepFilterNet {theirs} (modelport {modelport.__version__})"


def main(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    base, folder = _find_model(flags.model_base_dir), flags.export_dir
    archive = f"{Path(os.path.abspath(base)).name}_onnx.tar.gz"  # noqa: PTH100 - a link keeps its own name
    vectors = [f"{part}_{side}.npz" for part in INPUTS for side in ("input", "output")]
    check_writable([folder / name for name in (*(f"{part}.onnx" for part in INPUTS), *vectors, archive, "config.ini")])
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelport-")))
        params = {"base": str(base), "pf": flags.pf, "epoch": flags.epoch, "vectors": str(scratch)}
        params |= {"samples": str(flags.samples)} if flags.samples else {}
        is_verbose = flags.log_level in ("debug", "trace")
        options = {"opset": flags.opset, "check": flags.check, "static": "all", "verbose": is_verbose}
        options |= {"progress": lambda _: None} if flags.log_level in _QUIET else {}
        graphs: list[Output] = []
        for entries in (tuple(INPUTS), *([(FULL,)] * flags.full)):
            inputs = {name for entry in entries for name in INPUTS.get(entry, ("spec", *INPUTS["enc"]))}
            time_axes = [f"{name}:{1 if name == 'emb' else 2}@S" for name in sorted(inputs)]
            own = {"params": params | {"full": FULL in entries}, "dynamic": time_axes}
            done = stack.enter_context(exported(MODEL_FILES / "deepfilter_model.py", None, flags, **options, **own))
            graphs += [_graph(done, entry, scratch, flags) for entry in entries]
        config = Output(folder / "config.ini", base / "config.ini")
        with tarfile.open(scratch / archive, "w:gz", dereference=True) as tar:
            for member in (*graphs[: len(INPUTS)], config):
                tar.add(member.source, member.path.name, filter=_anonymous)
        deliver([*graphs, *(Output(folder / name, scratch / name) for name in (*vectors, archive)), config], flags)


def _graph(done: Exported, entry: str, scratch: Path, flags: argparse.Namespace) -> Output:
    output = done.output(flags.export_dir / f"{entry}.onnx", "onnx-fp32", f"{entry}.onnx")
    if flags.check:
        check_standard(output.source)
    if not flags.simplify:
        return output
    cases = sorted((done.folder / "golden").glob(f"*.{entry}.*.npz"))
    if problem := simplified(output.source, scratch / output.path.name, cases):
        tell(f"warning: {output.path.name} is kept as it was exported, since the simplified graph {problem}")
        return output
    return Output(output.path, scratch / output.path.name, output.status)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname, member.mode = 0, 0, "", "", 0o644
    return member


def _find_model(name: str) -> Path:
    """A pretrained model's name means the copy that DeepFilterNet keeps. Nothing is downloaded: it is a pickle."""
    base = Path(name)
    if name in _PRETRAINED and not base.is_dir():
        usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
        base = Path(os.environ.get("XDG_CACHE_HOME") or usual) / "DeepFilterNet" / name
        if not base.is_dir():
            raise InputError(
                f"The pretrained {name} is not in {base.parent}. Unzip models/{name}.zip of the DeepFilterNet "
                "repository, and give that folder to --model-base-dir."
            )
    if not (base / "config.ini").is_file():
        raise InputError(f"{base / 'config.ini'} does not exist. Give --model-base-dir the folder that training wrote.")
    return base
