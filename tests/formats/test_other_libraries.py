"""Other libraries' sources serve as they are, and our tables serve their loaders."""

import numpy as np
import pytest

import dtensor_input as di
from tests.formats.writers import write_set

pytestmark = pytest.mark.filterwarnings("ignore")


def epoch(source, mesh, **options):
    data = di.IndexedDataset(source, shuffle=True, seed=0, **options)
    dataset = di.DTensorDataset(data, mesh=mesh, global_batch_size=8, batch_dim="batch")
    return np.concatenate([di.to_numpy(batch) for batch in dataset]).tolist()


def test_array_record(tmp_path, mesh):
    module = pytest.importorskip("array_record.python.array_record_module")
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    records = write_set("tfrecord", tmp_path, [24])
    writer = module.ArrayRecordWriter(str(tmp_path / "a"), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()
    found = epoch(ArrayRecordDataSource([str(tmp_path / "a")]), mesh)
    assert found == epoch(di.read_tfrecord(tmp_path / "data-0"), mesh)
    assert found != records and sorted(found) == sorted(records)


def test_hugging_face(tmp_path, mesh, cache):
    import datasets

    write_set("parquet", tmp_path, [10, 14])
    paths = sorted(map(str, tmp_path.iterdir()))
    theirs = datasets.Dataset.from_parquet(paths, cache_dir=str(cache))
    options = {"transform": lambda row, _: row["id"]}
    found = epoch(theirs, mesh, **options)
    assert found == epoch(di.read_parquet(paths), mesh, **options)
    assert sorted(found) == list(range(24))


def test_a_table_in_grain(tmp_path):
    grain = pytest.importorskip("grain")
    rows = write_set("jsonl", tmp_path)
    assert list(grain.MapDataset.source(di.read_jsonl(tmp_path / "*"))) == rows
