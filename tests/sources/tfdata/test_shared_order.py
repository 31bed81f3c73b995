"""Under the DATA policy each row comes once, whatever is random and though the label agrees."""

import collections
import os
import time
import warnings

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import InputError
from tests.cluster.checks import by_batch, whole
from tests.sources.tfdata.generated import Dataset, Generated, plain
from tests.support.clients import on_clients
from tests.support.oracle import number, parts


def ids_of(client, steps):
    elements, masks = zip(*steps, strict=True)
    ids, masks = whole(client, [each["id"] for each in elements]), whole(client, masks)
    return np.concatenate(ids)[np.concatenate(masks)].astype(int).tolist()


def on_mesh(client, rows, dims=None, **options):
    return by_batch(rows, client.mesh(**dims or {"batch": 2}), 8, last_batch="pad", **options)


def labelled(ids):
    return ids.map(plain(lambda i: {"id": i, "label": i // 16}))


def augmented(ids):
    """As with images, nothing but the label is equal on two clients."""
    noise = plain(lambda i: {"id": float32(i) + tf.random.uniform([], 0, 0.5), "label": i // 16})
    return ids.map(noise)


def float32(i):
    return tf.cast(i, tf.float32)


def balanced(one_class, **options):
    return Dataset.range(3).interleave(plain(one_class), 3, **options)


def of_class(k):
    return Dataset.range(16 * k, 16 * k + 16)


def permutation():
    """Another on each call, with the classes in turn."""
    rng = np.random.default_rng()
    return np.stack([16 * k + rng.permutation(16) for k in range(3)], 1).ravel()


def case_randomness_at_any_depth(client):
    for i in range(48) if client.id == 0 else ():
        (client.folder / f"{i // 16}-{i}.txt").write_text(str(i))
    client.gather(None)

    def listed(k):
        names = Dataset.list_files(tf.strings.format(f"{client.folder}/{{}}-*.txt", [k]))
        return names.map(tf.io.read_file).map(plain(number))

    def halves(k):
        return Dataset.sample_from_datasets([of_class(k).take(8), of_class(k).skip(8)])

    def late(i):
        time.sleep(np.random.default_rng().random() / 500)
        return i

    def python(function):
        return plain(lambda i: tf.ensure_shape(tf.numpy_function(function, [i], tf.int64), []))

    captured, own = Dataset.range(16).shuffle(16), permutation()
    elements = Dataset.from_tensor_slices([of_class(k).shuffle(16) for k in range(3)])
    pipelines = {
        "shuffle": balanced(lambda k: of_class(k).shuffle(16)),
        "list_files": balanced(listed),
        "sample_from_datasets": balanced(halves),
        "captured": balanced(lambda k: captured.map(plain(lambda i: 16 * k + i))),
        "elements, under a shuffle": elements.interleave(plain(lambda rows: rows), 3).shuffle(2),
        "an op": balanced(
            lambda k: Dataset.from_tensor_slices(tf.random.shuffle(tf.range(16 * k, 16 * k + 16)))
        ),
        "an op on batches": Dataset.range(48).batch(16).map(tf.random.shuffle).unbatch(),
        "windows": Dataset.range(48).group_by_window(
            plain(lambda i: i // 16), plain(lambda _, rows: rows.shuffle(16)), 16
        ),
        "timing": balanced(of_class).map(python(late), 4, deterministic=False),
        "a generator": Dataset.from_generator(permutation, tf.int64, []),
        "a Python function": Dataset.range(48).map(python(own.__getitem__)),
        "a seed of each client": balanced(lambda k: of_class(k).shuffle(16, seed=client.id)),
        "an array": Dataset.from_tensor_slices(own),
    }
    for name, ids in pipelines.items():
        assert sorted(ids_of(client, on_mesh(client, augmented(ids)))) == list(range(48)), name


def case_the_class_balanced_reader_in_every_epoch_and_across_a_save(client):
    def make(dims):
        return on_mesh(client, labelled(balanced(lambda k: of_class(k).shuffle(16))), dims)

    for dims in ({"batch": 2}, {"batch": 4, "model": 2}):
        dataset = make(dims)
        first, iterator = ids_of(client, dataset), iter(dataset)
        before = ids_of(client, [next(iterator), next(iterator)])
        state, rest = iterator.state_dict(), ids_of(client, iterator)
        assert first != before + rest
        assert sorted(first) == sorted(before + rest) == list(range(48))
        dataset = make(dims)
        dataset.load_state_dict(state)
        assert ids_of(client, dataset) == rest


def case_a_random_filter_and_rows_of_any_length(client):
    kept = Dataset.range(1, 200).filter(plain(lambda _: tf.random.uniform([]) < 0.3))
    rows = kept.map(plain(lambda i: {"id": i, "text": tf.fill([i % 5], tf.strings.as_string(i))}))
    steps = list(on_mesh(client, rows, padding_values="", padding_side="left"))
    ids = ids_of(client, steps)
    assert ids == sorted(set(ids))
    texts = [
        row for batch in whole(client, [e["text"] for e, _ in steps]) for row in batch.tolist()
    ]
    for i, text in zip(ids, texts, strict=False):
        assert text == [b""] * (len(text) - i % 5) + [b"%d" % i] * (i % 5)


def case_clients_with_other_numbers_of_cores(client):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)] if client.id else allowed)
    try:
        dataset = on_mesh(client, labelled(Dataset.range(3).interleave(plain(of_class))))
    finally:
        os.sched_setaffinity(0, allowed)
    assert sorted(ids_of(client, dataset)) == list(range(48))


def case_mere_augmentation_is_not_sent(client):
    """With one op seed, clients draw alike. Each client's own seed shows whose draws arrived."""

    def noise(i):
        return {"id": i, "noise": tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32, seed=seed)}

    seed = 1 + client.id
    rows = Dataset.range(8).shuffle(8).map(plain(noise))
    expected = [row["noise"].numpy().tolist() for row in Dataset.range(8).map(plain(noise))]
    ((batch, _),) = on_mesh(client, rows)
    assert parts(batch["noise"])[0].tolist() == expected[4 * client.id : 4 * client.id + 4]


def case_a_label_that_agrees_does_not_hide_other_data(client):
    def rows(ids):
        return ids.map(plain(lambda i: {"id": i, "label": i % 3}))

    own = rows(Dataset.range(48 * client.id, 48 * client.id + 48))
    with pytest.raises(InputError, match=r"order of the rows at step 0.*id.*OFF"):
        next(iter(on_mesh(client, own)))
    with pytest.raises(InputError, match=r"order of the rows.*shard\(2, 1\).*OFF"):
        next(iter(on_mesh(client, augmented(Dataset.range(48).shard(2, client.id)))))
    in_memory = augmented(
        Dataset.from_tensor_slices(np.arange(48).reshape(3, 16)[:, client.id :: 2].T.ravel())
    )
    with pytest.warns(UserWarning, match="the data's fingerprint"):
        list(on_mesh(client, in_memory))
    with warnings.catch_warnings(action="error"):
        list(on_mesh(client, in_memory, check_data=False))


def case_generated_pipelines(client):
    for seed in range(int(os.environ.get("TEST_SEEDS", 12))):
        made = Generated(seed, client.folder / str(seed))
        dataset = on_mesh(client, made.dataset)
        for _ in range(2):
            assert collections.Counter(ids_of(client, dataset)) == made.ids, f"{seed}: {made}"


test_on_two = on_clients(__name__, 2)
