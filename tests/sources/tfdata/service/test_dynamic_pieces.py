"""Dynamic sharding of unknown lengths: a lost piece is an error, and an idle worker is not."""

import grpc
import pytest
import tensorflow as tf

from dtensor_input import InputError
from dtensor_input.cluster import probe
from tests.mesh.test_slices import Dataset
from tests.sources.tfdata.service.helpers import (
    lasting,
    real_rows,
    service,
    through,
)


def expand(piece):
    """Every other piece is empty."""
    return Dataset.range(piece * 10, piece * 10 + piece % 2 * 3)


def from_files(folder):
    for piece in range(200):
        (folder / f"{piece}.txt").write_text("".join(f"{row}\n" for row in range(piece % 3)))
    files = Dataset.list_files(str(folder / "*.txt"), shuffle=False).shuffle(4, seed=1)
    lines = files.interleave(tf.data.TextLineDataset, 2)
    return lines.map(lambda line: tf.strings.to_number(line, tf.int64))


def twice(rows):
    return rows.concatenate(rows)


PIPELINES = {
    "filter": lambda _: Dataset.range(400).filter(lambda i: i % 3 > 0),
    "files": from_files,
    "repeat": lambda _: Dataset.range(200).flat_map(expand).repeat(2).prefetch(2),
    "concatenate": lambda _: twice(Dataset.range(200).flat_map(expand)),
    "columns": lambda _: Dataset.from_tensor_slices(
        {"n": tf.range(200, dtype=tf.int64), "ragged": tf.ragged.range(tf.range(200) % 3)}
    ).flat_map(lambda piece: expand(piece["n"])),
}
UNEVEN = {
    "one row": lambda _: Dataset.range(400).filter(lambda i: i == 200),
    "cache": lambda _: Dataset.range(40).flat_map(expand).cache().repeat(2),
    "captured": lambda _: Dataset.range(9).flat_map(lambda _, rows=Dataset.range(2): rows),  # noqa: B008
}


@pytest.fixture
def two_workers():
    """One for each test: stopping a worker can take as long as each of its tasks has lived."""
    dispatcher = lasting(service.DispatchServer())
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.removeprefix("grpc://")))
    yield dispatcher
    worker.stop()


@pytest.mark.parametrize("name", PIPELINES | UNEVEN)
def test_two_workers_give_every_row_once(two_workers, mesh, tmp_path, name):
    source = (PIPELINES | UNEVEN)[name](tmp_path)
    expected = sorted(source.as_numpy_iterator())
    with through(two_workers, source, mesh, "dynamic", "any", last_batch="pad") as dataset:
        assert [sorted(real_rows(dataset)) for _ in range(2)] == [expected] * 2


def lose_a_piece(dispatcher):
    """To the worker this is a piece that the dispatcher journalled, and died before sending."""
    first_iteration = b"\x08\xd0\x0f"  # iteration_id: 2000
    address = dispatcher.target.removeprefix("grpc://")
    with grpc.insecure_channel(address, probe.CHANNEL_OPTIONS) as channel:
        call = channel.unary_unary("/tensorflow.data.DispatcherService/GetSplit")
        call(first_iteration, timeout=30)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_piece_that_never_reached_a_worker_is_an_error(mesh, tmp_path, name):
    dispatcher, source = lasting(service.DispatchServer()), PIPELINES[name](tmp_path)
    with through(dispatcher, source, mesh, "dynamic", last_batch="pad") as dataset:
        iterator = iter(dataset)
        next(iterator)
        lose_a_piece(dispatcher)
        with pytest.raises(InputError, match=r"[13]99 of the source's [24]00 pieces were read"):
            list(iterator)
        assert sorted(real_rows(dataset)) == sorted(source.as_numpy_iterator())
