"""Read a model's generation config as decoding rules, and hold those rules to the model's own `generate`."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
import transformers

from modelport.backends.huggingface.alignment import alignment_heads
from modelport.build.sources.lengths import rope_switch_lengths, switch_lengths
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.generation.rules import (
    GENERATION_CONFIG,
    RENORMALIZE,
    RULES,
    Decoding,
    GenerationConfig,
    ImageTokens,
    Speech,
)

_DEFAULT_LENGTH = 256
_TRANSFORMERS_LENGTH = 20  # New tokens, where the model states no limit.
# Settings that change what transformers generates and are not followed, with the value at which each does nothing.
_NOT_FOLLOWED = {
    "num_beam_groups": 1,
    "typical_p": 1.0,
    "top_h": None,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "penalty_alpha": None,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "constraints": None,
    "max_time": None,
    "watermarking_config": None,
    "token_healing": False,
    "remove_invalid_values": False,
    "diversity_penalty": 0.0,
    "return_timestamps": False,
    "condition_on_prev_tokens": False,
    "no_speech_threshold": None,
    "logprob_threshold": None,
    "compression_ratio_threshold": None,
}
# Settings that are the defaults of the options with their names.
_PLAIN_SEARCH = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "stop_strings": None}
_OPTIONS = (*_PLAIN_SEARCH, "temperature", "top_k", "top_p", "min_p", "length_penalty", "early_stopping")
_LENGTHS = ("max_new_tokens", "max_length", "min_new_tokens")
_LONGEST_PROBE = 8192  # The gate's longest prompt is a little longer. Attention's time grows with the square.
_TICK = 0.02  # Seconds from one timestamp to the next.


def rules_of(model: Any) -> Decoding:
    def setting(name: str) -> Any:
        return _setting(model, name)

    def tokens(name: str) -> list[int]:
        """A config may name tokens that its model does not have, as one with a smaller vocabulary than usual does."""
        return [each for each in _listed(setting(name)) if 0 <= each < (_vocabulary(model) or each + 1)]

    given, forced = _prompt(model) if model.config.is_encoder_decoder else ([], [])
    stop, biases = tokens("eos_token_id"), setting("sequence_bias") or ()
    least = setting("min_length") if setting("min_new_tokens") is None else len(given) + setting("min_new_tokens")
    return Decoding(
        prompt=given + forced,
        stop=stop,
        pad=[*tokens("pad_token_id"), *stop, 0][0],
        max_length=_max_length(model, len(given)),
        suppress=tokens("suppress_tokens"),
        suppress_first=tokens("begin_suppress_tokens"),
        min_length=least or 0,
        last=tuple(_listed(setting("forced_eos_token_id"))),
        biases=tuple((list(each), bias) for each, bias in (biases.items() if isinstance(biases, dict) else biases)),
        banned=tuple(each for each in setting("bad_words_ids") or () if len(each) > 1 or each[0] not in stop),
        repetition_penalty=setting("repetition_penalty") or 1.0,
        no_repeat_ngram_size=setting("no_repeat_ngram_size") or 0,
    )


def _prompt(model: Any) -> tuple[list[list[int]], list[list[int]]]:
    """To transformers, a forced first token is a new one and no part of the prompt, so it is given apart."""
    starts = (_setting(model, name) for name in ("decoder_start_token_id", "bos_token_id"))
    start = next((each for each in starts if each is not None), None)
    if start is None:
        raise InputError("The encoder-decoder model generates no text. Pick the part to export, as in --entry encoder.")
    given = _spoken_prompt(model, start) if _transcribes(model) else [[start]]
    first = _setting(model, "forced_bos_token_id")
    return given, [[first]] if first is not None and len(given) == 1 else []


def generation_constants(model: Any, rules: Decoding, images: ImageTokens | None = None) -> dict[str, Any]:
    config = dataclasses.replace(generation_config_of(model), images=images)
    return {RULES: rules.as_constant(), GENERATION_CONFIG: dataclasses.asdict(config)}


def generation_config_of(model: Any) -> GenerationConfig:
    is_prompted = not model.config.is_encoder_decoder
    names = (*_OPTIONS, *(_LENGTHS if is_prompted else ()))
    defaults = {name: value for name in names if (value := _setting(model, name)) is not None}
    if _setting(model, RENORMALIZE):
        defaults[RENORMALIZE] = True
    forced = 0 if is_prompted else len(_prompt(model)[1])
    context = _context(model)
    switches = tuple(each for each in rope_switch_lengths(_decoder_config(model)) if each < (context or each + 1))
    resets = tuple(each for each in switches if is_prompted and _resets_cache(model, each))
    return GenerationConfig(
        defaults, context, _vocabulary(model), forced, _speech(model), _input_vocabulary(model), switches, resets
    )


def _resets_cache(model: Any, length: int) -> bool:
    """Whether `generate` would drop a KV cache of this length before the next token. The gate tries the answer."""
    cache, keys = transformers.DynamicCache(), torch.zeros(1, 1, length, 1)
    cache.update(keys, keys, 0)
    prepare = model.prepare_inputs_for_generation
    name = "cache" if "cache" in inspect.signature(prepare).parameters else "past_key_values"
    try:
        inputs = prepare(torch.zeros(1, length + 1, dtype=torch.int64), **{name: cache}, use_cache=True)
    except Exception:  # Its KV cache is of another kind.
        return False
    return not any(value is cache for value in inputs.values())


def _input_vocabulary(model: Any) -> int | None:
    if model.main_input_name != "input_ids":
        return None
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    try:
        return getattr(reader.get_input_embeddings(), "num_embeddings", None)
    except (AttributeError, NotImplementedError):
        return None


def _vocabulary(model: Any) -> int | None:
    return getattr(model.get_output_embeddings(), "out_features", None)


def _speech(model: Any) -> Speech | None:
    if not _transcribes(model) or (untimed := _setting(model, "no_timestamps_token_id")) is None:
        return None
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    codes = {name[2:-2]: token for name, token in (_setting(model, "lang_to_id") or {}).items()}
    languages = codes | {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    tasks, latest_start = _setting(model, "task_to_id") or {}, _setting(model, "max_initial_timestamp_index")
    alignment = tuple(alignment_heads(model)), getattr(model.config, "median_filter_width", Speech.median_filter_width)
    return Speech(languages, tasks, untimed, _TICK, latest_start, *alignment)


def plain_search(model: Any) -> dict[str, Any]:
    """The options with which the model's own `generate` decodes greedily, and only by what the rules follow."""
    changed = {name: idle for name, idle in _PLAIN_SEARCH.items() if _setting(model, name) not in (None, idle)}
    in_one_call = {"force_unique_generate_call": True} if _transcribes(model) else {}
    return changed | {name: _NOT_FOLLOWED[name] for name in _ignored(model)} | in_one_call


