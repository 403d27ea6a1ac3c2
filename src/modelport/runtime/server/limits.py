"""What the server takes, and how it says no."""

from dataclasses import dataclass

MOST_CHARACTERS = 200_000  # Of one text or pair.
MOST_PIXELS = 25_000_000  # Of one image.
MOST_SECONDS = 600  # Of all the audio in a request.


@dataclass(frozen=True)
class ServerLimits:
    """A request has at most `inputs` texts, images, clips or rows. At most `queue` requests are in hand at once."""

    body_bytes: int
    inputs: int
    queue: int


class Refused(Exception):
    """Ends a request with this HTTP status. An InputError ends it with 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_size(size: float, most: int, what: str) -> None:
    if size > most:
        raise Refused(413, f"The request has {size:,.0f} {what}, and the limit is {most:,}. Send less at a time.")
