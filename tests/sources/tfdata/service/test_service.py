"""The tf.data service on one client, on TensorFlow's real servers, in health and in faults."""

import itertools
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, InputError, TFDataServiceConfig, to_numpy, to_tf_dataset
from dtensor_input.cluster import probe
from dtensor_input.sources.tfdata.service.connection import _workers
from dtensor_input.testing import assert_resumable
from tests.mesh.test_slices import Dataset, by_batch
from tests.pipeline.test_iteration import calling, prefetch_threads
from tests.sources.tfdata.test_epochs import PIPELINES, epoch_of, plain
from tests.support.commands import DEADLINE, Shell, free_ports
from tests.support.oracle import assert_holds, wait_until

service = tf.data.experimental.service
SHARDINGS = ["static", "dynamic"]
_kept = []


def lasting_dispatcher():
    """It lives as long as the process, as a worker that has run Python does."""
    _kept.append(service.DispatchServer())
    return _kept[-1]


@pytest.fixture(scope="module")
def dispatcher():
    return lasting_dispatcher()


def through(address, source, mesh, sharding="static", workers="local", **options):
    config = TFDataServiceConfig(getattr(address, "target", address), "job", sharding, workers, 60)
    return by_batch(source, mesh, 4, tf_data_service_config=config, **options)


def real_rows(batches):
    return [row for rows, mask in to_numpy(list(batches)) for row in rows[mask].tolist()]


@pytest.mark.parametrize("name", PIPELINES)
def test_static_gives_the_batches_of_a_direct_read(dispatcher, mesh, name):
    expected = plain(name, 4)
    with through(dispatcher, PIPELINES[name](), mesh) as dataset:
        assert [epoch_of(dataset) for _ in range(3)] == expected[:3]
        dataset.set_epoch(2)
        next(iter(dataset))
        assert epoch_of(dataset) == expected[3]


def test_an_endless_pipeline_matches_a_direct_read(dispatcher, mesh):
    direct = by_batch(PIPELINES["shuffle"]().repeat(), mesh, 4)
    with through(dispatcher, PIPELINES["shuffle"]().repeat(), mesh) as dataset:
        for _ in range(3):
            assert epoch_of(itertools.islice(dataset, 5)) == epoch_of(itertools.islice(direct, 5))


def test_static_resumes(dispatcher, mesh):
    assert_resumable(lambda: through(dispatcher, PIPELINES["shuffle"](), mesh))


def test_dynamic_reshuffles_and_refuses_state(dispatcher, mesh):
    source = Dataset.range(30).shuffle(30, seed=1)
    with through(dispatcher, source, mesh, "dynamic", last_batch="pad") as dataset:
        epochs = [real_rows(dataset) for _ in range(4)]
        assert [sorted(rows) for rows in epochs] == [list(range(30))] * 4
        assert len(set(map(tuple, epochs))) == 4
        for holder in (dataset, iter(dataset)):
            with pytest.raises(ValueError, match=r"dynamic.*cannot be repeated"):
                holder.state_dict()


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_padding_strings_and_graph_reads(dispatcher, mesh, sharding):
    source = Dataset.range(1, 5).map(lambda n: {"s": tf.strings.as_string(n), "x": tf.ones([n])})
    with through(dispatcher, source, mesh, sharding, padding_values=0) as dataset:
        batch = tf.function(lambda it: next(it))(iter(dataset))
    assert_holds(batch["x"], np.tril(np.ones((4, 4))))
    assert_holds(batch["s"], np.array([b"1", b"2", b"3", b"4"], object))


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_job_name_is_reused_for_other_data(dispatcher, mesh, sharding):
    for start in (0, 100):
        with through(dispatcher, Dataset.range(start, start + 8), mesh, sharding) as dataset:
            assert epoch_of(dataset) == list(range(start, start + 8))
            next(iter(dataset))


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_the_pipelines_error_arrives_as_it_is(dispatcher, mesh, sharding):
    source = Dataset.range(40).map(lambda i: 1 // (i - 20))
    with (
        through(dispatcher, source, mesh, sharding) as dataset,
        pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"),
    ):
        list(dataset)


def test_tensorflows_own_config_and_a_worker_of_the_users(mesh):
    from tensorflow.dtensor.python.input_util import TFDataServiceConfig as Theirs

    server = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(server.target.removeprefix("grpc://")))
    config = Theirs(server.target, "job")
    with by_batch(Dataset.range(40), mesh, 4, tf_data_service_config=config) as dataset:
        assert [epoch_of(dataset) for _ in range(3)] == [list(range(40))] * 3
    worker.stop()


