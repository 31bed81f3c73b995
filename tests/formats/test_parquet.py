import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dtensor_input as di
from dtensor_input.core.errors import DataError
from tests.formats.writers import flip, plain


def write(path, options=None, **columns):
    pq.write_table(pa.table(columns), path, **(options or {}))
    return path


def test_rows_are_pyarrows_own(tmp_path):
    columns = {
        "n": pa.array(range(6), pa.int16()),
        "a.b": [0.5, 1.5] * 3,
        "ids": [[n] * n for n in range(6)],
        "kind": pa.array(list("xyzzyw")).dictionary_encode(),
        "nested": [{"text": str(n), "raw": b"\0"} for n in range(6)],
    }
    path = write(
        tmp_path / "a.parquet.gzip", {"row_group_size": 2, "compression": "gzip"}, **columns
    )
    table = di.read_parquet(path)
    assert plain(table) == pq.read_table(path).to_pylist()
    assert table[0]["n"].dtype == np.int16
    assert list(di.read_parquet(path, ["kind", "n"])[1].items()) == [("kind", "y"), ("n", 1)]
    ids = pickle.loads(pickle.dumps(table.column("ids")))
    assert ids.spans(np.array([3, 5]), np.array([1, 0]), np.array([3, 1])).tolist() == [3, 3, 5]
    with pytest.raises(ValueError, match=r"a\.parquet.* has no column 'm'"):
        di.read_parquet(path, "m")


def test_files_and_row_groups_without_rows(tmp_path):
    write(tmp_path / "a", n=pa.array([], pa.null()))
    with pq.ParquetWriter(tmp_path / "b", pa.schema({"n": pa.int64()})) as writer:
        for values in ([], [0, 1], [], [2]):
            writer.write_table(pa.table({"n": pa.array(values, pa.int64())}))
    required = pa.schema([pa.field("n", pa.int64(), nullable=False)])
    pq.write_table(pa.table({"n": [3]}, required), tmp_path / "c")
    assert [row["n"] for row in di.read_parquet(tmp_path / "*")] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": ["1"]}, "'x' is int64 in .*/a but string in .*/b"),
        ({}, "'x' is int64 in .*/a but missing in .*/b"),
        ({"x": [1], "y": [1]}, "'y' is missing in .*/a but int64 in .*/b"),
    ],
)
def test_schemas_that_differ(other, message, tmp_path):
    paths = [write(tmp_path / "a", n=[0], x=[1]), write(tmp_path / "b", **other, n=[1])]
    with pytest.raises(DataError, match=message):
        di.read_parquet(paths)
    assert plain(di.read_parquet(paths, "n")) == [{"n": 0}, {"n": 1}]


def test_only_chosen_columns_are_unpacked_and_checked(tmp_path):
    options = {"write_page_checksum": True, "row_group_size": 500, "compression": "none"}
    path = write(tmp_path / "a", options, n=np.arange(1000), x=np.arange(1000.0))
    flip(path, pq.read_metadata(path).row_group(1).column(1).dictionary_page_offset + 100)
    assert di.read_parquet(path, "n")[999] == {"n": 999}
    with pytest.raises(DataError, match=f"{path} is .*damaged.* row group 1"):
        di.read_parquet(path)


def test_columns_reach_the_mesh_through_a_worker(tmp_path, mesh):
    path = write(tmp_path / "a", n=range(8), ids=[[n] * 2 for n in range(8)], other=["x"] * 8)
    data = di.IndexedDataset(di.read_parquet(path), columns=["ids", "n"], num_workers=1)
    dataset = di.DTensorDataset(data, mesh=mesh, global_batch_size=8, batch_dim="batch")
    (batch,) = dataset
    dataset.close()
    assert plain(di.to_numpy(batch)) == {"n": list(range(8)), "ids": [[n] * 2 for n in range(8)]}
