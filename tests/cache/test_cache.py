import gzip
import json
import os
import shutil
import threading

import numpy as np
import pytest

import dtensor_input as di
from dtensor_input.cache.arrays import CachedArrays
from dtensor_input.cache.entry import Entry, cache_folder, fill
from tests.formats.writers import flip, write_set
from tests.support.commands import until

# Stops inside the scan of the file that it is told, with a part of that index written.
READER = """
import dtensor_input as di
from dtensor_input.formats import jsonl

def scan(content, writer, scan=jsonl._scan):
    facts = scan(content, writer)
    print("scanned", content.name, flush=True)
    if sys.argv[1:] and content.name.endswith(sys.argv[1]):
        writer.write(bytes(1 << 21))
        mark("stuck")
        wait_for("never")
    return facts

jsonl._scan = scan
print("rows", json.dumps(list(di.read_jsonl("data/*", cache_dir="cache"))))
"""


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_four_processes_divide_the_work_and_one_is_killed(shell):
    rows = write_set("jsonl", shell.folder / "data", [3] * 100)
    victim = shell.start(*shell.script(READER), "data-0")
    until((shell.folder / "stuck").exists)
    others = [shell.start(*shell.script(READER)) for _ in range(3)]
    until(lambda: sum(run.out.count("scanned") for run in others) >= 99)
    victim.close()
    for run in others:
        found = json.loads(run.ends(0).out.partition("rows ")[2])
        assert sorted(found, key=lambda row: row["id"]) == rows
    assert 100 <= sum(run.out.count("scanned") for run in others) < 110
    assert len(files(shell.folder / "cache")) == 100


def test_a_stopped_writer_blocks_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("dtensor_input.cache.entry.PATIENCE_SECONDS", 0.05)
    started, go = threading.Event(), threading.Event()

    def make(writer):
        writer.write(b"same ")
        if not started.is_set():
            started.set()
            assert go.wait(60)
        writer.write(b"bytes")

    slow, quick = (Entry(str(tmp_path), "key", make, "it") for _ in range(2))
    (thread := threading.Thread(target=fill, args=([slow], ""))).start()
    assert started.wait(60)
    fill([quick], "")
    assert quick.read([(0, 99)]) == [b"same bytes"]
    go.set()
    thread.join(60)
    assert slow.read([(0, 4)]) == quick.read([(0, 4)]) == [b"same"]
    assert len(files(tmp_path)) == 1


def test_too_little_room_says_how_much_and_leaves_nothing(shell):
    line = json.dumps({"text": "x" * 987}).encode() + b"\n"
    (shell.folder / "a.gz").write_bytes(gzip.compress(line * 3000))
    script = """
    import resource, dtensor_input as di
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    di.read_jsonl("a.gz", cache_dir="cache")
    """
    shell.start(*shell.script(script)).ends(1, "too little room", "(3.0 MB) for the unpacked copy")
    assert files(shell.folder / "cache") == []
    table = di.read_jsonl(shell.folder / "a.gz", cache_dir=shell.folder / "cache")
    assert (len(table), table[-1]) == (3000, json.loads(line))


def test_a_cache_that_cannot_be_written(tmp_path):
    (path := tmp_path / "a").write_text("{}")
    with pytest.raises(di.InputError, match=r"cannot be written.*DTENSOR_INPUT_CACHE"):
        di.read_jsonl(path, cache_dir=path)


def test_where_the_cache_is(monkeypatch):
    monkeypatch.delenv("DTENSOR_INPUT_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/home")
    assert cache_folder() == "/home/dtensor-input"
    monkeypatch.setenv("DTENSOR_INPUT_CACHE", "/variable")
    assert (cache_folder(), cache_folder("/argument")) == ("/variable", "/argument")


def test_no_entry_passes_for_another(tmp_path):
    a, b = (Entry(str(tmp_path), k, lambda w, k=k: w.write(k.encode()), "it") for k in "ab")
    fill([a, b], "")
    shutil.copy(a.path, b.path)
    assert b.read([(0, 1)]) == [b"b"]


@pytest.mark.parametrize("count", [5, 1 << 20])
def test_arrays_are_made_once_and_again_if_damaged(count, tmp_path):
    made = []

    def load():
        def make(advance):
            made.append(None)
            return {"none": np.zeros((0, 2), "u1"), "odd": np.ones(3, "u1"), "n": np.arange(count)}

        arrays = CachedArrays(str(tmp_path), "key", make, "it").load()
        assert arrays["none"].shape == (0, 2) and arrays["odd"].tolist() == [1, 1, 1]
        assert (arrays["n"] == np.arange(count)).all()
        return len(made)

    assert [load(), load(), load()] == [1, 1, 1]
    flip(files(tmp_path)[0], 70)
    assert [load(), load()] == [2, 2]
    os.truncate(files(tmp_path)[0], 50)
    assert load() == 3


def test_long_work_shows_progress(tmp_path, monkeypatch, capsys):
    fill([Entry(str(tmp_path), "short", lambda _: None, "it")], "Short")
    monkeypatch.setattr("dtensor_input.cache.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("dtensor_input.cache.progress._LINE_SECONDS", 0.01)
    shown = []

    def make(writer):
        writer.advance(1)
        until(lambda: shown.append(capsys.readouterr().err) or "Long: 25%" in "".join(shown))

    fill([Entry(str(tmp_path), "long", make, "it", 4)], "Long")
    assert "Short" not in "".join(shown)
