"""Order, epochs, the first batch's peek and bad input."""

import array
import collections
import itertools
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dtensor_input import InputError, StreamDataset
from tests.sources.stream.shards import (
    STYLES,
    Counting,
    Marked,
    Plain,
    Reshuffling,
    listed,
    opened,
    oracle,
    read,
    resume,
    saved,
    shards_of,
    state_after,
)
from tests.support.processes import worker_processes

SIZES = [13, 0, 4, 3, 22, 7, 2]


def mixed(sizes=SIZES):
    return [
        style(1000 * i, size) for i, (style, size) in enumerate(zip(STYLES, sizes, strict=True))
    ]


def test_the_oracle_on_an_example_worked_by_hand():
    shards = [[1, 2, 3, 4, 5], [], [6], [7, 8, 9]]
    assert oracle(shards, 2) == [[1, 2], [7, 8], [3, 4], [5, 6], [9]]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(STYLES), st.integers(0, 12)), max_size=5), st.integers(1, 5)
)
def test_rows_come_in_the_promised_order(kinds, count):
    def make():
        return [style(1000 * i, size) for i, (style, size) in enumerate([*kinds, (listed, 1)])]

    plain = make()
    with opened(make(), count) as dataset:
        for epoch in range(3):
            assert read(dataset) == oracle(plain, count, epoch)


@pytest.mark.parametrize("num_workers", [1, 3])
def test_workers_give_the_same_batches_in_every_epoch(num_workers):
    plain = mixed()
    with opened(mixed(), num_workers=num_workers) as dataset:
        for epoch in range(3):
            assert read(dataset, epoch) == oracle(plain, 4, epoch)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_after_an_abandoned_epoch_the_next_is_whole(num_workers):
    sizes = [13, 9, 12, 9, 22, 8, 9]
    with opened(mixed(sizes), prefetch=100, num_workers=num_workers) as dataset:
        read(dataset, steps=1)
        assert read(dataset, 1) == oracle(mixed(sizes), 4, 1)


def test_an_epoch_that_is_run_again_repeats_itself():
    with opened(shards_of(Reshuffling, [9, 6])) as dataset:
        first, second = read(dataset, 0), read(dataset, 1)
        assert first != second
        assert read(dataset, 1) == second
        assert read(dataset, 0) == first


def test_a_short_step_that_will_be_dropped_is_not_collated():
    sizes = []
    with opened(
        [range(6), range(3)], last_batch="drop", collate_fn=lambda x: sizes.append(len(x)) or x
    ) as dataset:
        assert read(dataset) == [[0, 1, 2, 3], [4, 5, 0, 1]]
    assert set(sizes) == {4}


def test_a_shard_may_reuse_its_buffer():
    def fill():
        buffer = np.zeros(2, np.int64)
        for buffer[0] in range(6):
            yield buffer

    with opened([fill()]) as dataset:
        assert [row[0] for batch in read(dataset) for row in batch] == list(range(6))


