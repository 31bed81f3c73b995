"""The service's servers: what they keep, and what happens when they die or are hard to reach."""

import itertools
import socket
import textwrap
import time

import grpc
import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import InputError, to_numpy
from dtensor_input.cluster import probe
from dtensor_input.cluster.servers import start_dispatcher, start_worker
from tests.sources.tfdata.service.helpers import SHARDINGS, lasting, through
from tests.support.commands import DEADLINE, free_ports
from tests.support.processes import wait_until

Dataset = tf.data.Dataset


def rows_of(batches):
    return [row for batch in to_numpy(list(batches)) for row in batch.tolist()]


def addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def dispatcher_here(journal=None):
    (port,) = free_ports(1)
    lasting(start_dispatcher(port, journal))
    return f"127.0.0.1:{port}"


def job_file(shell, dispatcher, worker):
    return shell.write(
        f"mesh.batch = 1\n[service]\nport = {dispatcher.split(':')[1]}\nsharding = 'dynamic'\n"
        f"workers = 'any'\n[workers]\nhosts = ['127.0.0.1']\nport = {worker.split(':')[1]}"
    )


def has_tasks(worker):
    with grpc.insecure_channel(worker, probe.CHANNEL_OPTIONS) as channel:
        return bool(channel.unary_unary(probe.WORKER)(b"", timeout=DEADLINE))


def test_epochs_that_are_left_early_leave_nothing_behind(mesh, tmp_path):
    address, (remote,) = dispatcher_here(str(tmp_path)), addresses(1)
    worker = start_worker(remote, address)
    source = Dataset.from_tensor_slices(np.arange(4000)).shuffle(8, seed=1)
    with (
        through(address, source, mesh) as static,
        through(address, source, mesh, "dynamic", "any") as dynamic,
    ):
        for dataset in (static, dynamic):
            assert len({tuple(rows_of(itertools.islice(dataset, 3))) for _ in range(5)}) == 5
        assert has_tasks(remote)
    # One for the static epochs; one for the first dynamic epoch, and one for all later ones.
    assert len(list((tmp_path / "datasets").iterdir())) == 3
    wait_until(lambda: not has_tasks(remote))
    worker.stop()


def test_a_worker_does_not_pass_for_one_whose_address_begins_alike():
    address = dispatcher_here()
    worker = start_worker(remote := addresses(1)[0], address)
    assert probe.answers(address, probe.WORKER_LIST, DEADLINE, naming=remote)
    for other in (remote[:-1], remote[1:]):
        assert not probe.answers(address, probe.WORKER_LIST, 0.1, naming=other)
    worker.stop()


def test_with_a_web_proxy_set_and_under_op_determinism(shell):
    address = dispatcher_here()
    (port,) = free_ports(1)
    remote = f"127.0.0.2:{port}"  # another host than the dispatcher's, to the proxy's exemptions
    worker = start_worker(remote, address)
    program = f"""
    import tensorflow as tf, dtensor_input as di
    mesh = di.testing.cpu_mesh(batch=2)
    tf.random.set_seed(0)
    tf.config.experimental.enable_op_determinism()
    for options in [(), ("dynamic", "any")]:
        dataset = di.DTensorDataset(
            tf.data.Dataset.range(400), mesh=mesh, global_batch_size=4, batch_dim="batch",
            tf_data_service_config=di.TFDataServiceConfig({address!r}, "job", *options), timeout=60,
        )
        assert sorted(row for rows in di.to_numpy(list(dataset)) for row in rows) == [*range(400)]
    """
    with socket.socket() as proxy:  # refuses every connection
        proxy.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
        shell.fork("-c", textwrap.dedent(program), **environment).ends(0)
    worker.stop()


def test_a_dispatcher_killed_and_restarted_with_its_journal_and_then_without(shell, mesh):
    address, worker = addresses(2)

    def serve(journal):
        run = shell.fork("-m", "dispatcher", "serve", config, "--work-dir", shell.folder / journal)
        assert probe.answers(address, probe.DISPATCHER, DEADLINE), run.out
        return run

    def is_idle():
        """A kill between journalling a piece and sending it loses the piece, which is an error."""
        sizes = lambda: [path.stat().st_size for path in shell.folder.glob("journal/*/*")]  # noqa: E731
        before = sizes()
        time.sleep(1)
        return before and before == sizes()

    config = job_file(shell, address, worker)
    server = serve("journal")
    datasets = [
        shell.enter_context(through(address, Dataset.range(400), mesh, s, timeout=DEADLINE))
        for s in SHARDINGS
    ]
    for journal in ("journal", "another"):
        iterators = [iter(dataset) for dataset in datasets]
        starts = [rows_of(itertools.islice(iterator, 10)) for iterator in iterators]
        wait_until(is_idle)
        server.close()
        server = serve(journal)
        time.sleep(1.5)  # for the worker's heartbeat to reach the new dispatcher
        for start, iterator, dataset in zip(starts, iterators, datasets, strict=True):
            try:
                assert start + rows_of(iterator) == list(range(400))
                # A forgotten job may give whole epochs until its client reaches the dispatcher.
                deadline = time.monotonic() + DEADLINE
                while journal == "another":
                    assert rows_of(dataset) == list(range(400))
                    assert time.monotonic() < deadline
            except InputError as error:
                assert journal == "another", error
                assert address in str(error)
        for dataset in datasets:
            assert rows_of(dataset) == list(range(400))


def until_a_remote_row(iterator):
    """Slowly, or the local worker could take every piece before the other hears of the job."""
    steps = []
    for step in map(to_numpy, iterator):
        steps.append(step)
        if step[0][1].any():
            return steps
        time.sleep(0.1)
    pytest.fail("The remote worker made no row.")


def test_a_remote_worker_serves_rows_and_its_death_is_an_error_that_names_it(
    shell, mesh, monkeypatch
):
    # A relative path is read in each process's own folder, which shows who made a row.
    (shell.folder / "here").mkdir()
    (shell.folder / "here" / "who").write_text("local")
    (shell.folder / "who").write_text("remote")
    monkeypatch.chdir(shell.folder / "here")
    unknown_length = Dataset.range(1000).filter(lambda _: True)
    source = unknown_length.map(lambda i: (i, tf.io.read_file("who") == "remote"))
    address, (remote,) = dispatcher_here(), addresses(1)
    worker = shell.fork("-m", "dispatcher", "worker", job_file(shell, address, remote))
    assert probe.answers(address, probe.WORKER_LIST, DEADLINE, naming=remote)
    patient, hasty = (
        shell.enter_context(
            through(address, source, mesh, "dynamic", "any", last_batch="pad", timeout=timeout)
        )
        for timeout in (DEADLINE, 4)
    )
    iterator = iter(patient)
    steps = [*until_a_remote_row(iterator), *to_numpy(list(iterator))]
    assert sorted(row for (rows, _), mask in steps for row in rows[mask]) == list(range(1000))
    iterators = iter(patient), iter(hasty)
    list(map(until_a_remote_row, iterators))
    worker.close()
    with pytest.raises(InputError, match=rf"timeout=4 .*no answer came from worker {remote}\)"):
        list(iterators[1])
    successor = start_worker(remote, address)
    with pytest.raises(InputError, match=rf"lost or repeated.* worker {remote}\)"):
        list(iterators[0])
    successor.stop()
