"""What sentence-transformers saves beside a transformer: its further modules, its prompts and its limits."""

from dataclasses import dataclass
from typing import Any

from modelport.build.encoders.hub_files import find_file, read_json
from modelport.runtime.core.errors import InputError

EMBEDDER, SPARSE, MULTI_VECTOR = "SentenceTransformer", "SparseEncoder", "MultiVectorEncoder"
EMBEDDING = "sentence_embedding"
_PLAIN_PROMPTS = {"query": "", "document": ""}  # Every such model has these names.


@dataclass(frozen=True)
class SentenceSettings:
    """`kind` is the class that runs the model. `modules` are the type and the folder of each after the transformer.

    `transformer` has the first module's own settings, and `width` is the saved `truncate_dim`.
    """

    kind: str
    modules: tuple[tuple[str, str], ...]
    transformer: dict[str, Any]
    prompts: dict[str, str]
    default_prompt: str
    width: int | None
    activation: str | None

    @property
    def module_names(self) -> str:
        return ", ".join(kind for kind, _ in self.modules)


def read_sentence_settings(name: str) -> SentenceSettings | None:
    """None for a model that has no modules.json. Raises UnreachableFile rather than go on without a file."""
    if not (listed := read_json(find_file(name, "modules.json"), list)):
        return None
    if not all(isinstance(each, dict) and isinstance(each.get("type"), str) for each in listed):
        raise InputError(f"The modules.json of {name} is damaged: a module has no type. Copy it again.")
    (_, folder), *modules = ((each["type"], each.get("path") or "") for each in listed)
    config = read_json(find_file(name, "config_sentence_transformers.json"))
    transformer = read_json(find_file(name, f"{folder}/sentence_bert_config.json".lstrip("/")))
    for kind, path in modules:
        if not kind.endswith("Normalize"):  # Offline, the library would take a missing config for an empty one.
            find_file(name, f"{path}/config.json".lstrip("/"))
    prompts = _PLAIN_PROMPTS | {key: text or "" for key, text in (config.get("prompts") or {}).items()}
    return SentenceSettings(
        config.get("model_type") or EMBEDDER,
        tuple(modules),
        transformer,
        prompts,
        prompts.get(config.get("default_prompt_name") or "", ""),
        config.get("truncate_dim"),
        config.get("activation_fn"),
    )
