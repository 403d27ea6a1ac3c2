"""`modelport cache`."""

from typing import Annotated

from typer import Option

from modelport.runtime.cli.output import say


def cache(clear: Annotated[bool, Option("--clear", help="Remove all that no running job is using.")] = False) -> None:
    """Show the cache of built steps, or clear it."""
    from modelport.build.report.wording import size
    from modelport.build.system.cache import Cache

    steps = Cache()
    if clear:
        say(f"Freed {size(steps.clear())}.")
    say(f"{steps.root} holds {size(steps.size())} of at most {size(steps.max_bytes)}.")
