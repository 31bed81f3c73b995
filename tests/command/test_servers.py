"""`serve`, `worker` and `status` with TensorFlow's real servers."""

import signal

import grpc

from dtensor_input.cluster import probe
from tests.support.commands import alive, free_ports

SERVICE = """
[mesh]
batch = 2
[clients]
per_host = 2
[service]
sharding = "dynamic"
workers = "any"
{}
[workers]
hosts = ["localhost"]
"""


def states(shell, config, status):
    return shell.status(config, "--timeout", {0: 30, 1: 0.1, 3: 1}[status], ends=status)


def serving(shell, *words):
    return shell.fork("-m", "dispatcher", *words)


def registered_workers(address):
    """The dispatcher's encoded list of workers, in which their addresses are plain text."""
    with grpc.insecure_channel(address, probe.CHANNEL_OPTIONS) as channel:
        return channel.unary_unary("/tensorflow.data.DispatcherService/GetWorkers")(b"", timeout=30)


def test_a_standing_service(shell):
    [port] = free_ports(1)
    address, text = f"127.0.0.1:{port}", SERVICE.format(f"port = {port}\nconnect_timeout = 120")
    config = shell.write(text)
    serve, worker = serving(shell, "serve", config), serving(shell, "worker", config)
    for run in (serve, worker):
        run.shows("is ready at", "without authentication")
    found = states(shell, config, 0)
    state, worker_address = found["worker 0"]
    assert (found["dispatcher"], state, found["client 0"][0]) == (("up", address), "up", "down")
    assert not probe.answers(address, probe.WORKER, 0.2)
    assert not probe.answers(worker_address, probe.DISPATCHER, 0.2)

    shell.command("serve", config).ends(1, f"port {port} cannot be used")
    [journal] = (shell.folder / "state/dtensor-input/journals").iterdir()
    other = shell.write(SERVICE.format(""))
    shell.command("serve", other, "--work-dir", journal).ends(1, "another dispatcher uses it")

    external = text.replace("[service]", "[service]\nexternal = true")
    external += f"external = true\nport = {worker_address.split(':')[1]}"
    body = "print(os.environ['DTENSOR_INPUT_DISPATCHER'])"
    shell.launch(shell.write(external), body).ends(0, f"[client 1] {address}")

    worker.process.send_signal(signal.SIGINT)
    worker.ends(0)
    assert states(shell, config, 3)["worker 0"][0] == "down"

    # Only the journal can tell the new dispatcher about a worker that has gone.
    serve.process.kill()
    serve.ends(-9)
    assert states(shell, config, 1)["dispatcher"] == ("down", address)
    serve = serving(shell, "serve", config).shows("is ready at")
    assert worker_address.encode() in registered_workers(address)
    serve.process.send_signal(signal.SIGTERM)
    serve.ends(0)


def test_launch_starts_the_servers_first_and_fails_when_one_dies(shell):
    config = shell.write(SERVICE.format(""))
    run = shell.launch(config, "print('up'); time.sleep(600)").shows("[client 0] up")
    found = shell.status(config, "--timeout", 1, ends=0)
    assert found["worker 0"][1].encode() in registered_workers(found["dispatcher"][1])
    family = run.family()
    [dispatcher] = [p for p in family if p.cmdline()[3:4] == ["dispatcher"]]
    dispatcher.kill()
    run.ends(137, "dispatcher was killed by SIGKILL")
    assert not alive(family)


def test_a_worker_without_a_dispatcher_gives_up(shell):
    shell.command("worker", shell.write(SERVICE.format(""))).ends(1, "set service.port")
    [port] = free_ports(1)
    config = shell.write(SERVICE.format(f"port = {port}\nconnect_timeout = 0.2"))
    shell.command("worker", config).ends(1, f"no dispatcher answered at 127.0.0.1:{port}")
