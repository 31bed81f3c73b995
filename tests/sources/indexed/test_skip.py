import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, Origin, RandomSampler, read_tokens, select, to_numpy
from tests.order.sampler_kinds import Counting
from tests.sources.indexed.helpers import load, restored, rows_of

ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "repeat": lambda: {"shuffle": True, "repeat": True},
    "our sampler": lambda: {"sampler": RandomSampler(range(22), True, seed=1)},
    "their sampler": lambda: {"sampler": Counting(22)},
}


@pytest.mark.parametrize("last_batch", ["drop", "pad"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("steps", [0, 1, 4, 5, 9])
def test_skipping_is_reading_and_throwing_away(order, last_batch, steps):
    def start():
        data = IndexedDataset(
            range(22), seed=0, transform=lambda i, rng: i + rng.random(), **ORDERS[order]()
        )
        iterator = iter(load(data, last_batch=last_batch))
        next(iterator)
        return iterator

    skipped, read = start(), start()
    skipped.skip(steps)
    length = 99 if order == "repeat" else 5 + (last_batch == "pad")
    for _ in range(min(steps, length - 1)):
        next(read)
    assert skipped.state_dict() == read.state_dict()
    assert skipped.origins() == read.origins()
    np.testing.assert_equal(
        *([to_numpy(b) for _, b in zip("abc", it, strict=False)] for it in (skipped, read))
    )


def test_a_computed_order_skips_without_reading_and_gets_past_an_error():
    reads = []

    def transform(row, rng):
        reads.append(row)
        return 1 // (row != 5) * row

    iterator = iter(load(IndexedDataset(range(10**13), transform=transform)))
    next(iterator)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    iterator.skip(10**12 // 4 - 1)
    assert iterator.origins()[-1] == Origin(None, 10**12 - 1, None, None)
    assert rows_of(iterator, 1) == list(range(10**12, 10**12 + 4))
    assert len(reads) < 40


@pytest.mark.parametrize("order", ORDERS)
def test_origins_are_the_rows_of_the_last_batch_however_it_was_read(order):
    iterator = iter(load(IndexedDataset(np.arange(22), seed=0, **ORDERS[order]())))
    with pytest.raises(ValueError, match="none was read or skipped"):
        iterator.origins()
    for read in [next, tf.function(lambda iterator: next(iterator))] * 3:
        rows, mask = to_numpy(read(iterator))
        expected = [
            Origin(None, row, None, None) if real else None
            for row, real in zip(rows, mask, strict=True)
        ]
        assert iterator.origins() == expected
    assert (None in expected) == (order != "repeat")


def test_origins_name_the_file_and_record_through_a_selection(tmp_path):
    for number in (0, 1):
        np.uint16([[10 * number + row + 1, 0] for row in range(4)]).tofile(
            tmp_path / f"{number}.bin"
        )
    table = read_tokens(str(tmp_path / "*.bin"), "uint16", eos=0, cache_dir=tmp_path / "cache")

    def make():
        return load(IndexedDataset({"x": select(table, [7, 2, 5, 0, 6])}, shuffle=True, seed=1), 2)

    iterator = iter(make())
    next(iterator)
    laptop = restored(make(), iterator.state_dict())
    laptop.skip(1)
    for origin, (token, _) in zip(laptop.origins(), rows_of(iterator, 1), strict=True):
        assert origin.file.endswith(f"{token // 10}.bin") and origin.record == token % 10 - 1
        assert [7, 2, 5, 0, 6][origin.index] == 4 * (token // 10) + origin.record


@pytest.mark.parametrize(
    ("steps", "error"), [(-1, ValueError), (1.5, TypeError), (2**62, ValueError)]
)
def test_a_bad_skip_changes_nothing(steps, error):
    iterator = iter(load(IndexedDataset(range(8), repeat=True)))
    with pytest.raises(error, match=r"steps|2\*\*62"):
        iterator.skip(steps)
    assert rows_of(iterator, 1) == [0, 1, 2, 3]
