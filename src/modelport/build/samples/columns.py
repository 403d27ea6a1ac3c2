"""What a table's columns are usually called, and what their cells hold."""

import re
from collections.abc import Iterable

LABEL_COLUMNS = ("label", "labels", "gold_label", "target", "class", "category", "sentiment", "intent")
ROW_NUMBERS = ("id", "idx", "index", "unnamed:_0", "_index_level_0_")
# Pairs come first, so that "question" and "sentence" together are not read as "sentence" alone.
TEXT_COLUMNS = (
    ("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"), ("text_a", "text_b"),
    ("text", "text_pair"), ("question", "sentence"), ("question", "context"), ("question", "passage"),
    ("question", "text"), ("query", "text"), ("query", "passage"), ("query", "document"),
    ("text",), ("sentence",), ("review",), ("content",), ("comment",), ("tweet",), ("utterance",), ("prompt",),
)  # fmt: skip

_TEXT_WORDS = frozenset((
    "text", "sentence", "review", "content", "comment", "tweet", "utterance", "prompt", "premise", "hypothesis",
    "question", "answer", "query", "context", "passage", "document", "doc", "paragraph", "title", "headline", "subject",
    "body", "summary", "abstract", "article", "description", "message", "response", "reply", "completion", "claim",
    "evidence", "instruction", "caption", "phrase", "transcript", "transcription", "translation",
))  # fmt: skip
# Columns with these words in their names describe a sample, unless they hold whole sentences.
_DETAIL_WORDS = frozenset((
    *LABEL_COLUMNS, "id", "idx", "index", "name", "author", "user", "username", "speaker", "annotator", "date", "time",
    "timestamp", "created", "updated", "year", "url", "link", "file", "filename", "path", "image", "audio", "split",
    "set", "fold", "lang", "language", "type", "tag", "tags", "topic", "genre", "domain", "location", "country", "city",
    "score", "rating", "stars", "polarity", "emotion", "length", "count",
))  # fmt: skip
_CLASS_WORDS = frozenset(LABEL_COLUMNS) - {"target"}  # "label_text" names a class, but "target_text" is a text.
_RESTATING_WORDS = ("parse", "tokens")  # Such a column is the text over again.
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_WORD = re.compile(r"[^\W\d_]")
# Thai, Japanese and Chinese put no spaces between words, which have about two characters.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_SENTENCE_WORDS = 4
_JUDGED_CELLS = 1000


def column_key(name: str) -> str:
    """One spelling for "File Name", " file-name " and "file_name"."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("#*:'").strip().casefold())


def is_usual_name(name: str) -> bool:
    words = _words_of_name(name)
    return 0 < len(words) <= 2 and words[-1] in _TEXT_WORDS | _DETAIL_WORDS


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def count_words(cell: str) -> int:
    spaced = sum(_WORD.search(word) is not None for word in cell.split())
    return max(spaced, len(_UNSPACED.findall(cell)) // 2)


def holds_text(name: str, values: Iterable[object]) -> bool:
    """Whether a column is one that a model might read, as opposed to numbers, codes, classes or details."""
    cells = [value for value in values if isinstance(value, str) and value.strip()][:_JUDGED_CELLS]
    words = _words_of_name(name)
    last = words[-1] if words else ""
    if all(map(is_number, cells)) or last in _RESTATING_WORDS or (last == "text" and words[0] in _CLASS_WORDS):
        return False
    if last in _TEXT_WORDS:
        return True
    mean_words = sum(map(count_words, cells)) / len(cells)
    are_classes = len(set(cells)) <= len(cells) / 2
    is_detail = not _DETAIL_WORDS.isdisjoint(words)
    if is_detail and are_classes:
        return False
    if is_detail or are_classes:
        return mean_words >= _SENTENCE_WORDS
    return mean_words >= 1.5 or not _TEXT_WORDS.isdisjoint(words)


def _words_of_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.casefold())
