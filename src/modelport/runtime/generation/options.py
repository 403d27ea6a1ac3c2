"""The options of one generation, under transformers' names."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from modelport.runtime.core.errors import InputError
from modelport.runtime.generation.rules import Decoding, GenerationConfig, Speech

_Count: TypeAlias = Annotated[int, Field(ge=0, le=1 << 30)]
_Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
_Penalty: TypeAlias = Annotated[float, Field(ge=-2, le=2)]
_Rows: TypeAlias = Annotated[int, Field(ge=1, le=64)]
_Stop: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024)]

_CHOICE_OF_SEARCH = ("do_sample", "num_beams", "num_return_sequences")
_WAYS_TO_SAMPLE = ("temperature", "top_k", "top_p", "min_p")
LIMITS = ("max_new_tokens", "max_length")
_ENGLISH = ("en", "english", "<|en|>")
_UNSTATED_LENGTH = 20  # The new tokens of transformers' generate(), where nothing states a limit.
_UNSTATED_ANSWER = 256  # And those of its pipelines.


class GenerationOptions(BaseModel):
    """The options of one generation. What is None is left to the bundle's rules."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    max_new_tokens: Annotated[int, Field(ge=1, le=1 << 30)] | None = None
    max_length: _Count | None = None
    min_new_tokens: _Count | None = None
    min_length: _Count | None = None
    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: _Count = 50
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    no_repeat_ngram_size: _Count | None = None
    num_beams: _Rows = 1
    length_penalty: Annotated[float, Field(ge=-16, le=16)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    num_return_sequences: _Rows = 1
    eos_token_id: _Count | list[_Count] | None = None
    pad_token_id: _Count | None = None
    forced_bos_token_id: _Count | None = None
    stop_strings: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    language: str | None = None
    task: str | None = None
    return_timestamps: bool = False

    @property
    def rows(self) -> int:
        """Those that each input takes."""
        return self.num_beams if self.num_beams > 1 else self.num_return_sequences

    @property
    def stops(self) -> list[str]:
        return [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings or []


OPTION_NAMES = tuple(GenerationOptions.model_fields)


def read_options(given: Mapping[str, Any], config: GenerationConfig, is_answer: bool) -> GenerationOptions:
    """For an answer, as from `predict`, the generation config also decides whether to sample or to search."""
    asked = {name: _plain(value) for name, value in given.items() if value is not None}
    if unknown := asked.keys() - OPTION_NAMES:
        raise InputError(f'Generation has no option "{min(unknown)}". It takes {", ".join(OPTION_NAMES)}.')
    if "do_sample" not in asked and asked.keys() & _WAYS_TO_SAMPLE:
        asked["do_sample"] = True
    overruled = [*(() if is_answer else _CHOICE_OF_SEARCH), *(LIMITS if asked.keys() & LIMITS else ())]
    merged = {name: value for name, value in config.defaults.items() if name not in overruled} | asked
    if merged.get("temperature") == 0:
        merged["do_sample"] = False
    try:
        options = GenerationOptions(**merged)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise InputError(f"{name} is {reprlib.repr(merged[name])}. {first['msg'].replace('Input', 'It')}.") from None
    if options.num_return_sequences > options.num_beams and not (options.do_sample and options.num_beams == 1):
        raise InputError("num_return_sequences is more than num_beams. Raise num_beams, or sample with do_sample=True.")
    if config.speech is None and (options.language or options.task or options.return_timestamps):
        raise InputError(
            "This bundle takes no language, task or timestamps. If it is an older Whisper, build it again."
        )
    return options


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def rules_for(
    rules: Decoding, config: GenerationConfig, options: GenerationOptions, length: int | None, is_answer: bool
) -> Decoding:
    """The bundle's rules as these options change them. `length` is that of a language model's prompt."""
    prompt = _spoken_prompt(rules, config.speech, options) if config.speech else rules.prompt
    whole = len(prompt) if length is None else length
    given = whole - config.forced
    if options.max_new_tokens is not None:
        most = given + options.max_new_tokens
    elif length is None:
        most = rules.max_length if options.max_length is None else options.max_length + whole * bool(config.speech)
    elif options.max_length is not None and options.max_length > length:
        most = options.max_length
    elif options.max_length not in (None, config.defaults.get("max_length")):
        raise InputError(
            f"The prompt has {length} tokens, and max_length is {options.max_length}. Give max_new_tokens."
        )
    else:
        most = length + (_UNSTATED_ANSWER if is_answer else _UNSTATED_LENGTH)
    stop = [options.eos_token_id] if isinstance(options.eos_token_id, int) else options.eos_token_id
    for token in (*(stop or ()), options.pad_token_id or 0, options.forced_bos_token_id or 0):
        if config.vocabulary and token >= config.vocabulary:
            raise InputError(f"The token {token} is outside the vocabulary of {config.vocabulary:,}. Check its number.")
    changes: dict[str, Any] = {
        "prompt": prompt,
        "max_length": min(most, config.context or most),
        "min_length": options.min_length if options.min_new_tokens is None else given + options.min_new_tokens,
        "repetition_penalty": options.repetition_penalty,
        "no_repeat_ngram_size": options.no_repeat_ngram_size,
        "stop": stop,
        "pad": options.pad_token_id,
    }
    return dataclasses.replace(rules, **{name: value for name, value in changes.items() if value is not None})


def _spoken_prompt(rules: Decoding, speech: Speech, options: GenerationOptions) -> list[list[int]]:
    start, *places = (list(place) for place in rules.prompt if list(place) != [speech.untimed])
    is_english = (options.language or "en").lower() in _ENGLISH and options.task in (None, "transcribe")
    if (options.language or options.task) and not (is_english and not speech.languages):
        own = next((place for place in places if place[0] in speech.languages.values()), [])
        language = [_token_of("language", options.language, speech.languages)] if options.language else own
        own = next((place for place in places if place[0] in speech.tasks.values()), [])
        task = own if own and not options.task else [_token_of("task", options.task or "transcribe", speech.tasks)]
        places = [place for place in (language, task) if place]
    return [start, *places, *([] if options.return_timestamps else [[speech.untimed]])]


def _token_of(option: str, word: str, tokens: Mapping[str, int]) -> int:
    if not tokens:
        raise InputError(f"This model only transcribes English. Leave {option} out.")
    if (token := tokens.get(word.lower().removeprefix("<|").removesuffix("|>"))) is None:
        examples = ", ".join(sorted(tokens, key=lambda name: (len(name), tokens[name]))[:4])
        raise InputError(f"The {option} {reprlib.repr(word)} is unknown to this model. Give one such as {examples}.")
    return token