def describe_differences(model: Any, rules: Decoding) -> list[str]:
    """Warnings of what the rules do otherwise than `generate` would."""
    notes = []
    if ignored := _ignored(model):
        notes.append(f"The bundle generates without the model's own {', '.join(ignored)}.")
    if _context(model) != _stated_context(model):
        notes.append(
            f"The model behaves in another way past {_context(model):,} tokens, which is too long to verify. "
            "The bundle's context ends there."
        )
    if rules.prompt and not _states_length(model) and rules.max_length > len(rules.prompt) + _TRANSFORMERS_LENGTH:
        notes.append(
            f"The model states no max_length, so generate() goes on for up to {rules.max_length} tokens, where "
            f"transformers stops after {_TRANSFORMERS_LENGTH} new ones. Pass max_new_tokens to set the limit."
        )
    return notes


def check_generation(model: Any, rules: Decoding, main: torch.Tensor, masks: dict[str, Any], got: torch.Tensor) -> None:
    """`got` are the tokens that the rules gave for these inputs. What the user was warned of is left out."""
    options = plain_search(model)
    if not _states_length(model) or rules.max_length == _context(model):
        given = len(rules.prompt) if _transcribes(model) else 1
        options["max_new_tokens"] = rules.max_length - given
    name = type(model).__name__
    way_out = "Take that setting out of its generation config, or export one part, as in --entry encoder."
    try:
        expected = model.generate(main, **masks, **options, use_cache=True, return_dict_in_generate=True).sequences
    except Exception as error:
        raise InputError(f"{name}'s own generate() fails: {first_line(error, 200).rstrip('.')}. {way_out}") from error
    for theirs, ours in zip(expected.tolist(), got.tolist(), strict=True):
        if theirs != ours:
            same = next((n for n, pair in enumerate(zip(theirs, ours, strict=False)) if pair[0] != pair[1]), None)
            place = min(len(theirs), len(ours)) if same is None else same
            raise InputError(
                f"{name}'s own generate() gives {theirs[place : place + 4]} from token {place} on, where modelport's "
                f"decoding gives {ours[place : place + 4]}, so it has a setting that is not followed. {way_out}"
            )


