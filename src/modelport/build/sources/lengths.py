"""The sequence lengths past which a model behaves in another way, as its config tells. It imports no framework."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# Settings that count positions: windows, chunks, blocks, the reach of relative positions, and sparse attention's keys.
_COUNTS_POSITIONS = re.compile(
    r"window|chunk|block_size|local_attention|radius|max_(bucket_)?distance|max_relative_position|floor_scale|index_topk"
)
_COUNTS_OTHER_THINGS = re.compile(r"layer|pattern|indices|num_|seconds|feed_forward|lm_head")
_CONTEXTS = ("max_target_positions", "max_position_embeddings", "max_seq_len", "n_positions")
_ORIGINAL = "original_max_position_embeddings"
_STATIC_ROPES = ("default", "linear", "yarn", "llama3")  # Their frequencies are the same at every length.


def switch_lengths(config: Any) -> tuple[int, ...]:
    """In rising order. Each is the last length with the old behaviour, so probe it and beyond it.

    `config` is a config, a dict of settings, or a model that has one as `config`. Nested configs count too.
    """
    lengths = set(rope_switch_lengths(config))
    for settings in _nested_settings(config):
        context = next((settings[name] for name in _CONTEXTS if _is_length(settings.get(name))), None)
        lengths.update(length for length in _stated_lengths(settings) if context is None or length < context)
    return tuple(sorted(lengths))


def rope_switch_lengths(config: Any) -> tuple[int, ...]:
    """Those past which rotary frequencies change for every position of a call, the early ones too."""
    lengths = set()
    for settings in _nested_settings(config):
        for rope in _ropes(settings):
            kind = _kind(rope)
            if "dynamic" in kind:
                lengths.add(settings.get("max_position_embeddings"))
            elif kind not in _STATIC_ROPES:
                lengths.add(rope.get(_ORIGINAL) or settings.get(_ORIGINAL))
    return tuple(sorted(length for length in lengths if length is not None and _is_length(length)))


def _stated_lengths(settings: Mapping[str, Any]) -> Iterator[int]:
    for name, value in settings.items():
        if _COUNTS_POSITIONS.search(name) and not _COUNTS_OTHER_THINGS.search(name):
            yield from filter(_is_length, value if isinstance(value, list | tuple) else [value])
    for rope in _ropes(settings):
        scales_queries = any("scaling" in name and value for name, value in rope.items())
        if scales_queries and _is_length(rope.get(_ORIGINAL)):
            yield rope[_ORIGINAL]


def _ropes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """One for the model, or one for each type of layer."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling")
    if not isinstance(rope, Mapping):
        return []
    return [rope, *(each for each in rope.values() if isinstance(each, Mapping))]


def _kind(rope: Mapping[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _nested_settings(config: Any) -> Iterator[Mapping[str, Any]]:
    config = getattr(config, "config", config)
    waiting, seen = [config], {id(config)}
    while waiting:
        part = waiting.pop()
        fields = part if isinstance(part, Mapping) else getattr(part, "__dict__", {})
        settings = {name: value for name, value in fields.items() if isinstance(name, str)}
        yield settings
        for name, value in settings.items():
            if _is_config(name, value) and id(value) not in seen:
                seen.add(id(value))
                waiting.append(value)


def _is_config(name: str, value: Any) -> bool:
    return name.endswith("config") or name in ("encoder", "decoder") or type(value).__name__.endswith("Config")


def _is_length(value: Any) -> bool:
    return type(value) is int and value > 1
