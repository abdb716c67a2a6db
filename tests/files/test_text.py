"""Reading a user's text file whole."""

import pytest

from optimum_gen import InputError
from optimum_gen.files.text import read_text

TEXT = "Częstochowa 😀\nsecond\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
def test_unicode_files_are_read_as_they_were_written(tmp_path, encoding, line_break):
    (path := tmp_path / "file").write_bytes(TEXT.replace("\n", line_break).encode(encoding))
    assert read_text(path) == TEXT
    assert read_text(path, most=3) == "Czę"


@pytest.mark.parametrize(("encoding", "line"), [("cp1250", 2), ("utf-16-le", 1), ("utf-16-be", 1)])
def test_other_encodings_are_refused(tmp_path, encoding, line):
    (path := tmp_path / "file").write_bytes("one\nCzęstochowa\n".encode(encoding))
    with pytest.raises(InputError, match=f"Cannot read the notes, line {line}: .*Save it as UTF-8"):
        read_text(path, name="the notes")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")
