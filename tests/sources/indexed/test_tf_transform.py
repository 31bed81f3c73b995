import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, MixedDataset
from dtensor_input.testing import assert_resumable
from tests.sources.indexed.helpers import columns_of, load, rows_of


def test_it_is_traced_once_after_transform_and_equals_the_function_of_each_row():
    pixels = np.random.default_rng(0).integers(256, size=(10, 4, 6, 3), dtype=np.uint8)
    data = {"png": [tf.io.encode_png(image).numpy() for image in pixels], "n": range(10)}
    traces = []

    def decode(example, seed):
        traces.append((seed.dtype, seed.shape))
        image = tf.io.decode_png(example["png"], 3)
        if example["n"] % 4 == 0:
            image = image[:, ::-1]
        return image, {"n": example["n"], "text": tf.strings.as_string(example["n"]), "half": 0.5}

    def double(example, rng):
        return {**example, "n": 2 * example["n"]}

    images = [(image if n % 2 else image[:, ::-1]).tolist() for n, image in enumerate(pixels)]
    rest = {
        "n": list(range(0, 20, 2)),
        "text": [b"%d" % n for n in range(0, 20, 2)],
        "half": [0.5] * 10,
    }
    dataset = IndexedDataset(data, transform=double, tf_transform=decode, num_workers=1)
    assert columns_of(dataset) == (
        (images, rest),
        ("uint8", {"n": "int64", "text": "object", "half": "float32"}),
    )
    assert traces == [(tf.int64, [2])]


def test_its_seed_depends_on_seed_epoch_and_position_alone():
    def seeds(size, epoch=0, steps=None, **options):
        data = IndexedDataset(
            range(12), tf_transform=lambda _, seed: seed, **{"seed": 1, **options}
        )
        dataset = load(data, size)
        dataset.set_epoch(epoch)
        return rows_of(dataset, steps)

    first = seeds(4)
    assert first[0] == [3464140284907440747, 3714007903155137455]
    assert seeds(5) == seeds(4, shuffle=True) == first
    assert seeds(8, steps=3, repeat=True) == first + seeds(4, epoch=1)
    assert len(set(np.ravel([first, seeds(4, epoch=1), seeds(4, seed=2)]))) == 72


def test_random_results_resume_from_every_step():
    def noisy(row, seed):
        return tf.cast(row, tf.float32) + tf.random.stateless_uniform([], seed)

    assert_resumable(lambda: load(IndexedDataset(range(7), shuffle=True, tf_transform=noisy)))


def test_rows_and_results_may_vary_in_every_dimension():
    # The first batch is even, so its shape is traced, and then proves to vary.
    shapes = [(2, 3), (2, 3), (1, 3), (4, 3), (2, 5), (2, 5), (3, 1)]
    rows = [np.arange(a * b, dtype=np.int16).reshape(a, b) + 2 for a, b in shapes]
    signature = tf.TensorSpec([None, None, None], tf.int16)
    data = IndexedDataset(
        rows, tf_transform=lambda row, _: tf.transpose(row), output_signature=signature
    )
    assert columns_of(data, 2, padded=True)[0] == [row.T.tolist() for row in rows]

    images = [np.full((*shape, 1), 7, np.uint8) for shape in shapes]
    pngs = [tf.io.encode_png(image).numpy() for image in images]
    data = IndexedDataset(pngs, tf_transform=lambda png, _: tf.io.decode_png(png, 1))
    assert load(data, 2, padding_values=0).element_spec[0].shape == [2, None, None, 1]
    assert columns_of(data, 2, padded=True)[0] == [image.tolist() for image in images]
    with pytest.raises(ValueError, match=r"\(4, 3, 1\) in row 3 but \(1, 3, 1\).*padding_values"):
        columns_of(data, 2)


@pytest.mark.parametrize(
    "draw",
    [
        lambda image: tf.random.uniform([]),
        tf.image.random_flip_left_right,
        lambda image: tf.cond(image[0, 0, 0] > 0, lambda: tf.random.normal([]), lambda: 0.0),
    ],
)
def test_a_stateful_random_op_is_a_warning(draw):
    with pytest.warns(UserWarning, match="stateful Random.*stateless"):
        load(IndexedDataset(np.ones((4, 2, 2, 1)), tf_transform=lambda image, _: draw(image)))


def test_an_error_names_the_row_and_the_cause_and_is_no_end():
    def parse(text, seed):
        return tf.strings.to_number(text, tf.int32)

    iterator = iter(load(IndexedDataset([*"012345", "six", "7"], tf_transform=parse)))
    assert rows_of(iterator, 1) == [0, 1, 2, 3]
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"string: six\nRaised in tf_transform, on row 6"
    ):
        next(iterator)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda row: row, TypeError, "tf_transform, while it was traced"),
        (lambda row, seed: None, TypeError, "its result is None"),
        (lambda row, seed: {"x": tf.ragged.range([2])}, TypeError, r"\['x'\] is a RaggedTensor"),
        (lambda row, seed: row.numpy(), AttributeError, "while it was traced"),
    ],
)
def test_a_function_that_cannot_be_traced_is_refused_at_once(function, error, message):
    with pytest.raises(error, match=message):
        load(IndexedDataset(range(4), tf_transform=function))


def test_each_source_of_a_mix_brings_its_own():
    def parse(text, seed):
        return {"x": tf.strings.to_number(tf.strings.split(text), tf.int64)}

    sources = {
        "text": IndexedDataset(["2 3", "4", "5 6 7"], tf_transform=parse),
        "ready": IndexedDataset([{"x": [8]}, {"x": [9, 9]}]),
    }
    mix = MixedDataset(sources, {"text": 1, "ready": 1}, length=6, source_key="from", num_workers=1)
    assert columns_of(mix, padded=True)[0] == {
        "x": [[8], [2, 3], [9, 9], [4], [8], [5, 6, 7]],
        "from": [1, 0] * 3,
    }
