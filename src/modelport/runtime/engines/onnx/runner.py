"""ONNX files, in ONNX Runtime on the CPU or, with the option `device`, on an NVIDIA GPU."""

import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.kv_cache_names import cached_path, paged_path
from modelport.runtime.engines.onnx.complex_pairs import with_complex_arrays
from modelport.runtime.engines.onnx.kernels import LIBRARY, chosen_path, why_no_kernels
from modelport.runtime.engines.onnx.kv_cache import CachedSession
from modelport.runtime.engines.onnx.paged import PagedSession
from modelport.runtime.engines.onnx.structures import as_runner
from modelport.runtime.engines.runner import GENERATES, KERNELS, AfterFork, KvCacheRunner, Runner, Settings

AS_WRITTEN = Settings(threads=1, options={"literal": True})  # With none of the runtime's own rewrites.
_CUDA = "CUDAExecutionProvider"
_TAKING_TURNS = {"session.force_spinning_stop": "1"}  # One session's idle threads would slow the next.
_SHARING_WEIGHTS = {"session.disable_prepacking": "1"}  # Both sessions then read them from the mapped file.


def gpu_library() -> str:
    if _CUDA not in onnxruntime.get_available_providers():
        raise InputError("This onnxruntime has no CUDA provider. Install onnxruntime-gpu in its place.")
    return f"ONNX Runtime {onnxruntime.__version__}"


def open_session(model: Path | bytes, settings: Settings, entries: Mapping[str, str] = {}, **more: Any) -> Any:
    """Every session that runs an artifact is opened here. `entries` and `more` go into its SessionOptions."""
    options, source = onnxruntime.SessionOptions(), model if isinstance(model, bytes) else str(model)
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    for name, setting in more.items():
        setattr(options, name, setting)
    options.intra_op_num_threads = max(1, settings.threads // settings.streams)
    options.log_severity_level = 4  # Errors are raised as well as logged.
    for axis, size in settings.sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    if settings.options.get("literal"):  # Quantization that is meant for a GPU would saturate in fused CPU kernels.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.options.get(KERNELS):
        add_kernels(options, options.intra_op_num_threads)
    if settings.options.get("device") == "cuda":
        return _open_on_gpu(source, options)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def add_kernels(options: Any, threads: int) -> None:
    if reason := why_no_kernels():
        warnings.warn(f"This artifact runs several times more slowly than it could: {reason}.", stacklevel=1)
        return
    chosen_path()  # The library's own refusal of a wrong name could not say what to use.
    options.add_session_config_entry("modelport.threads", str(threads))
    options.register_custom_ops_library(str(LIBRARY))


def _open_on_gpu(source: str | bytes, options: Any) -> Any:
    """Left alone, ONNX Runtime rounds products to TF32, and moves to the CPU when CUDA fails to start or to run."""
    library = gpu_library()
    onnxruntime.preload_dlls()  # It finds CUDA and cuDNN where pip put them.
    session = onnxruntime.InferenceSession(source, options, [(_CUDA, {"use_tf32": "0"})], enable_fallback=False)
    session.disable_fallback()
    if _CUDA not in session.get_providers():
        raise InputError(f"{library} cannot start its CUDA provider. Install the CUDA and cuDNN that it was built for.")
    return session


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    generates = settings.options.get(GENERATES)
    has_kv_cache = generates and settings.options.get("device") != "cuda" and cached_path(path).exists()
    entries = (_TAKING_TURNS if generates else {}) | (_SHARING_WEIGHTS if has_kv_cache else {})
    session = open_session(path, settings, entries)
    run = with_complex_arrays(as_runner(session), signature)
    if not has_kv_cache:
        return run
    # The mask grows at each step, so a plan of the memory would never be used twice.
    has_kernels = bool(settings.options.get(KERNELS)) and not why_no_kernels()
    is_paged = has_kernels and paged_path(path).exists()
    form = open_session(
        paged_path(path) if is_paged else cached_path(path), settings, entries, enable_mem_pattern=False
    )
    return KvCacheRunner(run, PagedSession(form).start if is_paged else CachedSession(form, has_kernels).start)


def after_fork(settings: Settings) -> AfterFork:
    """The calling thread does the work that the session's missing threads leave."""
    return "works" if settings.threads // settings.streams == 1 else "works on one thread"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    import onnx_ir as ir

    model = ir.load(path)
    known = set(model.graph.outputs)
    model.graph.outputs.extend(v for node in model.graph for v in node.outputs if v.name and v not in known)
    with tempfile.TemporaryDirectory() as folder:
        exposed = Path(folder) / "exposed.onnx"
        ir.save(model, exposed, external_data="exposed.onnx.data")
        results = open_session(exposed, Settings(threads=1)).run(None, inputs)
    return [result for result in results if isinstance(result, np.ndarray)]
