"""What the server takes, and how it says no."""

from dataclasses import dataclass

MOST_CHARACTERS = 200_000  # Of one text or pair.
MOST_PIXELS = 25_000_000  # Of one image.
MOST_VALUES = 100_000  # In a body's JSON, apart from long lists of numbers in tensors.


@dataclass(frozen=True)
class ServerLimits:
    """A request has at most `inputs` texts, images, clips or rows, and `audio_seconds` in all its recordings.

    At most `queue` requests are in hand at once, and they hold at most `memory_bytes`.
    """

    body_bytes: int
    inputs: int
    queue: int
    audio_seconds: int
    memory_bytes: int


class Refused(Exception):
    """Ends a request with this HTTP status, and OpenAI's `code` for it. An InputError ends it with 400."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def check_size(size: float, most: int, what: str) -> None:
    if size > most:
        count = f"{size:,.0f}" if size < 1e15 else "too many"
        raise Refused(413, f"The request has {count} {what}, and the limit is {most:,}. Send less at a time.")