@pytest.mark.parametrize(
    "make",
    [
        lambda buffer: collections.UserDict({0: buffer}),
        lambda buffer: [7, buffer, "text"],
        lambda buffer: collections.deque([buffer]),
    ],
)
@pytest.mark.parametrize(
    "kind", [np.array, bytearray, collections.deque, lambda x: array.array("i", x)]
)
def test_a_reused_buffer_may_be_of_any_kind_and_in_any_container(make, kind):
    def fill():
        buffer = kind([0])
        for buffer[0] in range(6):
            yield make(buffer)

    def collate(examples):
        return [int(example[len(example) // 2][0]) for example in examples]

    with opened([fill()], collate_fn=collate) as dataset:
        assert read(dataset) == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize(("module", "make"), [("pandas", "DataFrame"), ("pyarrow", "table")])
def test_a_table_is_refused_as_a_shard(module, make):
    table = getattr(pytest.importorskip(module), make)({"x": [1, 2, 3, 4]})
    with pytest.raises(TypeError, match=r"shards\[0\] .* over its columns.*IndexedDataset"):
        StreamDataset([table])


def test_the_peek_loses_nothing_of_a_one_shot_generator_even_if_collation_changes_it():
    def collate(examples):
        return [example.pop("x") for example in examples]

    stream = StreamDataset([({"x": x} for x in range(6))], collate_fn=collate)
    with opened(stream), opened(stream) as dataset:
        assert dataset.element_spec[0].dtype == np.int64
        assert read(dataset, epoch=3) == [[0, 1, 2, 3], [4, 5]]


def test_the_peek_does_not_read_a_shard_without_state_twice():
    reads = []

    class Logged:
        def __iter__(self):
            return (reads.append(row) or row for row in range(6))

    with opened([Logged()]) as dataset:
        read(dataset)
    assert reads == list(range(6))


@pytest.mark.parametrize("size", [9, 20_000])
def test_shards_with_state_stay_as_they_were_given(size):
    shards = shards_of(Reshuffling, [size, 5])
    expected = oracle(shards_of(Reshuffling, [size, 5]), size // 2)
    for num_workers in (0, 1, 0):
        with opened(shards, size // 2, num_workers=num_workers) as dataset:
            assert read(dataset) == expected
    assert oracle(shards, size // 2) == expected


def test_a_shard_that_was_read_before_begins_where_its_own_iter_would():
    shards = shards_of(Marked, [9, 5])
    expected = oracle(shards, 4)
    with opened(shards) as dataset:
        assert read(dataset) == expected


@pytest.mark.parametrize("shape", [(10**7,), (10**5, 1)])
def test_copies_of_a_shard_share_its_bulk_data(shape):
    seen = set()

    class Holder(Counting):
        def example(self, number):
            seen.add(id(self.data))
            return self.data.flat[number]

    shard = Holder(0, 8)
    shard.data = np.arange(shape[0]).reshape(shape)
    with opened([shard]) as dataset:
        assert read(dataset) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert seen == {id(shard.data)}


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_large_order_may_be_shuffled_in_place(kind):
    class Shuffling:
        def __init__(self):
            self.at, self.order = 0, kind(range(10_000))
            self.row = lambda place, order=self.order: order[place]

        def __iter__(self):
            np.random.default_rng(0).shuffle(self.order)
            while self.at < 12:
                self.at += 1
                yield self.row(self.at - 1)

        def state_dict(self):
            return self.at

        def load_state_dict(self, at):
            self.at = at

    expected = np.reshape(list(Shuffling()), (3, 4)).tolist()
    with opened([Shuffling()]) as dataset:
        iterator = iter(dataset)
        assert read(iterator, steps=1) == expected[:1]
        dataset.load_state_dict(saved(iterator))
        assert read(dataset) == expected[1:]


def test_a_shard_may_hold_an_open_file(tmp_path):
    class Lines:
        def __init__(self, file):
            self.file = file

        def __iter__(self):
            yield from map(int, iter(self.file.readline, b""))
            self.file.seek(0)

        def state_dict(self):
            return self.file.tell()

        def load_state_dict(self, offset):
            self.file.seek(offset)

    (tmp_path / "lines").write_text("\n".join("012345"))
    with (tmp_path / "lines").open("rb") as file, opened([Lines(file)]) as dataset:
        assert file.tell() == 0
        read(dataset, steps=1)
        assert [read(dataset, epoch) for epoch in (1, 2)] == [[[0, 1, 2, 3], [4, 5]]] * 2
        with pytest.raises(TypeError, match=r"pickling failed.*num_workers=0"):
            opened([Lines(file)], num_workers=1)


def test_no_worker_is_started_without_a_shard_to_read():
    before = worker_processes()
    with opened([range(4)] * 2, num_workers=5) as dataset:
        read(dataset)
        assert len(worker_processes() - before) == 2
    assert worker_processes() <= before


class Wrapper:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


class NeverResets(Counting):
    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield self.at


class NeverResetsWithEpochs(NeverResets, Plain):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: (row for row in range(6)),
        lambda: iter(range(6)),
        lambda: Wrapper(iter(range(6))),
        lambda: NeverResets(0, 6),
        lambda: NeverResetsWithEpochs(0, 6),
    ],
)
def test_a_shard_that_cannot_start_over_is_an_error_in_its_second_epoch(make):
    with opened([make()]) as dataset:
        assert len(read(dataset)) == 2
        with pytest.raises(InputError, match=r"Shard 0 .*one-shot"):
            read(dataset, 1)


def test_a_half_read_generator_does_not_pass_for_a_new_epoch():
    with opened([itertools.count()]) as dataset:
        read(dataset, steps=1)
        with pytest.raises(InputError, match="one-shot"):
            read(dataset, 1, steps=1)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_exception_arrives_after_the_batches_before_it_with_its_row(num_workers):
    class Broken(Counting):
        def example(self, number):
            return {}["missing"] if number == 9 else number

    with opened([[], Broken(0, 20)], num_workers=num_workers) as dataset:
        iterator = iter(dataset)
        assert read(iterator, steps=2) == [[0, 1, 2, 3], [4, 5, 6, 7]]
        with pytest.raises(KeyError, match="row 9 of shard 1"):
            next(iterator)


class Exiting(Counting):
    """Calls sys.exit(0) in the method `where`, from row `row` on."""

    def __init__(self, where, row):
        super().__init__(0, 20)
        self.where, self.row = where, row

    def passing(self, where, value):
        return sys.exit(0) if where == self.where and self.at >= self.row else value

    def example(self, number):
        return self.passing("__iter__", number)

    def state_dict(self):
        return self.passing("state_dict", super().state_dict())

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.passing("load_state_dict", None)


@pytest.mark.parametrize(
    ("where", "row", "num_workers"),
    [
        *itertools.product(["__iter__", "state_dict", "load_state_dict"], [0, 6], [0]),
        ("__iter__", 6, 1),
    ],
)
def test_an_exit_is_an_error_and_never_an_end(where, row, num_workers):
    state = state_after(2, [Counting(0, 20)])
    with pytest.raises((RuntimeError, ValueError), match="SystemExit"):
        resume(state, [Exiting(where, row)], num_workers=num_workers)


def test_a_leftover_of_another_shape_names_its_shard_and_row():
    with (
        opened([[[1, 2]] * 5, [[1, 2, 3]]]) as dataset,
        pytest.raises(ValueError, match=r"row 0 of shard 1 .* row 4 of shard 0.*padding_values"),
    ):
        read(dataset)


@pytest.mark.parametrize(
    ("shards", "options", "error", "message"),
    [
        (Plain(0, 4), {}, TypeError, r"must be a list of streams, got a Plain.*\[stream\]"),
        ([], {}, ValueError, "at least one stream"),
        ([{"x": 1}], {}, TypeError, r"shards\[0\] must be a stream.*dict"),
        ([[1], "file.txt"], {}, TypeError, r"shards\[1\] must be a stream.*file.txt"),
        ([listed], {}, TypeError, "got the function"),
        ([iter([1])] * 2, {}, ValueError, r"same iterator as shards\[0\]"),
        ([iter([1])], {"num_workers": 1}, TypeError, "one-shot.*num_workers=0"),
        ([[1]], {"num_workers": -1}, ValueError, "num_workers must be at least 0"),
        ([[], []], {}, ValueError, "All shards are empty.*output_signature"),
    ],
)
def test_bad_arguments_are_refused(shards, options, error, message):
    with pytest.raises(error, match=message):
        opened(shards, **options)
