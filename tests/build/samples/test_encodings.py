import gzip
import random

import pytest

from modelport.build.samples.text_files import read_text
from modelport.runtime.core.errors import InputError

ENGLISH = "a fine film\nnot worth the ticket\n" * 100
WESTERN = ["café", "résumé\n", "it\u2019s “fine”\n", "price £5", "où est l'été", "Größe und Übung", "¿qué tal?\n"]
OTHERS = ["очень хороший фильм\n", "text\n这部电影很好看\n", "text\nこの映画は面白い\n", "great 😀\n"]


@pytest.fixture
def read(tmp_path):
    def text(content):
        (tmp_path / "a.txt").write_bytes(content)
        return read_text(tmp_path / "a.txt")

    return text


@pytest.mark.parametrize("before", ["", ENGLISH], ids=["alone", "after English"])
class TestShortAndLong:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    def test_unicode_reads_right_in_any_script(self, read, before, encoding):
        for text in WESTERN + OTHERS:
            assert read((before + text).encode(encoding)) == before + text

    @pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
    def test_utf_16_needs_no_mark(self, read, before, encoding):
        for text in WESTERN[1:] + OTHERS:
            assert read((before + text).encode(encoding)) == before + text

    def test_windows_1252_reads_right(self, read, before):
        for text in WESTERN:
            assert read((before + text).encode("cp1252")) == before + text

    @pytest.mark.parametrize("content", ["déjà vu au café".encode()[:-1], "“it\u2019s”".encode()[:-2]])
    def test_utf_8_that_was_cut_off_is_refused(self, read, before, content):
        with pytest.raises(InputError, match=r"a\.txt is damaged at byte .*Save it as UTF-8"):
            read(before.encode() + content)


@pytest.mark.parametrize("lines", [1, 2000])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("この映画はとても面白いと思います。", "shift_jis"),
        ("这部电影很好看。我们都很喜欢这个故事。", "gbk"),
        ("이 영화는 정말 재미있습니다.", "cp949"),
        ("очень хороший фильм, всем советую", "cp1251"),
        ("очень хороший фильм, всем советую", "koi8-r"),
        ("πολύ καλή ταινία, την προτείνω σε όλους", "cp1253"),
        ("świetny film, można go oglądać bez końca", "cp1250"),
        ("un café noir, et une crème brûlée à côté", "mac-roman"),
        ("zwei Sätze über die Größe der Bücher", "cp850"),
    ],
)
def test_other_code_pages_read_right(read, lines, text, encoding):
    table = "id,text,label\n" + "".join(f"{number},{text},1\n" for number in range(lines))
    assert read(table.encode(encoding)) == table


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_large_file_decides(read, encoding):
    assert read((ENGLISH * 100 + "café\n").encode(encoding)).endswith("café\n")


@pytest.mark.parametrize(
    "text",
    ['<meta charset="koi8-r"> café', '<meta charset="windows-1252"> café', "a +AGEAYg- b", "\x1b[1mbold", "a\fb"],
)
def test_utf_8_that_resembles_something_else_is_read_as_it_is(read, text):
    assert read(text.encode()) == text


def test_the_byte_that_ends_a_dos_file_is_dropped(read):
    assert read(b"one\r\n\x1a") == "one\n"


@pytest.mark.parametrize(
    "content",
    [
        random.Random(0).randbytes(500),
        gzip.compress(ENGLISH.encode(), mtime=0),
    ],
    ids=["noise", "gzip"],
)
def test_what_is_not_text_is_refused(read, content):
    with pytest.raises(InputError, match=r"a\.txt.*Save it as UTF-8"):
        read(content)
