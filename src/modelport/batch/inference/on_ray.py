"""Answer chunks with Ray Data. The nodes need no shared disk: the bundle and the inputs are sent to them."""

import functools
import logging
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import modelport
from modelport.batch import parcel
from modelport.batch.cluster import connected
from modelport.batch.inference.answering import Answerer
from modelport.batch.inference.items import FileContent, Item, file_of, with_file
from modelport.batch.inference.job import Chunks, InferenceJob
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError, ModelportError, require
from modelport.runtime.model.load import load
from modelport.runtime.system.workspace import workspace

# Ray Data cannot draw from a stream on this machine, so a larger input goes as several datasets, one after another.
_DATASET_BYTES = 1 << 30
_DATASET_CHUNKS = 10_000
_TRIES = 5  # A row that crashes each actor that reads it must not be tried for ever.


class AnswerChunks:
    """An actor. It loads the model at its first chunk, since Ray Data would restart it for an error in `__init__`."""

    def __init__(self, job: InferenceJob, files: list[Any], version: str) -> None:
        self._job, self._files, self._version = job, files, version

    @functools.cached_property
    def _answerer(self) -> Answerer:
        import ray

        if self._version != modelport.__version__:
            raise InputError(f"A node has modelport {modelport.__version__}, not {self._version}. Install the same.")
        with workspace(Path(tempfile.gettempdir())) as work:
            parcel.unpack(ray.get(self._files[0]), work / "bundle")
            model = load(work / "bundle", self._job.artifact, self._job.threads or 1)
        return Answerer(model, self._job.options, self._job.chat, bool(self._job.text_columns))

    def __call__(self, block: Any) -> Any:
        import pyarrow

        rows = []
        for chunk in block.to_pylist():
            try:
                answered, refusal = self._answerer(pickle.loads(chunk["items"])).to_bytes(), ""  # noqa: S301 - the driver's
            except ModelportError as error:
                answered, refusal = b"", str(error)
            rows.append({"number": chunk["number"], "answered": answered, "refusal": refusal})
        return pyarrow.Table.from_pylist(rows)


def answer_on_ray(address: str, job: InferenceJob, bundle: Bundle, chunks: Chunks) -> Iterator[tuple[int, bytes]]:
    if address.startswith("ray://"):
        raise InputError("Ray Data does not run through ray://. Run on a node of the cluster, with --ray auto.")
    for module in ("pyarrow", "pandas"):
        require(module, "ray", "--ray")
    with connected(address) as ray:
        _quieten_ray_data()
        files = {str(file.relative_to(bundle.folder)): file for file in bundle.folder.rglob("*") if file.is_file()}
        sent = ray.put(parcel.pack(files))
        try:
            while blocks := list(_next_blocks(ray, chunks)):
                yield from _answer_blocks(ray, job, sent, blocks)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ModelportError(f"Ray could not go on: {cause} Run again to resume.") from None


def _quieten_ray_data() -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _next_blocks(ray: Any, chunks: Chunks) -> Iterator[Any]:
    import pyarrow

    size = 0
    for count, (number, items) in enumerate(chunks, 1):
        packed = pickle.dumps([_carried(item) for item in items])
        yield ray.put(pyarrow.table({"number": [number], "items": pyarrow.array([packed], pyarrow.large_binary())}))
        size += len(packed)
        if size > _DATASET_BYTES or count == _DATASET_CHUNKS:
            return


def _carried(item: Item) -> Item:
    file = file_of(item)
    try:
        if not (isinstance(file, Path) and file.is_file()):
            return item
        return with_file(item, FileContent(str(file), file.read_bytes()))
    except OSError:
        return item  # The node will fail to read it too, and say so as a local run does.


def _answer_blocks(ray: Any, job: InferenceJob, files: Any, blocks: list[Any]) -> Iterator[tuple[int, bytes]]:
    threads = job.threads or 1
    room = sum(int(node["Resources"].get("CPU", 0)) // threads for node in ray.nodes() if node["Alive"])
    if not room:
        raise InputError(f"No node of the cluster has {threads} CPU(s). Add one, or lower --threads.")
    answered = ray.data.from_arrow_refs(blocks).map_batches(
        AnswerChunks,
        fn_constructor_args=(job, [files], modelport.__version__),
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=min(room, len(blocks)), max_size=room),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=threads,
        max_task_retries=_TRIES,
    )
    for block in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for row in block.to_pylist():
            if row["refusal"]:
                raise InputError(row["refusal"])
            yield row["number"], row["answered"]
