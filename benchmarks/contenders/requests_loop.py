"""Answer a benchmark's requests, a JSON line each. Import it first: what libraries print then goes to stderr."""

import json
import os
import sys
from pathlib import Path

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
sys.path.insert(0, str(Path(__file__).parents[1]))
from rounds import settle  # noqa: E402


def answer(**methods):
    for line in sys.stdin:
        name, arguments = json.loads(line)
        result = methods[name](*arguments)
        settle()
        print(json.dumps(result), file=replies, flush=True)
