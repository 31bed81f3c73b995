import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest
import tensorflow as tf

from dtensor_input.testing import cpu_mesh
from tests.support.commands import Shell

# A shell's background jobs inherit an ignored Ctrl-C, which several tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The number of CPU devices is fixed by the first TensorFlow op, whichever test runs it.
_MESH = cpu_mesh(batch=4, model=2)


@pytest.fixture(autouse=True)
def no_global_seed_is_left():
    """Keras sets one, and it would change every later test's shuffles."""
    yield
    if tf.compat.v1.random.get_seed(None) != (None, None):
        tf.random.set_seed(None)


@pytest.fixture
def mesh():
    return _MESH


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell
