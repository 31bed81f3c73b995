import codecs
import json
import math
import os
import random

import pytest

import dtensor_input as di
from dtensor_input.core.errors import DataError

ROWS = [{"text": "a\u2028b\nc é", "n": 1 << 70}, {"text": "", "n": [1, None]}, {"n": {"a": 0.1}}]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]


def read(folder, data, *columns):
    (path := folder / f"{len(os.listdir(folder))}.jsonl").write_bytes(data)
    return di.read_jsonl(path, *columns)


def test_files_as_people_save_them(tmp_path, monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        monkeypatch.setattr("dtensor_input.formats.files.CHUNK", rng.choice([1, 2, 5, 31, 999]))
        end = rng.choice([b"\n", b"\r\n"])
        gaps = [rng.choice([b"", b"", end, b" \t" + end + end, b"  "]) for _ in range(4)]
        lines = [gap + line for gap, line in zip(gaps, [*LINES, b"{oops"], strict=True)]
        data = rng.choice([b"", codecs.BOM_UTF8]) + end.join(lines)
        table = read(tmp_path, data + rng.choice([b"", end, end + b" " + end + b" "]))
        assert len(table) == 4 and table.__getitems__([0, 1, 2]) == ROWS
        with pytest.raises(DataError, match=f"Line {len(data.splitlines())} of .*jsonl is no JSON"):
            table[3]


def test_what_pythons_json_and_cat_write(tmp_path):
    table = read(tmp_path, (codecs.BOM_UTF8 + json.dumps({"x": math.inf}).encode() + b"\n") * 2)
    assert list(table) == [{"x": math.inf}] * 2
    assert len(read(tmp_path, codecs.BOM_UTF8 + b"\r\n\n")) == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (json.dumps(ROWS).encode(), "one JSON array"),
        (codecs.BOM_UTF8 + json.dumps(ROWS, indent=2).encode(), "one JSON array"),
        (json.dumps(ROWS[0], indent=2).encode(), "spans lines"),
        (b"\n".join(LINES).decode().encode("utf-16"), "UTF-16"),
        (b"\r".join(LINES), "CR alone"),
    ],
)
def test_other_kinds_of_json_file_are_named_on_opening(data, message, tmp_path):
    with pytest.raises(DataError, match=f"0.jsonl is not JSON Lines.*{message}"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"3", "not a JSON object"),
        (b'{"n": "\xe9"}', "not UTF-8"),
        (b'{"n": 1}{"n": 2}', "Extra data"),
        (bytes(9), "no JSON"),
        (b"[" * 100_000, "cannot be parsed"),
        (b'{"m": 1}', r"no key 'n', only \['m'\]"),
    ],
    ids=range(6),
)
def test_a_bad_line_spares_the_others(line, message, tmp_path):
    table = read(tmp_path, b"\n\n".join([LINES[0], line, LINES[1]]), "n")
    assert table.__getitems__([0, 2]) == [{"n": 1 << 70}, {"n": [1, None]}]
    with pytest.raises(DataError, match=f"Line 3 of .*0.jsonl .*{message}"):
        list(table)


def test_a_line_past_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr("dtensor_input.formats.jsonl.LONGEST_LINE", 9)
    with pytest.raises(DataError, match=r"Line 1 .* limit of 9 bytes"):
        read(tmp_path, LINES[0])[0]
