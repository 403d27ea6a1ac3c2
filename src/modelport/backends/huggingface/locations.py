"""Where a Hugging Face model's files are: at a pinned revision, under a timm name, or in ONNX alone."""

from pathlib import Path

from modelport.build.encoders.hub_files import CommitFolder, file_at_hand
from modelport.runtime.core.errors import InputError, first_line, require

_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_TORCH_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.codes")


def at_revision(name: str) -> str:
    """For ORG/NAME@REVISION, the folder of that revision, so that every file comes from it."""
    repository, _, revision = name.partition("@")
    if not revision or Path(name).is_dir():
        return name
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=list(_SETTINGS)))
        for pattern in (*_TORCH_FILES, *(f"{file}*" for file in _ONNX_FILES)):
            # By the commit, in case a branch moves meanwhile. One kind of weights is enough.
            snapshot_download(repository, revision=folder.name, allow_patterns=[pattern])
            if any(folder.glob(pattern)):
                break
    except Exception as error:
        raise InputError(
            f"Cannot get the revision {revision} of {repository}: {first_line(error).rstrip('.')}. "
            "Check that it is a branch, a tag or a commit there."
        ) from error
    snapshot = CommitFolder(folder)
    snapshot.repository = repository
    return snapshot


def timm_repository(name: str) -> str:
    require("timm", "timm", "A timm model")
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    if config is None or not config.hf_hub_id:
        raise InputError(f'timm has no pretrained model "{name}". timm.list_pretrained() lists those that it has.')
    return str(config.hf_hub_id)


def graph_in(folder: Path) -> Path | None:
    """The ONNX file of a folder that has a processor, and no weights for PyTorch."""
    has_processor = any(
        (folder / name).is_file() for name in ("tokenizer.json", "preprocessor_config.json", "config.json")
    )
    if not has_processor or any(any(folder.glob(pattern)) for pattern in _TORCH_FILES):
        return None
    graphs = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    usual = [folder / name for name in _ONNX_FILES if folder / name in graphs]
    if len(graphs) > 1 and not usual:
        names = ", ".join(sorted(graph.name for graph in graphs)[:4])
        raise InputError(f"{folder} has several graphs ({names}). Name one of them, and give --tokenizer {folder}.")
    return next(iter(usual + graphs), None)


def graph_on_hub(name: str) -> Path | None:
    for file in _ONNX_FILES:
        if graph := file_at_hand(name, file):
            file_at_hand(name, f"{file}_data")
            return graph
    return None
