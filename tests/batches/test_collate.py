import collections
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dtensor_input import IndexedDataset
from dtensor_input.batches.collate import Collator
from dtensor_input.core import buffers
from dtensor_input.tables.opening import open_table
from tests.sources.indexed.helpers import columns_of, load

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
Pair = collections.namedtuple("Pair", "left right")


def collated(examples, size=4, padded=False, **options):
    return columns_of(IndexedDataset(examples, **options), size, padded=padded)


def spec(shape, dtype):
    import tensorflow as tf

    return tf.TensorSpec(shape, dtype)


def test_nested_structures_and_default_dtypes():
    examples = [
        {"z": Pair(i, i / 2), "a": ([i, 1], {"flag": i > 0}), "n": np.int8(i), "c": 1j * i}
        for i in range(3)
    ]
    values, dtypes = collated(examples)
    assert values == {
        "z": Pair([0, 1, 2], [0, 0.5, 1]),
        "a": ([[0, 1], [1, 1], [2, 1]], {"flag": [False, True, True]}),
        "n": [0, 1, 2],
        "c": [0, 1j, 2j],
    }
    assert type(values["z"]) is Pair
    assert dtypes == {
        "z": Pair("int64", "float32"),
        "a": ("int64", {"flag": "bool"}),
        "n": "int8",
        "c": "complex64",
    }


@quick
@given(st.lists(st.text() | st.binary(), min_size=1, max_size=9))
def test_strings_arrive_byte_for_byte(texts):
    texts = [*texts, "end\0", b"\0\0", "\N{GRINNING FACE}"]
    expected = [text.encode() if isinstance(text, str) else text for text in texts]
    assert collated(texts)[0] == expected
    assert collated([[text, text] for text in texts])[0] == [[text, text] for text in expected]
    assert collated(texts, collate_fn=lambda batch: {"s": batch})[0] == {"s": expected}
    assert collated(np.array(texts, object))[0] == expected


def test_other_kinds_of_string():
    assert collated(np.array([["é", ""], ["ab", "c"]]))[0] == [[b"\xc3\xa9", b""], [b"ab", b"c"]]
    assert collated([bytearray(b"a\0"), np.bytes_(b"b"), np.str_("c")])[0] == [b"a\0", b"b", b"c"]
    assert collated(["\udc80"])[0] == [b"\xed\xb2\x80"]


@quick
@given(st.data(), st.sampled_from(["u1", ">i4", "f2", "f8", "?", "u8"]))
def test_rows_of_any_length_keep_values_and_dtype(data, dtype):
    shapes = st.tuples(st.integers(0, 3), st.just(2))
    row = arrays.arrays(dtype, shapes, elements={"allow_nan": False})
    rows = data.draw(st.lists(row, min_size=1, max_size=9))
    assert collated(rows, padded=True) == ([r.tolist() for r in rows], np.dtype(dtype).name)


def test_empty_lists_take_the_rank_and_dtype_of_the_rest():
    boxes = [[], [[0.5, 1]], [], []]
    assert collated(boxes, 2, padded=True) == (boxes, "float32")
    assert collated([["a"], [], [], []], 2, padded=True) == ([[b"a"], [], [], []], "object")