def _setting(model: Any, name: str) -> Any:
    return getattr(getattr(model, "generation_config", None), name, None)


def _listed(tokens: Any) -> list[int]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list | tuple) else [tokens]


def _ignored(model: Any) -> list[str]:
    return [name for name, idle in _NOT_FOLLOWED.items() if _setting(model, name) not in (None, idle)]


def _transcribes(model: Any) -> bool:
    """Whether its `generate` puts a language and a task into the prompt."""
    return hasattr(model, "generate") and "language" in inspect.signature(model.generate).parameters


def _states_length(model: Any) -> bool:
    return bool(_setting(model, "max_length") or _setting(model, "max_new_tokens"))


def _max_length(model: Any, given: int) -> int:
    """`given` is the length of what transformers takes for the prompt."""
    if new := _setting(model, "max_new_tokens"):
        length = given + new
    elif stated := _setting(model, "max_length"):
        length = stated + given * _transcribes(model)
    else:
        length = _DEFAULT_LENGTH
    return int(min(length, _context(model) or length))


def _decoder_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def _context(model: Any) -> int | None:
    """It ends at the first switch that the gate cannot pass."""
    limits = [length for length in switch_lengths(_decoder_config(model)) if length > _LONGEST_PROBE]
    return min(filter(None, [_stated_context(model), *limits]), default=None)


def _stated_context(model: Any) -> int | None:
    config = _decoder_config(model)
    places = (
        getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings", "max_seq_len")
    )
    return next((each for each in places if isinstance(each, int) and each > 0), None)


def _spoken_prompt(model: Any, start: int) -> list[list[int]]:
    """A language or a task that is set outranks `forced_decoder_ids`. A language that nothing sets is detected."""
    language, task = _setting(model, "language"), _setting(model, "task")
    languages, tasks = _setting(model, "lang_to_id"), _setting(model, "task_to_id")
    prompt = [[start]]
    if language is None and task is None:
        forced = _setting(model, "forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None) or []
        prompt += [_listed(token) for _, token in forced] if forced and forced[0][0] == 1 else []
    if languages and not any(prompt[1:2]):
        prompt[1:2] = [[_language_token(language, languages)] if language else sorted(languages.values())]
    if tasks and (task or language):
        prompt.append([tasks[task or "transcribe"]])
    if (untimed := _setting(model, "no_timestamps_token_id")) is not None and prompt[-1] != [untimed]:
        prompt.append([untimed])
    return [place for place in prompt if place]


def _language_token(language: str, languages: dict[str, int]) -> int:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = str(language).lower()
    token = languages.get(name, languages.get(f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"))
    if token is None:
        raise InputError(f'The generation config has the language "{language}". Write its code, such as "en".')
    return token
