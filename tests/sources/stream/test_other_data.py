"""A state that meets moved shards or other data. Any warning that is not expected fails a test."""

import dataclasses
import random

import numpy as np
import pytest

from tests.sources.stream.shards import (
    STYLES,
    Counting,
    Reshuffling,
    opened,
    oracle,
    read,
    resume,
    saved,
    shards_of,
    state_after,
)

END = 99  # steps, to save between two epochs


class Lines(Counting):
    def __init__(self, path, rows=None):
        if rows is not None:
            path.parent.mkdir(exist_ok=True)
            path.write_text(" ".join(map(str, rows)))
        super().__init__(0, len(path.read_text().split()))
        self.path = path

    def example(self, number):
        return {"x": int(self.path.read_text().split()[number]), "file": str(self.path)}


class Augmented(Counting):
    def example(self, number):
        return {"x": number, "noise": np.random.rand(2), "flip": random.random() < 0.5}


class Noise(Counting):
    def example(self, number):
        return random.random()


@pytest.mark.parametrize("style", [*STYLES, Augmented])
@pytest.mark.parametrize("steps", [1, 5, END])
def test_shards_in_another_order_are_refused(style, steps):
    state, (first, *others) = (
        state_after(steps, shards_of(style, [9] * 3)),
        shards_of(style, [9] * 3),
    )
    with pytest.raises(ValueError, match=r"shard 0 is now shard 2|Shard 0 is not what it was"):
        resume(state, [*others, first])


def test_the_order_is_still_known_after_epochs_and_loads_and_in_workers():
    shards = shards_of(Counting, [8, 8])
    with opened(shards) as dataset:
        dataset.load_state_dict(state_after(3, shards))
        read(dataset), read(dataset), read(dataset, steps=1)
        state = saved(dataset)
    with pytest.raises(ValueError, match="shard 0 is now shard 1"):
        resume(state, shards[::-1], num_workers=2)


@dataclasses.dataclass
class Record:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        str,
        float,
        np.int16,
        lambda n: b"%d" % n,
        lambda n: np.full((2, 2), n),
        lambda n: np.array([str(n)], object),
        lambda n: [1, [n]],
        lambda n: (object(), {"a": Record(n)}),
    ],
)
def test_shards_are_told_apart_by_values_of_any_kind(wrap):
    class Wrapped(Counting):
        def example(self, number):
            return wrap(number)

    shards, options = shards_of(Wrapped, [8, 8]), {"collate_fn": lambda rows: [0] * len(rows)}
    state = state_after(1, shards, **options)
    assert len(resume(state, shards, **options)) == 3
    with pytest.raises(ValueError, match="another order"):
        resume(state, shards[::-1], **options)


@pytest.mark.parametrize("steps", [1, END])
def test_a_copy_loads_and_another_file_gets_one_warning(tmp_path, steps):
    def shards(folder, first):
        return [Lines(tmp_path / folder / "a", range(8)), Lines(tmp_path / folder / "b", first)]

    state = state_after(steps + 1, shards("here", range(10, 18)))
    expected = resume(state, shards("here", range(10, 18)))
    assert resume(state, shards("copy", range(10, 18))) == expected
    other = shards("other", range(50, 58))
    with opened(other) as dataset:
        with pytest.warns(UserWarning, match=r"other data: the first rows of shards \[1\]"):
            dataset.load_state_dict(state)
        later = saved(dataset)
    assert resume(later, other) == resume(state, other, check_data=False)


@pytest.mark.parametrize("style", [Augmented, Noise])
def test_shards_with_random_values_load(style):
    random.seed(0)
    state = state_after(7, shards_of(style, [12] * 5))
    assert len(resume(state, shards_of(style, [12] * 5))) == 8


def test_equal_shards_load():
    assert len(resume(state_after(3, [Counting(0, 8)] * 2), [Counting(0, 8)] * 2)) == 1


def test_first_rows_that_can_no_longer_be_read_do_not_stop_a_load():
    class Expired(Counting):
        def example(self, number):
            return {}["gone"] if number == 1000 else number

    state = state_after(2, shards_of(Counting, [8, 8]))
    assert resume(state, shards_of(Expired, [8, 8])) == oracle(shards_of(Counting, [8, 8]), 4)[2:]


def test_an_order_without_a_seed_is_not_taken_for_other_data():
    with opened([Reshuffling(0, 50, None)]) as dataset:
        read(dataset)
        state, expected = saved(dataset), read(dataset)
    assert resume(state, [Reshuffling(0, 50, None)]) == expected


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_check_data_false_accepts_a_repair_of_shards_that_are_read_again(steps):
    state, repaired = state_after(steps, [range(10), range(3)]), [range(1, 11), range(5, 8)]
    with opened(repaired, check_data=False) as dataset:
        dataset.load_state_dict(state)
        later = saved(dataset)
        assert read(dataset) == oracle(repaired, 4)[steps:]
    assert resume(later, repaired) == oracle(repaired, 4)[steps:]
    with pytest.raises(ValueError, match="Shard 0 is not what it was"):
        resume(state, [range(3), range(3)], check_data=False)
