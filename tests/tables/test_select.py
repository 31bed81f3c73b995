import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import dtensor_input as di

ROWS = [
    slice(None),
    slice(3, None, 4),
    slice(-3, None),
    slice(None, None, -2),
    slice(5, 10**30, 10**25),
    range(2, 9, 3),
    range(-2, 2),
    [7, 7, 0, -1],
    [4, 4],
    np.array([9, 3], np.uint8),
    np.arange(10) % 3 == 1,
    [True] + [False] * 9,
]
DATA = {
    "array": np.arange(10) * 11,
    "list": list(range(0, 110, 11)),
    "arrow": pa.array(range(0, 110, 11)),
    "selection": di.select(np.arange(110), slice(None, None, 11)),
}


@pytest.mark.parametrize("kind", DATA)
def test_rows_are_those_that_numpy_would_index(kind):
    for rows in ROWS:
        expected = (np.arange(10) * 11)[rows].tolist()
        table = pickle.loads(pickle.dumps(di.select(DATA[kind], rows)))
        assert len(table) == len(expected)
        assert list(table) == expected
        assert table.__getitems__([-1, 0]) == [expected[-1], expected[0]]


def test_columns_of_a_selection_reach_the_mesh(mesh):
    data = pa.table({"x": np.arange(20), "y": np.arange(20) * 2, "text": ["a"] * 20})
    source = di.IndexedDataset(di.select(data, slice(12, None)), columns=["x", "y"])
    with di.DTensorDataset(source, mesh=mesh, global_batch_size=8, batch_dim="batch") as dataset:
        (batch,) = map(di.to_numpy, dataset)
    assert {key: rows.tolist() for key, rows in batch.items()} == {
        "x": list(range(12, 20)),
        "y": list(range(24, 40, 2)),
    }


def test_a_selection_passes_on_what_its_table_can_do_without_whole_rows(tmp_path):
    volumes = np.arange(60).reshape(5, 3, 4)
    part = di.select({"x": volumes}, [4, 0, 1]).parts()["x"]
    assert part.row_spec().shape == (3, 4)
    found = part.region(np.array([0, 2]), (slice(1, 2), slice(0, 4)))
    assert np.array_equal(found, volumes[[4, 1], 1:2])

    np.save(tmp_path / "a.npy", np.array([1, 0, 2, 2, 0, 3, 3, 3, 0]))
    table = di.select(di.read_tokens(tmp_path / "a.npy", eos=0, cache_dir=tmp_path), [2, 0])
    both = np.arange(2)
    assert table.lengths(both).tolist() == [4, 2]
    assert table.spans(both, np.array([2, 0]), np.array([4, 1])).tolist() == [3, 0, 1]
    assert table.places(both) == [(str(tmp_path / "a.npy"), record) for record in (2, 0)]
    assert table.cache_key() not in (None, di.select(table.table, [0, 2]).cache_key())


@pytest.mark.parametrize("rows", [slice(5, None, 3), range(5, 10**15, 3)])
def test_a_slice_takes_no_memory(rows):
    tracemalloc.start()
    table = di.select(range(10**15), rows)
    found = table[2**40], len(table.fingerprint()), tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    assert found == (5 + 3 * 2**40, 16, True)


def test_later_changes_to_the_indices_do_not_reach_the_table():
    rows = np.array([5, 1, 2])
    table = di.select(range(10), rows)
    rows[0] = 9
    assert list(table) == [5, 1, 2]


def test_the_fingerprint_tells_rows_apart_however_they_were_given():
    def of(rows):
        return di.select(range(6), rows).fingerprint()

    assert of(slice(1, 5, 2)) == of([1, 3]) == of([False, True, False, True, False, False])
    assert len({of([1, 3]), of([3, 1]), of([0, 1, 3]), of([0, 2, 3])}) == 4


def test_an_empty_selection_is_a_table_but_no_dataset(mesh):
    assert list(di.select(range(3), [])) == list(di.select(range(3), slice(3, None))) == []
    source = di.IndexedDataset(di.select(range(3), [False] * 3))
    with pytest.raises(ValueError, match="0 rows"):
        di.DTensorDataset(source, mesh=mesh, global_batch_size=4, batch_dim="batch")


@pytest.mark.parametrize(
    ("rows", "error", "words"),
    [
        ([0, 5], ValueError, "index 5, but the data has 5 rows"),
        ([-6], ValueError, "index -6"),
        (range(6), ValueError, "index 5"),
        (np.array([2**64 - 1], np.uint64), ValueError, "index 18446744073709551615"),
        ([True, False], ValueError, "mask of 2 bools"),
        (slice(0.8), ValueError, "takes integers"),
        (slice(0, 3, 0), ValueError, "step other than 0"),
        ([0.5], TypeError, "rows must be"),
        ([[1]], TypeError, "rows must be"),
        ({1, 2}, TypeError, "rows must be"),
        (3, TypeError, "rows must be"),
    ],
)
def test_bad_rows_are_refused(rows, error, words):
    with pytest.raises(error, match=words):
        di.select(range(5), rows)
