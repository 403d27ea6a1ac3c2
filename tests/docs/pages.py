"""The manual's pages, read as the examples that a reader would follow."""

import re
from dataclasses import dataclass

from tests.driving import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Example:
    """One shell command, or a whole block of another language. A block that begins with `# NAME.py` is that file."""

    language: str
    text: str
    file: str | None = None


def examples(page):
    """A `text` block shows output, and is no example."""
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()):
        if language == "sh":
            lines = (re.sub(r"(^|\s+)#.*", "", line) for line in block.replace("\\\n", " ").splitlines())
            yield from (Example("sh", line) for line in lines if line.strip())
        elif language != "text":
            named = re.match(r"# (\S+\.\w+)\n", block)
            yield Example(language, block, named and named[1])


def commands(page):
    return [example.text for example in examples(page) if example.language == "sh"]
