"""Volumes divided over four real clients, each of which reads its own region alone."""

import io
import tracemalloc

import numpy as np
import pytest

from dtensor_input import DTensorDataset, IndexedDataset, RandomSampler, select
from tests.support.clients import on_clients
from tests.support.oracle import assert_holds, layout

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
SHAPE = (6, 64, 64, 64)
ORDER = list(RandomSampler(range(6), seed=1))


def volumes():
    return np.arange(np.prod(SHAPE), dtype=np.int32).reshape(SHAPE)


class Counted:
    """An array that notes how many bytes it was asked for."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.asked = array, array.shape, array.dtype, []

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        self.asked.append(self._array[index].nbytes)
        return self._array[index]


def divided(client, data, **options):
    # Each client has two devices, which lie side by side in one chunk.
    mesh = client.mesh(x=4, y=2)
    layouts = options.pop("layouts", lambda volume: volume)(layout(mesh, None, "x", "y", None))
    return DTensorDataset(
        data, mesh=mesh, global_batch_size=2, layouts=layouts, timeout=30, **options
    )


def read_shuffled(client, array, **options):
    with divided(client, IndexedDataset(array, shuffle=True, seed=1, **options)) as dataset:
        assert dataset.element_spec.shape == (2, *SHAPE[1:])
        return list(dataset)


def assert_shuffled(batches):
    for batch, rows in zip(batches, np.split(volumes()[ORDER], 3), strict=True):
        assert_holds(batch, rows)


def assert_own_share(asked):
    assert 1 <= asked / (volumes().nbytes / 4) <= 1.1


def case_zarr_fetches_only_the_clients_chunks(client):
    path, fetched = client.folder / "x.zarr", []
    client.once(
        lambda: (
            zarr.create_array(path, data=volumes(), chunks=(1, 16, 64, 64), compressors=None) and 0
        )
    )

    class Store(zarr.storage.LocalStore):
        async def get(self, *arguments, **options):
            found = await super().get(*arguments, **options)
            fetched.append(len(found or ()))
            return found

    assert_shuffled(read_shuffled(client, zarr.open_array(Store(path, read_only=True), mode="r")))
    assert_own_share(sum(fetched))


def case_hdf5_reads_only_the_clients_bytes_and_reaches_workers(client):
    path, sizes = client.folder / "x.h5", []

    def write():
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=volumes(), chunks=(1, 16, 64, 64))

    class File(io.FileIO):
        def readinto(self, buffer):
            sizes.append(len(buffer))
            return super().readinto(buffer)

    client.once(write)
    with File(path) as raw, h5py.File(raw, "r") as file:
        assert_shuffled(read_shuffled(client, file["x"]))
    assert_own_share(sum(sizes))
    with h5py.File(path, "r") as file:
        assert_shuffled(read_shuffled(client, file["x"], num_workers=1))


def case_a_memory_map_gives_no_client_a_whole_row(client):
    path = client.folder / "x.npy"
    client.once(lambda: np.save(path, volumes()))
    mapped = np.load(path, mmap_mode="r")
    with divided(client, IndexedDataset(mapped[:2])) as dataset:
        tracemalloc.start()
        (batch,) = dataset
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert_holds(batch, volumes()[:2])
    # Its region of two rows, and their copies for two devices, are as large as one row.
    assert peak < 1.25 * mapped[0].nbytes
    assert_shuffled(read_shuffled(client, mapped))


def case_other_arrays_need_the_users_word_and_no_code_of_the_users(client):
    row = volumes()[0].nbytes
    vouched = Counted(volumes())
    assert_shuffled(read_shuffled(client, vouched, read_regions=True))
    assert vouched.asked == [row // 4] * 6
    for options in ({}, {"read_regions": True, "transform": lambda volume, rng: volume}):
        array = Counted(volumes())
        assert_shuffled(read_shuffled(client, array, **options))
        assert array.asked == [row] * (2 if client.id else 6)


def case_a_region_beside_other_columns_selected_and_padded(client):
    array, names = Counted(volumes()), [f"scan {row}" for row in range(6)]

    def layouts(volume):
        return {"x": volume, "name": layout(volume.mesh, None)}

    path = client.folder / "x.npy"
    client.once(lambda: np.save(path, volumes()))
    for data in (
        IndexedDataset({"x": array, "name": names}, sampler=[4, 1, 3], read_regions=True),
        IndexedDataset(select({"x": np.load(path, mmap_mode="r"), "name": names}, [4, 1, 3])),
    ):
        with divided(client, data, layouts=layouts, last_batch="pad", padding_values=-1) as dataset:
            (first, _), (last, mask) = dataset
        assert_holds(first["x"], volumes()[[4, 1]])
        assert_holds(last["x"], [volumes()[3], np.full(SHAPE[1:], -1)])
        assert_holds(last["name"], np.array([b"scan 3", b""], object))
        assert_holds(mask, [True, False])
    assert array.asked == [volumes()[0].nbytes // 4] * 3


def case_rows_and_regions_are_both_divided(client):
    array, mesh = Counted(volumes()[:, :8]), client.mesh(batch=2, x=2, y=2)
    options = {"layouts": layout(mesh, "batch", "y", "x", None), "last_batch": "pad", "timeout": 30}
    data = IndexedDataset(array, read_regions=True)
    with DTensorDataset(data, mesh=mesh, global_batch_size=4, **options) as dataset:
        (first, _), (last, _) = dataset
    assert_holds(first, volumes()[:4, :8])
    assert_holds(last, np.concatenate([volumes()[4:, :8], np.zeros((2, 8, 64, 64))]))
    assert array.asked == [volumes()[0, :8].nbytes // 2] * (4 if client.id < 2 else 2)


test_on_four = on_clients(__name__, 4)
