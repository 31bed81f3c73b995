"""Random tf.data pipelines over the ids 0 to 23, in three classes of 8."""

import collections
import random

import tensorflow as tf

Dataset = tf.data.Dataset
plain = tf.autograph.experimental.do_not_convert


class Generated:
    """The pipeline of a seed. With `changed`, the setting of that number has another value."""

    def __init__(self, seed, folder, changed=None):
        self._rng, self._folder, self._changed = random.Random(seed), folder, changed
        self.settings, self.copies, self.repeatable, self.stages = 0, 1, True, []
        self._alive = []  # A Python function ends with its dataset, also one made in a function.
        rows = self._wrapped(self._classes(), outer=True)
        noisy = self._rng.random() < 0.5
        self.noisy = noisy

        def columns(i):
            return {"id": i, "label": i // 8, "noise": tf.random.uniform([]) if noisy else 0.0}

        self.dataset = rows.map(plain(columns))
        self.ids = collections.Counter(list(range(24)) * self.copies)

    def __str__(self):
        return f"{' '.join(self.stages)}, with setting {self._changed} changed"

    def _pick(self, *names):
        self.stages.append(self._rng.choice(names))
        return self.stages[-1]

    def _setting(self, *values):
        at = self._rng.randrange(len(values)) + (self.settings == self._changed)
        self.settings += 1
        return values[at % len(values)]

    def _class(self, k):
        return self._wrapped(Dataset.range(8 * k, 8 * k + 8), outer=False)

    def _classes(self):
        way = self._pick("interleave", "parallel", "flat_map", "elements", "concatenate", "sample")
        if way == "flat_map":
            return Dataset.range(3).flat_map(plain(self._class))
        if way == "concatenate":
            return self._class(0).concatenate(self._class(1)).concatenate(self._class(2))
        if way == "sample":
            return Dataset.sample_from_datasets(list(map(self._class, range(3))), seed=self._seed())
        cycle = self._setting(None, 3, 2), self._setting(1, 2), 2 if way == "parallel" else None
        if way == "elements":
            classes = Dataset.from_tensor_slices(list(map(self._class, range(3))))
            return classes.interleave(plain(lambda rows: rows), *cycle)
        return Dataset.range(3).interleave(plain(self._class), *cycle)

    def _seed(self):
        seeded = self._pick("seeded", "unseeded") == "seeded"
        self.repeatable &= seeded
        return 5 if seeded else None

    def _wrapped(self, rows, outer):
        anywhere = ("shuffle", "shuffle", "rebatch", "mix", "zip", "python", "prefetch", "cache")
        for _ in range(self._rng.randrange(4 if outer else 2) + (not outer)):
            match self._pick(*anywhere, *(("repeat", "snapshot", "sloppy") if outer else ())):
                case "shuffle":
                    rows = rows.shuffle(self._setting(3, 8, 30), seed=self._seed())
                case "rebatch":
                    rows = rows.batch(self._setting(2, 4), drop_remainder=True).unbatch()
                case "mix":
                    rows, self.repeatable = rows.batch(4).map(tf.random.shuffle).unbatch(), False
                case "zip":
                    rows = Dataset.zip(rows, Dataset.range(999)).map(plain(lambda i, _: i))
                case "python":
                    same = lambda i: tf.numpy_function(abs, [i], tf.int64)  # noqa: E731
                    rows = rows.map(plain(lambda i: tf.ensure_shape(same(i), [])))  # noqa: B023
                    self._alive.append(rows)
                case "prefetch":
                    rows = rows.prefetch(self._setting(1, 5))
                case "cache":
                    rows = rows.cache()
                case "repeat":
                    rows, self.copies = rows.repeat(2), 2 * self.copies
                case "snapshot":
                    rows = rows.snapshot(str(self._folder / f"snapshot-{len(self.stages)}"))
                case "sloppy":
                    rows, self.repeatable = rows.map(tf.identity, 3, deterministic=False), False
        return rows
