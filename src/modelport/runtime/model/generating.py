"""Generate with a loaded bundle's entries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from modelport.runtime.bundle.golden import read_stored
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.engines.runner import KvCacheRun, kv_cache_of
from modelport.runtime.generation.generator import DecoderEntry, StopTest, TokenGenerator
from modelport.runtime.generation.rules import DECODER, ENCODER, FORWARD, IMAGE_ENCODER, generates, is_language_model
from modelport.runtime.model.runners import Runners
from modelport.runtime.rpc.memory import default_memory_limit
from modelport.runtime.tasks.record import TOKENIZER, TextPreprocessing

_MACHINE_SHARE = 32  # The prompt cache takes one part in so many of the memory, unless it is given a size.


def open_generator(
    runners: Runners,
    entries: Mapping[str, Callable[..., Tensors]],
    constants: Mapping[str, Any],
    prompt_cache_mb: float | None = None,
) -> TokenGenerator:
    if not generates(entries, constants):
        raise InputError(
            "The bundle was not built from a language model or an encoder-decoder model. Call one of its entries."
        )
    name = FORWARD if is_language_model(entries, constants) else DECODER
    record = runners.bundle.manifest.entries[name]

    def start_kv_cache(fixed: Tensors, rows: int) -> KvCacheRun:
        """The runner is looked up each time, since a forked child has its own."""
        start = kv_cache_of(runners[name])
        assert start is not None
        return start(fixed, rows)

    initial = read_stored(runners.bundle, record.initial_state).inputs if record.initial_state else {}
    keeper = start_kv_cache if kv_cache_of(runners[name]) else None
    decoder = DecoderEntry(lambda inputs: entries[name](**inputs), record.signature, keeper, record.state, initial)
    encoder = None if name == FORWARD else lambda inputs: entries[ENCODER](**inputs)
    cache_bytes = default_memory_limit() // _MACHINE_SHARE if prompt_cache_mb is None else int(prompt_cache_mb * 1e6)
    is_exact, image_encoder = runners.record.precision == "fp32", lambda inputs: entries[IMAGE_ENCODER](**inputs)
    return TokenGenerator(constants, decoder, encoder, cache_bytes, is_exact, image_encoder)


def open_stop_test(bundle: Bundle, stops: Sequence[str]) -> StopTest | None:
    from modelport.runtime.tasks.replies import stop_test
    from modelport.runtime.tasks.texts import TextReader

    if not (file := bundle.folder / "assets" / TOKENIZER).is_file():
        raise InputError("stop_strings need a tokenizer, and the bundle has none. Stop at tokens, with eos_token_id.")
    return stop_test(TextReader(TextPreprocessing(), file, "").tokenizer, stops)
