"""Runs the cases of the modules beside this one, each module on one group of real clients."""

import json

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, to_numpy
from tests.cluster import four_clients, three_clients, two_clients
from tests.cluster.checks import by_batch
from tests.support.clients import case_names, run_group

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def dispatcher():
    """One for all groups, which so reuse a job name on a live dispatcher."""
    server = tf.data.experimental.service.DispatchServer()
    yield server.target
    server.stop()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {count: tmp_path_factory.mktemp(f"clients-{count}") for count in (2, 3, 4)}


@pytest.fixture(scope="module")
def two(folders, dispatcher):
    return run_group(two_clients, 2, folders[2], TEST_DISPATCHER=dispatcher)


@pytest.fixture(scope="module")
def three(folders):
    return run_group(three_clients, 3, folders[3], DTENSOR_INPUT_TOKEN="a token of the user's")


@pytest.fixture(scope="module")
def four(folders, dispatcher, two):
    elastic = str(folders[2] / "elastic.json")
    return run_group(four_clients, 4, folders[4], TEST_DISPATCHER=dispatcher, TEST_ELASTIC=elastic)


@pytest.mark.parametrize("name", case_names(two_clients))
def test_two_clients(two, name):
    two(name)


@pytest.mark.parametrize("name", case_names(three_clients))
def test_three_clients(three, name):
    three(name)


@pytest.mark.parametrize("name", case_names(four_clients))
def test_four_clients(four, name):
    four(name)


def test_one_client_restores_what_two_saved(two, folders, mesh):
    state, rest = json.loads((folders[2] / "elastic.json").read_text())
    dataset = by_batch(IndexedDataset(np.arange(240), shuffle=True), mesh, 12)
    dataset.load_state_dict(json.loads(state))
    assert len(rest) == 13
    assert [batch.tolist() for batch in to_numpy(list(dataset))] == rest
