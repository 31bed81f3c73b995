"""Order, epochs, the first batch's peek and bad input, without a mesh."""

import array
import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dtensor_input import InputError, StreamDataset
from dtensor_input.core.types import LeafSpec
from tests.sources.stream.test_stream_kit import (
    STYLES,
    Counting,
    Loop,
    Marked,
    Plain,
    Reshuffling,
    bound,
    listed,
    oracle,
    shards_of,
)
from tests.support.processes import worker_processes

SIZES = [13, 0, 4, 3, 22, 7, 2]


def mixed(sizes=SIZES):
    return [
        style(1000 * i, size) for i, (style, size) in enumerate(zip(STYLES, sizes, strict=True))
    ]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(STYLES), st.integers(0, 12)), min_size=3, max_size=7),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_every_group_gives_its_shards_rows_in_the_promised_order(kinds, count, groups):
    def make():
        return [style(1000 * i, size) for i, (style, size) in enumerate([*kinds, (listed, 1)])]

    for group in range(groups):
        plain = make()[group::groups]
        with bound(make(), count, group, groups) as source:
            for epoch in range(3):
                assert Loop(source, epoch).rest() == oracle(plain, count, epoch)


@pytest.mark.parametrize("num_workers", [1, 2, 3, 4])
def test_workers_give_the_same_batches_in_every_epoch(num_workers):
    plain = mixed()
    with bound(mixed(), num_workers=num_workers) as source:
        for epoch in range(3):
            assert Loop(source, epoch).rest() == oracle(plain, 4, epoch)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_after_an_abandoned_epoch_the_next_is_whole(num_workers):
    sizes = [13, 9, 12, 9, 22, 8, 9]
    with bound(mixed(sizes), num_workers=num_workers) as source:
        loop = Loop(source, ahead=100)
        loop.next()
        loop.reader.close()
        assert Loop(source, 1).rest() == oracle(mixed(sizes), 4, 1)


def test_an_epoch_that_is_run_again_repeats_itself():
    with bound(shards_of(Reshuffling, [9, 6])) as source:
        first, second = Loop(source, 0).rest(), Loop(source, 1).rest()
        assert first != second
        assert Loop(source, 1).rest() == second
        assert Loop(source, 0).rest() == first


def test_an_epoch_that_another_group_ends_does_not_depend_on_prefetch():
    def next_epoch(ahead):
        with bound(shards_of(Reshuffling, [4, 14]), pad=False) as source:
            loop = Loop(source, ahead=ahead)
            loop.next(), loop.next()
            loop.reader.read() if not ahead else None
            loop.reader.finish()
            loop.reader.close()
            return source.state_at_start(1)

    assert next_epoch(0) == next_epoch(1) == next_epoch(9)


def test_a_short_step_that_will_be_dropped_is_not_collated():
    sizes = []
    with bound(
        [range(6), range(3)], pad=False, collate_fn=lambda x: sizes.append(len(x)) or x
    ) as s:
        reader = s.open(0)
        assert [reader.read().count for _ in range(3)] == [4, 4, 1]
    assert set(sizes) == {4}


def test_a_shard_may_reuse_its_buffer():
    def fill():
        buffer = np.zeros(2, np.int64)
        for buffer[0] in range(6):
            yield buffer

    with bound([fill()]) as source:
        assert [row[0] for batch in Loop(source).rest() for row in batch] == list(range(6))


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

    with bound([fill()], collate_fn=collate) as source:
        assert Loop(source).rest() == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize(("module", "make"), [("pandas", "DataFrame"), ("pyarrow", "table")])
def test_a_table_is_refused_as_a_shard(module, make):
    table = getattr(pytest.importorskip(module), make)({"x": [1, 2, 3, 4]})
    with pytest.raises(TypeError, match=r"shards\[0\] .* over its columns.*IndexedDataset"):
        StreamDataset([table])


def test_the_peek_loses_nothing_of_a_one_shot_generator_even_if_collation_changes_it():
    def collate(examples):
        return [example.pop("x") for example in examples]

    dataset = StreamDataset([({"x": x} for x in range(6))], collate_fn=collate)
    with bound(dataset), bound(dataset) as source:
        assert source.element == LeafSpec(np.dtype(np.int64), ())
        assert Loop(source, epoch=3).rest() == [[0, 1, 2, 3], [4, 5]]