@pytest.mark.parametrize("python", [False, True])
def test_closing_stops_the_worker_unless_it_may_be_running_python(mesh, python):
    dispatcher, rows = lasting_dispatcher(), Dataset.range(999)
    source = calling(lambda _: time.sleep(0.02), rows).prefetch(20) if python else rows
    with through(dispatcher, source, mesh) as dataset:
        next(iter(dataset))
        address = _workers[dispatcher.target.removeprefix("grpc://")].server._address
        assert probe.answers(address, probe.WORKER, 10)
    assert probe.answers(address, probe.WORKER, 1) == python
    with through(dispatcher, Dataset.range(8), mesh) as dataset:
        assert epoch_of(dataset) == list(range(8))


def test_under_op_determinism(dispatcher, shell):
    program = f"""
    import tensorflow as tf, dtensor_input as di
    mesh = di.testing.cpu_mesh(batch=2)
    tf.random.set_seed(0)
    tf.config.experimental.enable_op_determinism()
    config = di.TFDataServiceConfig({dispatcher.target!r}, "job")
    dataset = di.DTensorDataset(
        tf.data.Dataset.range(4), mesh=mesh, global_batch_size=4, batch_dim="batch",
        tf_data_service_config=config,
    )
    print(di.to_numpy(list(dataset)))
    """
    shell.start(*shell.script(program)).ends(0, "[0, 1, 2, 3]")


def test_what_cannot_go_through_the_service(dispatcher, mesh, tmp_path):
    with pytest.raises(ValueError, match=r"does not go through the tf\.data service"):
        through(dispatcher, IndexedDataset(np.arange(8)), mesh)
    with (
        through(dispatcher, to_tf_dataset(np.arange(8), shuffle=True), mesh) as dataset,
        pytest.raises(ValueError, match="would give other orders"),
    ):
        dataset.state_dict()
    offset = tf.Variable(0, dtype=tf.int64)
    with pytest.warns(UserWarning, match="will not see later changes"):
        through(dispatcher, Dataset.range(8).map(lambda i: i + offset), mesh).close()
    with pytest.raises(ValueError, match="each worker would apply take"):
        through(dispatcher, Dataset.range(99).take(8), mesh, "dynamic")
    counted = Dataset.range(8).apply(tf.data.experimental.assert_cardinality(8))
    with pytest.raises(ValueError, match="each worker would check assert_cardinality"):
        through(dispatcher, counted, mesh, "dynamic")
    with pytest.raises(ValueError, match="the whole of a cache file"):
        through(dispatcher, Dataset.range(8).cache(str(tmp_path / "cache")), mesh, "dynamic")


def test_an_unreachable_dispatcher_is_named_and_ctrl_c_works(mesh):
    address, others = f"127.0.0.1:{free_ports(1)[0]}", prefetch_threads()
    config = TFDataServiceConfig(address, "job", connect_timeout=0.5)
    with pytest.raises(InputError, match=f"{address} after connect_timeout=0.5"):
        list(by_batch(Dataset.range(8), mesh, 4, tf_data_service_config=config))
    threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with through(address, Dataset.range(8), mesh) as dataset, pytest.raises(KeyboardInterrupt):
        list(dataset)
    wait_until(lambda: prefetch_threads() <= others, 10)


