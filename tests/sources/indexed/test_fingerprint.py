import shutil

import numpy as np
import pytest

from dtensor_input import IndexedDataset, MixedDataset, read_tokens
from tests.sources.indexed.helpers import load, restored, rows_of

BIG = np.arange(40_000).reshape(400, 100)
KINDS = {
    "small array": lambda rows: rows[:, :2],
    "large array": lambda rows: rows,
    "columns": lambda rows: {"same": np.zeros(400), "x": rows},
    "strings": lambda rows: rows[:, 0].astype(str),
    "examples": lambda rows: [{"x": row, "n": [1.5]} for row in rows],
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_content_of_the_same_length_is_a_warning(kind):
    make = KINDS[kind]
    state = load(IndexedDataset(make(BIG))).state_dict()
    load(IndexedDataset(make(np.asfortranarray(BIG.astype(">i8"))))).load_state_dict(state)
    swapped = IndexedDataset(make(np.roll(BIG, 200, axis=0)))
    with pytest.warns(UserWarning, match="other data.*check_data=False"):
        load(swapped).load_state_dict(state)
    load(swapped, check_data=False).load_state_dict(state)


def test_a_memory_map_is_the_array_that_it_holds(tmp_path):
    np.save(tmp_path / "x.npy", BIG)
    mapped = load(IndexedDataset(np.load(tmp_path / "x.npy", mmap_mode="r"), seed=0))
    assert mapped.state_dict() == load(IndexedDataset(BIG, seed=0)).state_dict()


def test_taking_it_runs_no_code_of_the_users():
    calls = []

    class Example:
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    examples = [1] * 4 + [Example() for _ in range(60)]
    assert load(IndexedDataset(examples)).state_dict()["source"]["fingerprint"]
    assert set(calls) <= {"__class__"}


@pytest.mark.parametrize("mixed", [False, True])
def test_our_files_are_refused_in_another_order_and_load_from_a_copy(tmp_path, mixed):
    def make(*files, **options):
        data = IndexedDataset(read_tokens(list(files), "uint16", eos=0, cache_dir=tmp_path / "c"))
        return load(MixedDataset({"web": data}, {"web": 1}, length=8) if mixed else data, **options)

    first, second = tmp_path / "a.bin", tmp_path / "b.bin"
    for file, start in [(first, 1), (second, 5)]:
        np.uint16([[token, 0] for token in range(start, start + 4)]).tofile(file)
    iterator = iter(make(first, second))
    next(iterator)
    state = iterator.state_dict()
    with pytest.raises(ValueError, match="other data" + r" in the sources \['web'\]" * mixed):
        make(second, first).load_state_dict(state)
    assert rows_of(restored(make(second, first, check_data=False), state))[0] == [1, 0]
    (tmp_path / "copy").mkdir()
    copies = [shutil.copy(file, tmp_path / "copy") for file in (first, second)]
    assert rows_of(restored(make(*copies), state)) == rows_of(iterator)
