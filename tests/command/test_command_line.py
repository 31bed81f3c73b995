import json
import sys

import pytest

from dtensor_input.command.__main__ import main
from tests.support.commands import ROOT, TOKEN

LOCAL, SINGLE, HOSTS, REMOTE, SLURM, PODS = (
    str(ROOT / "configs" / f"{name}.toml")
    for name in ("local", "single", "hosts", "remote-workers", "slurm", "kubernetes")
)


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        (["launch", "absent.toml", "--", "true"], 2, "absent.toml: cannot be read"),
        (["launch", LOCAL], 2, "command is missing"),
        (["launch", LOCAL, "--", "no-such-program"], 127, "'no-such-program' is not a program"),
        (["launch", LOCAL, "--", __file__], 127, f"-- python {__file__}"),
        (["launch", LOCAL, "--max-restarts", "-1", "--", "true"], 2, "0 or more"),
        (["launch", HOSTS, "--", "true"], 2, "--host with one of: node-a.example, node-b.example"),
        (["launch", HOSTS, "--host", "c", "--", "true"], 2, "nothing to start on 'c'"),
        (["launch", REMOTE, "--host", "input-b.example", "--dry-run"], 2, "nothing to start"),
        (["launch", SLURM, "--", "true"], 2, "dtensor-input manifest"),
        (["status", SLURM], 2, "leaves its processes to the scheduler"),
        (["plan", SLURM], 2, "--clients N is needed"),
        (["serve", PODS], 2, "the first client runs the dispatcher"),
        (["serve", SINGLE], 2, "no [service] table"),
        (["worker", LOCAL], 2, "no [workers] table"),
        (["status", LOCAL, "--timeout", "nan"], 2, "--timeout"),
    ],
)
def test_a_wrong_call_says_what_to_do(capfd, words, status, phrase):
    assert main(words) == status
    assert phrase in capfd.readouterr().err


def test_a_command_without_the_dashes_is_explained(capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["launch", LOCAL, "python", "train.py"])
    assert "goes after --" in capfd.readouterr().err


def test_a_dry_run_shows_what_would_start_but_not_the_token(capfd, monkeypatch):
    monkeypatch.setenv("DTENSOR_INPUT_TOKEN", TOKEN)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert main(["launch", HOSTS, "--dry-run", "--host", "node-b.example", "--", "run", "a b"]) == 0
    out = capfd.readouterr().out
    for line in (
        "client 1 at node-b.example:7610",
        "DTENSOR_JOBS=node-a.example:7610,node-b.example:7610",
        "DTENSOR_INPUT_DISPATCHER=node-a.example:7601",
        "run 'a b'",
    ):
        assert f"{line}\n" in out
    assert "client 0" not in out and TOKEN not in out
    assert main(["launch", REMOTE, "--dry-run"]) == 0
    assert "worker 1 at input-b.example:7602 (external: not started)" in capfd.readouterr().out


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_causes_no_traceback(shell, unbuffered):
    unread = "import os, sys; r, w = os.pipe(); os.dup2(w, 1); os.execv(sys.argv[1], sys.argv[1:])"
    prefix = [sys.executable, "-c", unread]
    run = shell.command("launch", LOCAL, "--dry-run", prefix=prefix, PYTHONUNBUFFERED=unbuffered)
    assert run.ends(141).err == ""


def test_status_with_nothing_running(shell):
    report = json.loads(shell.command("status", LOCAL, "--json").ends(1).out)
    assert report["state"] == "down"
    assert [(p["name"], p["state"]) for p in report["processes"]] == [
        (name, "down") for name in ("dispatcher", "client 0", "client 1")
    ]


def test_status_forgets_a_launcher_that_was_killed(shell):
    run = shell.launch(SINGLE, "print('up'); time.sleep(600)").shows("up")
    shell.command("status", SINGLE).ends(0, "client 0", "launched")
    run.process.kill()
    run.ends(-9)
    shell.status(SINGLE, ends=1)


def test_names_outside_the_locale_are_escaped(shell):
    config = shell.write("[mesh]\nbatch = 1", "é.toml")
    shell.command("status", config, PYTHONIOENCODING="ascii").ends(1, "\\xe9.toml: down")


def test_the_command_itself_never_imports_tensorflow(shell):
    body = f"""
    from dtensor_input.command.__main__ import main
    assert main(["launch", {LOCAL!r}, "--dry-run"]) == 0
    assert main(["status", {LOCAL!r}]) == 1
    assert main(["launch", {SINGLE!r}, "--", sys.executable, "-c", ""]) == 0
    print(sorted(sys.modules.keys() & {{"tensorflow", "numpy"}}))
    """
    assert shell.start(*shell.script(body)).ends(0).out.endswith("[]\n")


def test_files_of_the_users_own_shadow_nothing(shell):
    installed = ROOT.joinpath(sys.executable).with_name("dtensor-input")
    if not installed.exists():
        pytest.skip("the package is not installed")
    for name in ("dispatcher", "reaper", "psutil"):
        (shell.folder / f"{name}.py").write_text("OWNER = 'user'")
    script = shell.script("import dispatcher, dtensor_input.config.job; print(dispatcher.OWNER)")
    run = shell.start(installed, "launch", SINGLE, "--", *script, PYTHONPATH="")
    assert run.ends(0).out == "[client 0] user\n"
