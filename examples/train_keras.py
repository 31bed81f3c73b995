"""Trains a Keras 3 model on a mesh with `fit`, and resumes after a crash.

python examples/train_keras.py --backup backup
dtensor-input launch configs/local.toml -- python examples/train_keras.py
"""

import argparse
import os

import keras
import numpy as np
from sklearn.datasets import load_digits
from tensorflow.experimental import dtensor

import dtensor_input as di


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--backup", metavar="FOLDER", help="save each epoch here, and resume")
    args = parser.parse_args()
    launched = "DTENSOR_INPUT_CONFIG" in os.environ
    mesh = di.initialize().mesh if launched else di.testing.cpu_mesh(batch=4)

    digits = load_digits()
    rows = (digits.data / 16).astype(np.float32), digits.target.astype(np.int32)
    options = {"mesh": mesh, "global_batch_size": 64, "batch_dim": "batch"}
    shuffled = di.IndexedDataset(di.select(rows, slice(360, None)), shuffle=True, seed=0)
    held_out = di.IndexedDataset(di.select(rows, slice(360)))
    train = di.keras.batches(di.DTensorDataset(shuffled, **options))
    test = di.keras.batches(di.DTensorDataset(held_out, last_batch="pad", **options))

    callbacks = [di.keras.SetEpoch(train)]
    if args.backup:
        folder = os.path.join(args.backup, f"client-{dtensor.client_id()}")
        callbacks.append(keras.callbacks.BackupAndRestore(folder))

    keras.utils.set_random_seed(0)  # Every client must draw the same first weights.
    with dtensor.default_mesh(mesh):
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input([64]), *layers])
        # Weighted metrics leave out the filler rows of the last held-out batch.
        model.compile(
            keras.optimizers.Adam(0.01),
            "sparse_categorical_crossentropy",
            weighted_metrics=["accuracy"],
        )
        verbose = 2 if dtensor.client_id() == 0 else 0
        model.fit(train, epochs=args.epochs, callbacks=callbacks, verbose=verbose)
        loss, accuracy = model.evaluate(test, verbose=0)
    if verbose:
        print(f"{accuracy * 360:.0f} of 360 held-out digits right, at a loss of {loss:.3f}")


if __name__ == "__main__":
    main()