def test_python_numbers_take_the_declared_dtype_unrounded():
    signature = spec([None], "float64"), spec([4, 1], "uint8"), spec([None], "uint64")
    examples = [(0.1, [255], 2**64 - 1), (1, [True], 1)]
    assert collated(examples, output_signature=signature) == (
        ([0.1, 1.0], [[255], [1]], [2**64 - 1, 1]),
        ("float64", "uint8", "uint64"),
    )
    assert collated([0.5, 1, 2, 3], 2) == ([0.5, 1, 2, 3], "float32")
    assert collated([np.int16(3), 0]) == ([3, 0], "int16")


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        ([{"x": 1}, {"x": None}], ValueError, r"row 1, element\['x'\] holds None"),
        ([[1], [1], [1], [None]], ValueError, "row 3, element holds None"),
        ([{"x": 1}, {"y": 1}], ValueError, r"dict of \['y'\] in row 1 but a dict of \['x'\]"),
        ([{"x": 1}] * 2 + [{"y": 1}] * 2, ValueError, r"starts with row 2 has the leaves.*'y'"),
        ([(1, 2), (1,)], ValueError, "tuple of 1 in row 1"),
        ([1, {"x": 1}], TypeError, "row 1, element holds the dict"),
        ([1, "a"], TypeError, "int64 in row 0 but string in row 1"),
        ([[1, "a"]], TypeError, "row 0, element holds the str 'a'"),
        ([["a", 1]], TypeError, "row 0, element holds the int 1"),
        ([[np.int8(1), "a"]], TypeError, "row 0, element holds the int"),
        ([object()], TypeError, "row 0, element holds the object"),
        ([np.datetime64("2020")], TypeError, "dtype datetime64"),
        ([[[1], [1, 2]]], ValueError, "row 0, element is a list whose items differ"),
        ([[1], [1, 2]], ValueError, r"\(2,\) in row 1 but \(1,\) in row 0.*padding_values"),
        ([[1], [1], [1, 2], [1, 2]], ValueError, r"\(2,\) in row 2.*\(1,\).*padding_values"),
        ([[1], [[1]]], ValueError, "row 1.*number of dimensions"),
        ([np.int8(1), np.int16(1)], TypeError, "int16 in row 1 but int8 in row 0"),
        ([np.int8(1), 300], TypeError, "int64 in row 1 but int8 in row 0"),
        ([np.int8(1)] * 2 + [np.int16(1)] * 2, TypeError, "int16 in row 2.*dtype int8"),
        ([1, 2, 3, 4.5], TypeError, "holds 4.5 in row 3.*output_signature"),
        ([1, 2**63], TypeError, f"holds {2**63} in row 1"),
        ([-1, 2**63], ValueError, "64 bits"),
        ([{}], ValueError, "at least one array"),
    ],
)
def test_bad_examples_are_named(examples, error, message):
    with pytest.raises(error, match=message):
        collated(examples, 2)


def test_only_the_second_dimension_of_a_padded_leaf_may_vary():
    rows = [np.ones((1, 2)), np.ones((3, 2)), np.ones((2, 2)), np.ones((2, 5))]
    dataset = load(IndexedDataset(rows), 2, padding_values=0)
    assert dataset.element_spec[0] == spec([2, None, 2], "float64")
    with pytest.raises(ValueError, match=r"\(2, 5\) in row 3.*\(None, 2\).*output_signature"):
        list(dataset)
    signature = spec([None, None, None], "float64")
    assert collated(rows, 2, True, output_signature=signature)[0] == [r.tolist() for r in rows]


@pytest.mark.parametrize(
    ("signature", "error", "message"),
    [
        (lambda: spec([None, 3], "int64"), ValueError, r"\(2,\) in row 0.*output_signature.*\(3,"),
        (lambda: spec([None, 2], "int8"), TypeError, "holds 300 in row 1"),
        (lambda: spec([None, 2], "string"), TypeError, "dtype string"),
        (lambda: {"x": spec([None, 2], "int64")}, ValueError, "same structure"),
        (lambda: spec([2], "int64"), ValueError, "describes a batch.*global_batch_size=4"),
        (lambda: spec(None, "int64"), ValueError, "known rank"),
        (lambda: spec([], "int64"), ValueError, "batch dimension"),
        (lambda: ("int64",), TypeError, r"output_signature\[0\] must be a tf.TensorSpec"),
    ],
)
def test_output_signature_is_checked(signature, error, message):
    with pytest.raises(error, match=message):
        collated([[1, 2], [3, 300]], output_signature=signature())


def test_collate_fn_may_return_tensorflow_tensors_mappings_and_lists():
    import tensorflow as tf

    def collate(batch, scale):
        return collections.UserDict(
            dense=tf.constant(batch, tf.bfloat16) * scale,
            text=tf.constant([f"{i}\0" for i in batch]),
            ragged=tf.ragged.constant([[i] * i for i in batch]),
            lists=[[i] * (i + 1) for i in batch],
        )

    values, dtypes = collated([1, 2, 0], 2, True, collate_fn=collate, collate_fn_args={"scale": 2})
    assert values == {
        "dense": [2, 4, 0],
        "text": [b"1\0", b"2\0", b"0\0"],
        "ragged": [[1], [2, 2], []],
        "lists": [[1, 1], [2, 2, 2], [0]],
    }
    assert dtypes == {"dense": "bfloat16", "text": "object", "ragged": "int32", "lists": "int64"}


