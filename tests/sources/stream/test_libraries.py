"""The streams of Hugging Face, Grain and torchdata as shards."""

import json
from pathlib import Path

import pytest

from tests.sources.stream.shards import (
    check_every_position,
    opened,
    oracle,
    read,
    resume,
    saved,
    state_after,
)


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def from_arrow(datasets):
    return datasets.Dataset.from_dict({"x": list(range(27))}).to_iterable_dataset(num_shards=4)


def from_generator(datasets):
    def generate(starts):
        return ({"x": x} for start in starts for x in range(start, start + 5 + start // 10))

    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"starts": [0, 10, 20, 30]})


PIPELINES = {
    "arrow": lambda shard: shard,
    "filter and batched map": lambda shard: shard.filter(lambda row: row["x"] % 5).map(
        lambda batch: {"x": [2 * x for x in batch["x"]]}, batched=True, batch_size=3
    ),
    "skip and take": lambda shard: shard.skip(1).take(10),
    "shuffle buffer": lambda shard: shard.shuffle(seed=1, buffer_size=6).map(dict),
}


@pytest.mark.parametrize("origin", [from_arrow, from_generator])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_hugging_face_shards_resume_exactly(datasets, origin, pipeline):
    shards = [PIPELINES[pipeline](origin(datasets).shard(2, index)) for index in range(2)]
    # Read first, which leaves them reporting the state of a pass's end.
    expected = [oracle(shards, 4, epoch) for epoch in range(3)]
    found = check_every_position(lambda: shards)
    assert found == [[[row["x"] for row in batch] for batch in epoch] for epoch in expected]


def test_hugging_face_shards_resume_in_a_worker(datasets):
    shards = [from_arrow(datasets).shard(2, index) for index in range(2)]
    with opened(shards) as dataset:
        iterator = iter(dataset)
        read(iterator, steps=3)
        state, expected = saved(iterator), [read(iterator), read(dataset)]
    assert state["source"]["shards"][0]["fingerprint"] is None
    with opened(shards, num_workers=1) as dataset:
        dataset.load_state_dict(state)
        assert [read(dataset), read(dataset)] == expected


@pytest.mark.parametrize("pipeline", ["arrow", "shuffle buffer"])
@pytest.mark.parametrize("steps", [1, 3, 99])
def test_swapped_hugging_face_shards_are_refused(datasets, pipeline, steps):
    source = datasets.Dataset.from_dict({"x": range(32)}).to_iterable_dataset(num_shards=2)
    shards = [PIPELINES[pipeline](source.shard(2, index)) for index in range(2)]
    with pytest.raises(ValueError, match=r"another order|not what it was"):
        resume(state_after(steps, shards), shards[::-1])


def test_a_hugging_face_stream_over_a_copy_loads_and_over_another_file_warns(datasets, tmp_path):
    def stream(folder, first):
        (path := tmp_path / folder / "rows.jsonl").parent.mkdir()
        path.write_text("".join(f'{{"x": {first + n}}}\n' for n in range(8)))
        return [datasets.IterableDataset.from_generator(lines, gen_kwargs={"path": str(path)})]

    def lines(path):
        yield from map(json.loads, Path(path).read_text().splitlines())

    state = state_after(1, stream("here", 0))
    assert resume(state, stream("copy", 0)) == [[4, 5, 6, 7]]
    with pytest.warns(UserWarning, match="may be from other data"):
        resume(state, stream("other", 50))


def grain_shards(function, size):
    grain = pytest.importorskip("grain")
    rows = grain.MapDataset.range(2 * size).shuffle(seed=1).map(function)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return [rows[index::2].to_iter_dataset(options).filter(bool) for index in range(2)]


def test_grain_shards_resume_exactly():
    expected = oracle(grain_shards(int, 10), 4)
    assert check_every_position(lambda: grain_shards(int, 10)) == [expected] * 3


def test_grain_shards_are_not_read_again_up_to_their_position():
    seen = []
    state = state_after(24, grain_shards(int, 1300), count=100)
    rest = resume(state, grain_shards(lambda n: seen.append(n) or n, 1300), count=100)
    assert rest == oracle(grain_shards(int, 1300), 100)[24:]
    assert len(seen) <= 200 + 100 + 5  # the rest, the signature's batch, a shard's first rows


@pytest.mark.parametrize("steps", [1, 2])
def test_a_torchdata_nodes_loader_resumes(steps):
    nodes = pytest.importorskip("torchdata.nodes")
    state = state_after(steps, [nodes.Loader(nodes.IterableWrapper(range(8)))])
    rest = resume(state, [nodes.Loader(nodes.IterableWrapper(range(8)))])
    assert rest == [[0, 1, 2, 3], [4, 5, 6, 7]][steps:]
