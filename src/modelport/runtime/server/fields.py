"""What other servers' routes refuse, since their answers cannot say that a part of a request went unheeded."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelport.runtime.core.errors import ContextError, InputError
from modelport.runtime.tasks.kinds.context import Answer

# These concern billing, logging and speed, and never the answer.
_HARMLESS = {
    "model",
    "user",
    "metadata",
    "store",
    "safety_identifier",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}


def refuse_unread(fields: Mapping[str, Any], idle: Mapping[str, Sequence[Any]]) -> None:
    """Each of these fields must be null, harmless, or have one of its `idle` values."""
    for name, value in fields.items():
        # Python holds 0 equal to False, and `logprobs` means the opposite by them.
        is_idle = any(
            value == each and isinstance(value, bool) == isinstance(each, bool) for each in idle.get(name, ())
        )
        if value is not None and name not in _HARMLESS and not is_idle:
            which = " with that value" if name in idle else ""
            raise InputError(f'This server does not offer "{name[:80]}"{which}. Leave it out.')


def refuse_cut(answers: Sequence[Answer], way: str = "use /predict") -> None:
    for number, answer in enumerate(answers, 1):
        if answer.note:
            loss = answer.note.replace("was", "would be", 1)
            raise ContextError(f"Input {number} is too long: it {loss}. Shorten it, or {way}, which cuts it.")