class Servers(Shell):
    """A dispatcher and an input-only worker in processes of their own, started by the command.

    TensorFlow tries a lost server less and less often, so after a restart a read may wait for
    about as long as the server was away. On a busy machine, importing TensorFlow makes that long.
    """

    def __init__(self, folder):
        super().__init__(folder)
        port, self.worker_port = free_ports(2)
        self.address = f"127.0.0.1:{port}"
        self.config = self.write(
            f"mesh.batch = 1\n[service]\nport = {port}\nsharding = 'dynamic'\nworkers = 'any'\n"
            f"[workers]\nhosts = ['127.0.0.1']\nport = {self.worker_port}"
        )

    def serve(self, journal="journal"):
        run = self.command("serve", self.config, "--work-dir", self.folder / journal)
        assert probe.answers(self.address, probe.DISPATCHER, 120), run.err
        return run

    def wait_until_idle(self):
        """A kill between journalling a piece and sending it loses the piece, which is an error."""

        def is_idle():
            sizes = lambda: [path.stat().st_size for path in self.folder.glob("journal/*/*")]  # noqa: E731
            before = sizes()
            time.sleep(1)
            return before and before == sizes()

        wait_until(is_idle, DEADLINE)

    def worker(self):
        return self.command("worker", self.config).shows("ready")


@pytest.mark.parametrize("journal", ["journal", "another"])
def test_a_dispatcher_killed_and_restarted(tmp_path, mesh, journal):
    with Servers(tmp_path) as servers:
        first = servers.serve()
        source = Dataset.range(400)
        datasets = [
            servers.enter_context(through(servers.address, source, mesh, s, timeout=DEADLINE))
            for s in SHARDINGS
        ]
        iterators = [iter(dataset) for dataset in datasets]
        starts = [epoch_of(itertools.islice(iterator, 10)) for iterator in iterators]
        servers.wait_until_idle()
        first.close()
        servers.serve(journal)
        time.sleep(1.5)  # for the worker's heartbeat to reach the new dispatcher
        for start, iterator, dataset in zip(starts, iterators, datasets, strict=True):
            try:
                assert start + epoch_of(iterator) == list(range(400))
                # A forgotten job may give whole epochs until its client reaches the dispatcher.
                deadline = time.monotonic() + 120
                while journal == "another":
                    assert epoch_of(dataset) == list(range(400))
                    assert time.monotonic() < deadline
            except InputError as error:
                assert journal == "another", error
                assert servers.address in str(error)
        for dataset in datasets:
            assert epoch_of(dataset) == list(range(400))


def until_a_remote_row(iterator):
    """Slowly, or the local worker could take every piece before the other hears of the job."""
    steps = []
    for step in map(to_numpy, iterator):
        steps.append(step)
        if step[0][1].any():
            return steps
        time.sleep(0.1)
    pytest.fail("The remote worker made no row.")


def test_a_remote_worker_serves_rows_and_its_death_is_never_a_short_epoch(
    tmp_path, mesh, monkeypatch
):
    # A relative path is read in each process's own folder, which shows who made a row.
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "who").write_text("local")
    (tmp_path / "who").write_text("remote")
    monkeypatch.chdir(tmp_path / "here")
    unknown_length = Dataset.range(2000).filter(lambda _: True)
    source = unknown_length.map(lambda i: (i, tf.io.read_file("who") == "remote"))
    with Servers(tmp_path) as servers:
        servers.serve()
        worker = servers.worker()
        options = {"last_batch": "pad", "timeout": DEADLINE}
        dataset = servers.enter_context(
            through(servers.address, source, mesh, "dynamic", "any", **options)
        )
        iterator = iter(dataset)
        steps = [*until_a_remote_row(iterator), *to_numpy(list(iterator))]
        assert sorted(row for (rows, _), mask in steps for row in rows[mask]) == list(range(2000))
        iterator = iter(dataset)
        until_a_remote_row(iterator)
        worker.close()
        servers.worker()
        with pytest.raises(InputError, match=r"lost or repeated.*worker"):
            list(iterator)