def test_the_peek_does_not_read_a_shard_without_state_twice():
    reads = []

    class Logged:
        def __iter__(self):
            return (reads.append(row) or row for row in range(6))

    with bound([Logged()]) as source:
        Loop(source).rest()
    assert reads == list(range(6))


@pytest.mark.parametrize("size", [9, 20_000])
def test_shards_with_state_stay_as_they_were_given(size):
    shards = shards_of(Reshuffling, [size, 5])
    expected = oracle(shards_of(Reshuffling, [size, 5]), size // 2)
    for num_workers in (0, 1, 0):
        with bound(shards, size // 2, num_workers=num_workers) as source:
            assert Loop(source).rest() == expected
    assert oracle(shards, size // 2) == expected


def test_a_shard_that_was_read_before_begins_where_its_own_iter_would():
    shards = shards_of(Marked, [9, 5])
    expected = oracle(shards, 4)
    with bound(shards) as source:
        assert Loop(source).rest() == expected


@pytest.mark.parametrize("shape", [(10**7,), (10**5, 1)])
def test_copies_of_a_shard_share_its_bulk_data(shape):
    seen = set()

    class Holder(Counting):
        def example(self, number):
            seen.add(id(self.data))
            return self.data.flat[number]

    shard = Holder(0, 8)
    shard.data = np.arange(shape[0]).reshape(shape)
    with bound([shard]) as source:
        assert Loop(source).rest() == [[0, 1, 2, 3], [4, 5, 6, 7]]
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
    with bound([Shuffling()]) as source:
        loop = Loop(source)
        assert loop.next() == expected[0]
        assert Loop(source, saved=loop.save()).rest() == expected[1:]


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
    with (tmp_path / "lines").open("rb") as file, bound([Lines(file)]) as source:
        assert file.tell() == 0
        Loop(source, ahead=0).next()
        assert [Loop(source, epoch).rest() for epoch in (1, 2)] == [[[0, 1, 2, 3], [4, 5]]] * 2
        with pytest.raises(TypeError, match=r"pickling failed.*num_workers=0"):
            bound([Lines(file)], num_workers=1).__enter__()


def test_a_group_of_empty_shards_learns_the_element_from_another():
    with bound([[], [np.zeros(3, np.int16)]], groups=2) as source:
        assert source.element == LeafSpec(np.dtype(np.int16), (3,))
        assert Loop(source).rest() == []
        assert source.identity() == {"kind": "stream", "shards": 2}


@pytest.mark.parametrize(("reads", "expected"), [(False, 0), (True, 2)])
def test_no_worker_is_started_without_a_shard_to_read(reads, expected):
    before = worker_processes()
    with bound([range(4)] * 2, reads=reads, num_workers=5) as source:
        if reads:
            Loop(source).rest()
        assert len(worker_processes() - before) == expected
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
    with bound([make()]) as source:
        assert len(Loop(source).rest()) == 2
        with pytest.raises(InputError, match=r"Shard 0 .*one-shot"):
            Loop(source, 1).rest()


def test_a_half_read_generator_does_not_pass_for_a_new_epoch():
    with bound([itertools.count()]) as source:
        Loop(source).next()
        with pytest.raises(InputError, match="one-shot"):
            Loop(source, 1).next()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_exception_arrives_after_the_batches_before_it_with_its_row(num_workers):
    class Broken(Counting):
        def example(self, number):
            return {}["missing"] if number == 9 else number

    with bound([[], Broken(0, 20)], num_workers=num_workers) as source:
        loop = Loop(source, ahead=0)
        assert [loop.next(), loop.next()] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        with pytest.raises(KeyError, match="row 9 of shard 1"):
            loop.next()


def test_a_leftover_of_another_shape_names_its_shard_and_row():
    with (
        bound([[[1, 2]] * 5, [[1, 2, 3]]]) as source,
        pytest.raises(ValueError, match=r"row 0 of shard 1 .* row 4 of shard 0.*padding_values"),
    ):
        Loop(source).rest()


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
        ([[1]], {"groups": 2}, ValueError, "1 shards.*2 row groups"),
        ([[], []], {}, ValueError, "All shards are empty.*output_signature"),
    ],
)
def test_bad_arguments_are_refused(shards, options, error, message):
    with pytest.raises(error, match=message), bound(shards, **options):
        pass