def test_torch_examples_and_collation():
    torch = pytest.importorskip("torch")
    examples = [(torch.full([2], i, dtype=torch.bfloat16).requires_grad_(), i) for i in range(3)]
    expected = ([[0, 0], [1, 1], [2, 2]], [0, 1, 2]), ("bfloat16", "int64")
    assert collated(examples, 2) == expected
    assert collated(examples, 2, collate_fn=torch.utils.data.default_collate) == expected


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (lambda batch: {"x": np.zeros(1)}, r"\['x'\] has shape \(1,\).*row 0.*here 3"),
        (lambda batch: {"x": batch, "n": 3}, r"\['n'\] has shape \(\)"),
        (lambda batch: None, "holds None"),
    ],
)
def test_collate_fn_must_give_a_row_for_each_example(collate, message):
    with pytest.raises(ValueError, match=message):
        collated([1, 2, 3], collate_fn=collate)


def test_batches_survive_buffers_that_user_code_reuses():
    scratch = {name: np.zeros(4, np.int64) for name in ("data", "transform", "collate")}

    class Data:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            scratch["data"][:] = index
            return {"x": scratch["data"]}

    def transform(example, rng):
        return np.add(example["x"], 10, out=scratch["transform"])

    def collate(batch):
        scratch["collate"][:] = [row[0] for row in batch]
        return scratch["collate"]

    assert collated(Data(), transform=transform, collate_fn=collate)[0] == list(range(10, 18))


@pytest.mark.parametrize("as_columns", [False, True])
def test_a_transform_that_works_in_place_leaves_the_data_alone(as_columns):
    def transform(example, rng):
        example["x"] += 1
        example["y"].append(1)
        return example

    data = [{"x": np.zeros(2), "y": [0]} for _ in range(4)]
    if as_columns:
        data = {"x": np.zeros((4, 2)), "y": [[0] for _ in range(4)]}
    before = pickle.dumps(data)
    assert collated(data, transform=transform)[0] == {"x": [[1, 1]] * 4, "y": [[0, 1]] * 4}
    assert pickle.dumps(data) == before


@pytest.mark.parametrize("collate", [None, np.stack])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, list])
def test_leaves_can_be_aliased_by_tensors(kind, shuffle, collate):
    data = kind(np.ones((8, 3), np.float32))
    table = open_table(data, None)
    for rows in np.array([5, 0, 2, 7, 1, 6, 4, 3] if shuffle else range(8)).reshape(2, 4):
        leaf = Collator(collate, None)(table.examples(rows), str) if collate else table.batch(rows)
        assert leaf.flags.writeable and leaf.flags.c_contiguous
        assert leaf.ctypes.data % buffers.ALIGNMENT == 0
        assert not any(np.shares_memory(leaf, row) for row in data)


@pytest.mark.parametrize("kind", ["array", "objects", "collated", "stream", "tf.data"])
def test_a_true_counts_as_one_whatever_its_byte(mesh, kind):
    import tensorflow as tf

    from dtensor_input import DTensorDataset, StreamDataset, to_numpy

    masks = np.full((4, 8), 255, np.uint8).view(bool)
    data = {
        "array": lambda: IndexedDataset(masks),
        "objects": lambda: IndexedDataset(list(masks)),
        "collated": lambda: IndexedDataset(range(4), collate_fn=lambda _: masks),
        "stream": lambda: StreamDataset([list(masks)]),
        "tf.data": lambda: tf.data.Dataset.from_tensor_slices(masks),
    }[kind]()
    with DTensorDataset(data, mesh=mesh, global_batch_size=4, batch_dim="batch") as dataset:
        assert to_numpy(tf.cast(next(iter(dataset)), tf.int32)).sum() == 32


@pytest.mark.parametrize("place", ["data", "collate_fn"])
@pytest.mark.parametrize("kind", ["SystemExit", "GeneratorExit", "OutOfRangeError"])
def test_an_error_does_not_pass_for_an_end(place, kind):
    import tensorflow as tf

    errors = [SystemExit(0), GeneratorExit(), tf.errors.OutOfRangeError(None, None, "no more")]

    def fail(*_):
        raise next(error for error in errors if type(error).__name__ == kind)

    failing = type("Failing", (), {"__len__": lambda _: 4, "__getitem__": fail})()
    with pytest.raises(RuntimeError, match=rf"(?s)User code raised .*{kind}.*{place}.* row 0"):
        collated(failing) if place == "data" else collated(range(4), collate_fn=fail)
