"""One machine, with clients that do not import TensorFlow."""

import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import ROOT, alive, free_ports, until

TWO = "[mesh]\nbatch = 4\n[clients]\nper_host = 2\n"
# A child, and an orphan in a session of its own that ignores SIGTERM.
SPAWN = """
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
if not os.fork():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not os.fork():
        os.write(1, b"orphan %d\\n" % os.getpid())
        time.sleep(600)
    os._exit(0)
os.wait()
os.write(1, b"waiting\\n")
wait_for("go")
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def told(run, name):
    [line] = [line for line in run.out.splitlines() if line.startswith(f"[{name}] ")]
    return json.loads(line.removeprefix(f"[{name}] "))


def test_clients_are_told_their_place_and_a_fresh_token(shell):
    config, body = shell.write(TWO), "print(json.dumps(dict(os.environ)))"
    run = shell.launch(config.name, body, DTENSOR_INPUT_DISPATCHER="stale:1").ends(0)
    first, second = told(run, "client 0"), told(run, "client 1")
    assert (first.pop("DTENSOR_CLIENT_ID"), second.pop("DTENSOR_CLIENT_ID")) == ("0", "1")
    assert first == second
    assert len(set(first["DTENSOR_JOBS"].split(","))) == 2
    assert (first["DTENSOR_INPUT_CONFIG"], first["DTENSOR_INPUT_RESTART"]) == (str(config), "0")
    assert "DTENSOR_INPUT_DISPATCHER" not in first
    assert first["DTENSOR_HEARTBEAT_TIMEOUT_SECS"] == "600"
    assert "every interface, without authentication" in run.err
    token = first["DTENSOR_INPUT_TOKEN"]
    assert len(token) >= 32 and token not in run.err
    assert token != told(shell.launch(config, body).ends(0), "client 0")["DTENSOR_INPUT_TOKEN"]


def test_one_client_runs_in_local_mode_with_its_arguments_intact(shell):
    script = shell.script("print(json.dumps([os.environ.get('DTENSOR_JOBS'), *sys.argv[1:]]))")
    words = ["--host", "--", "a b", "$HOME", ""]
    config = ROOT / "configs/single.toml"
    run = shell.command("launch", config, "--", *script, *words, DTENSOR_JOBS="stale:1").ends(0)
    assert told(run, "client 0") == [None, *words]
    assert run.err == ""


def test_each_client_gets_its_own_gpus_and_bypasses_a_proxy(shell):
    config = shell.write(TWO + "device_type = 'gpu'")
    body = "print(json.dumps([os.environ[k] for k in ('CUDA_VISIBLE_DEVICES', 'no_grpc_proxy')]))"
    proxy = {"http_proxy": "http://127.0.0.1:1", "no_grpc_proxy": "other"}
    run = shell.launch(config, body, CUDA_VISIBLE_DEVICES="4,5,7,6", **proxy).ends(0)
    assert told(run, "client 0") == ["4,5", f"other,localhost,{socket.gethostname()},127.0.0.1"]
    assert told(run, "client 1")[0] == "7,6"
    shell.launch(config, body, CUDA_VISIBLE_DEVICES="0,1").ends(2, "needs 4 GPUs", "'0,1'")


def test_output_arrives_whole_and_in_order_under_each_name(shell):
    body = """
    for i in range(3000):
        print(me, i, "x" * 100)
    sys.stderr.buffer.write(b"\\xff and no newline")
    """
    run = shell.launch(shell.write(TWO), body).ends(0, "[client 1] \ufffd and no newline\n")
    for me in (0, 1):
        lines = [line for line in run.out.splitlines() if line.startswith(f"[client {me}]")]
        assert lines == [f"[client {me}] {me} {i} {'x' * 100}" for i in range(3000)]


def test_the_job_outlives_the_reader_of_its_output(shell):
    unread = "import os, sys; r, w = os.pipe(); os.dup2(w, 1); os.execv(sys.argv[1], sys.argv[1:])"
    body = "print('x\\n' * 200_000); print('finished', file=sys.stderr)"
    run = shell.launch(shell.write(TWO), body, prefix=[sys.executable, "-c", unread])
    run.ends(0, "[client 0] finished", "[client 1] finished")


def test_no_line_is_lost_on_a_non_blocking_pipe(shell):
    slow_reader = """
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    launcher = subprocess.Popen(sys.argv[1:], stdout=theirs)
    os.close(theirs)
    wait_for("printing")
    time.sleep(0.3)
    print(os.fdopen(ours).read().count("] x\\n"), "lines")
    sys.exit(launcher.wait())
    """
    body = "mark('printing'); print('x\\n' * 100_000)"
    shell.launch(shell.write(TWO), body, prefix=shell.script(slow_reader)).ends(0, "200000 lines")


def test_a_job_runs_with_the_standard_streams_closed(shell):
    closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    body = "print('x'); print('y', file=sys.stderr); time.sleep(0.3)"
    shell.launch(shell.write(TWO), body, prefix=closed).ends(0)


@pytest.mark.parametrize(
    ("failure", "status", "reason"),
    [
        ("sys.exit(7)", 7, "client 1 exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "client 1 was killed by SIGKILL"),
    ],
)
def test_the_first_failure_stops_the_rest_and_gives_the_status(shell, failure, status, reason):
    body = f"""
    if me == 0:
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(9)))
        mark("up")
        time.sleep(600)
    wait_for("up")
    {failure}
    """
    shell.launch(shell.write(TWO), body).ends(status, reason, "[client 0] saved")


def test_a_client_that_succeeds_early_stops_nobody(shell):
    body = "me and wait_for('go'); print('finished')"
    run = shell.launch(shell.write(TWO), body).shows("[client 0] finished", "[dtensor-input]")
    until(lambda: len(alive(run.family())) == 2)  # Client 1 and its reaper.
    (shell.folder / "go").touch()
    run.ends(0, "[client 1] finished")


@linux_only
@pytest.mark.parametrize("ending", ["success", "SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_no_process_is_left(shell, ending):
    heeding = ["env", "--default-signal=HUP"]  # The tests may run under nohup.
    run = shell.launch(shell.write("stop_timeout = 0.1\n" + TWO), SPAWN, prefix=heeding)
    run.shows(*(f"[client {i}] {word}" for i in (0, 1) for word in ("orphan", "waiting")))
    family = run.family()
    orphans = {int(line.split()[-1]) for line in run.out.splitlines() if "orphan" in line}
    assert orphans < {process.pid for process in family}
    if ending == "success":
        (shell.folder / "go").touch()
        run.ends(0)
    elif ending == "SIGKILL":
        run.process.kill()
        until(lambda: not alive(family), lambda: alive(family))
    else:
        run.process.send_signal(signal.Signals[ending])
        run.ends(128 + signal.Signals[ending], f"got {ending}")
    assert not alive(family)


def test_a_killed_reaper_fails_the_job_and_takes_its_client_along(shell):
    run = shell.launch(shell.write(TWO), "print('up'); time.sleep(600)")
    family = run.shows("[client 0] up", "[client 1] up").family()
    psutil.Process(run.process.pid).children()[0].kill()
    run.ends(137, "killed by SIGKILL")
    until(lambda: not alive(family))


def test_ctrl_c_reaches_the_clients_and_a_second_one_kills_them(shell):
    body = """
    signal.signal(signal.SIGINT, lambda *_: print("not yet"))
    print("up")
    time.sleep(600)
    """
    run = shell.launch(shell.write("stop_timeout = 600\n" + TWO), body, "--max-restarts", 3)
    family = run.shows("[client 0] up", "[client 1] up").family()
    run.process.send_signal(signal.SIGINT)
    run.shows("[client 0] not yet", "[client 1] not yet").process.send_signal(signal.SIGINT)
    assert "restart" not in run.ends(130).err
    assert not alive(family)


@pytest.mark.parametrize(("allowed", "status"), [(1, 11), (3, 0)])
def test_restarts_bring_back_the_whole_group(shell, allowed, status):
    body = """
    print("try", restart)
    mark(f"{restart}-{me}")
    wait_for(f"{restart}-0", f"{restart}-1")
    if restart < 2:
        sys.exit(10 + restart) if me else time.sleep(600)
    """
    run = shell.launch(shell.write(TWO), body, "--max-restarts", allowed).ends(status)
    tries = range(min(allowed, 2) + 1)
    assert sorted(run.out.splitlines()) == [f"[client {i}] try {n}" for i in (0, 1) for n in tries]


def test_a_port_in_use_is_refused_before_anything_starts(shell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = shell.write(f"{TWO}[service]\nport = {port}")
        run = shell.launch(config, "print('up')").ends(
            1, f"port {port}", "service.port", "external"
        )
    assert run.out == ""


def test_an_external_dispatcher_that_is_down_starts_no_client(shell):
    [port] = free_ports(1)
    config = shell.write(f"{TWO}[service]\nport = {port}\nexternal = true\nconnect_timeout = 0.3")
    run = shell.launch(config, "print('up')").ends(1, f"127.0.0.1:{port}", "dtensor-input serve")
    assert run.out == ""


@linux_only
@pytest.mark.parametrize("privileged", [True, False])
def test_an_isolated_job_has_a_network_of_its_own(shell, privileged):
    # Without the capability, the launcher has to go through a user namespace.
    prefix = [] if privileged else ["setpriv", "--bounding-set=-sys_admin"]
    try:
        subprocess.run([*prefix, "unshare", "-rn", "true"], check=True, timeout=30)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make a network namespace here: {error}")
    with socket.create_server(("127.0.0.1", 0)) as outside:
        body = f"""
        import socket
        from dtensor_input.core.machine import is_isolated
        assert is_isolated()
        assert socket.socket().connect_ex({outside.getsockname()})
        port = int(os.environ["DTENSOR_JOBS"].split(",")[0].split(":")[1])
        if me == 0:
            server = socket.create_server(("", port))
            mark("listening")
        else:
            wait_for("listening")
            socket.create_connection(("127.0.0.1", port))
            print(json.dumps(port))
        wait_for("go")
        """
        config = shell.write(("isolate = true\n" if privileged else "") + TWO)
        run = shell.launch(
            config, body, *([] if privileged else ["--try-isolate"]), prefix=prefix
        ).shows("[client 1] ")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", told(run, "client 1")), timeout=30)
    assert shell.status(config, ends=0)["client 0"] == ("launched", None)
    (shell.folder / "go").touch()
    assert "every interface" not in run.ends(0).err


@linux_only
def test_where_isolation_is_refused_only_a_job_that_tried_for_it_runs(shell):
    refusing = shell.script("""
    from dtensor_input.command import __main__
    from dtensor_input.command.launch import isolation
    def refuse(flags):
        raise PermissionError(1, "Operation not permitted")
    isolation._unshare = refuse
    sys.exit(__main__.main(sys.argv[1:]))
    """)
    client = "--", *shell.script("print('up')")
    strict = shell.start(*refusing, "launch", shell.write("isolate = true\n" + TWO), *client)
    trying = shell.start(*refusing, "launch", shell.write(TWO), "--try-isolate", *client)
    assert strict.ends(1, "network namespace (Operation not permitted)").out == ""
    trying.ends(0, "[client 1] up", "every interface")
