import sys

import pytest
import tensorflow as tf

from dtensor_input.command.__main__ import main
from tests.mesh.test_slices import by_batch
from tests.support.commands import ROOT
from tests.support.oracle import layout

LOCAL = str(ROOT / "configs" / "local.toml")


def cells(text):
    lines = [line.strip("│").split("│") for line in text.splitlines() if line.startswith("│")]
    return [[cell.strip() for cell in line] for line in lines]


def test_plan_draws_who_holds_what(capsys):
    leaves = ["--leaf", "image:bfloat16:8,6,100:batch,model", "--leaf", "text:string:8,?"]
    assert main(["plan", LOCAL, *leaves, "--files", "3"]) == 0
    text = capsys.readouterr().out
    assert cells(text) == [
        ["Rows", "[rows, 0:3, :]", "[rows, 3:6, :]"],
        ["0:4", "client 0: device 0", "client 0: device 1"],
        ["4:8", "client 1: device 2", "client 1: device 3"],
        ["Rows", "[rows, :]"],
        ["0:4", "client 0: device 0-1"],
        ["4:8", "client 1: device 2-3"],
    ]
    assert "1 4-7 1" in " ".join(text.split())
    assert "9.6 kB; 2.4 kB per device" in text
    assert "policy DATA: 3 files" in text


def test_plan_fills_in_the_size_that_a_scheduler_leaves_open(capsys):
    assert main(["plan", str(ROOT / "configs/slurm.toml"), "--clients", "3"]) == 0
    assert cells(capsys.readouterr().out)[-1] == ["2:3", "client 2: device 4-5"]


def test_describe_draws_the_same(mesh, capsys):
    source = tf.data.Dataset.from_tensors(tf.zeros([6])).repeat()
    text = by_batch(source, mesh, 4, layouts=layout(mesh, "batch", "model")).describe()
    assert text == capsys.readouterr().out
    assert cells(text)[4] == ["3:4", "client 0: device 6", "client 0: device 7"]
    assert "96 bytes; 12 bytes per device" in text


def test_a_large_mesh_is_summarised_without_tensorflow(shell):
    config = shell.write("[mesh]\nmodel = 8\nbatch = 512\n[clients]\nper_host = 1024")
    words = ["plan", config, "--leaf", "x:int32:4096,2048:batch,model"]
    run = shell.start(sys.executable, "-X", "importtime", "-m", "dispatcher", *words)
    run.ends(0, "4,096 devices on 1,024 clients", "128 in all")
    assert len(run.out.splitlines()) < 60
    assert "numpy" in run.err
    assert "tensorflow" not in run.err


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        ("x", "expected NAME:DTYPE:SHAPE"),
        ("x:float33:8", "not a dtype"),
        ("x:int32:8,a", "shape must be"),
        ("x:int32:?", "global batch size"),
        ("x:int32:5", "use 4 or 6"),
        ("x:int32:8:data", "each of batch, model once"),
        ("x:int32:8:batch,model", "layout has 2 dimensions"),
    ],
)
def test_a_mistake_is_named(capfd, leaf, message):
    assert main(["plan", LOCAL, "--leaf", leaf]) == 2
    assert message in capfd.readouterr().err
