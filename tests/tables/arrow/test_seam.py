"""What packing, caches and saved states ask of an Arrow column."""

import pickle

import numpy as np
import pytest

from dtensor_input.tables.opening import open_table

pa = pytest.importorskip("pyarrow")
datasets = pytest.importorskip("datasets")

DOCUMENTS = [[1, 0, 1], [], [0], [1, 1, 0, 0, 1], [0, 1]]


def column_of(data):
    return open_table(data, None).column("x")


@pytest.mark.parametrize("item", [pa.int32(), pa.bool_()], ids=str)
@pytest.mark.parametrize("maker", [pa.list_, pa.large_list])
def test_lengths_and_spans(maker, item):
    array = pa.array(DOCUMENTS).cast(maker(item))
    table = pa.table({"x": pa.chunked_array([array[:2], array[2:]])})
    picked = datasets.Dataset(table).select([4, 3, 1, 0])
    for data, rows in [(table, [3, 1, 4, 0]), (picked, [1, 2, 0, 3])]:
        column = pickle.loads(pickle.dumps(column_of(data)))
        assert column.lengths(np.array(rows)).tolist() == [5, 0, 2, 3]
        found = column.spans(np.array(rows), np.array([1, 0, 0, 2]), np.array([3, 0, 2, 3]))
        assert (found.tolist(), found.dtype) == ([1, 0, 0, 1, 1], item.to_pandas_dtype())


@pytest.mark.parametrize("rows", [[1, 2], [[[1]], [[2]]], [[1], None]], ids=str)
def test_no_lengths_for_rows_that_are_not_flat_lists(rows):
    assert column_of(pa.table({"x": rows})).lengths(np.arange(2)) is None


@pytest.mark.parametrize(
    "rows", [DOCUMENTS, ["a", None, "bc"], [{"a": 1.5}, {"a": 2.5}], [True, False]], ids=str
)
def test_a_fingerprint_follows_the_values_alone(rows):
    array = pa.array(rows)
    stored = [array, pa.chunked_array([array[:1], array[1:]]), pa.array(rows * 2)[len(rows) :]]
    (digest,) = {column_of(pa.table({"x": column})).fingerprint() for column in stored}
    assert column_of(pa.table({"x": rows[::-1]})).fingerprint() != digest
    turned = datasets.Dataset(pa.table({"x": rows[::-1]})).select(range(len(rows))[::-1])
    assert column_of(turned).fingerprint() == digest


def test_a_fingerprint_never_changes():
    assert column_of(pa.table({"x": DOCUMENTS})).fingerprint() == "550f8ac6bfd310ba8b27189f8c06f9f8"


def test_a_cache_key_changes_with_any_row(tmp_path):
    def saved(rows):
        datasets.Dataset.from_dict({"x": rows}).save_to_disk(tmp_path / "data")
        return datasets.load_from_disk(tmp_path / "data")

    data = saved(DOCUMENTS)
    key = column_of(data).cache_key()
    assert key and key == column_of(datasets.load_from_disk(tmp_path / "data")).cache_key()
    assert column_of(data.select([1, 0, 2, 3, 4])).cache_key() != key
    assert column_of(saved(DOCUMENTS[::-1])).cache_key() != key
    assert column_of(pa.table({"x": DOCUMENTS})).cache_key() is None
