"""Damaged copies of the shipped files: each gives a sound config or a clear error."""

import math
import random
from pathlib import Path

import pytest

from dtensor_input.config.job import ConfigError, load_config
from dtensor_input.config.service import TFDataServiceConfig

SAMPLES = [p.read_bytes() for p in sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))]
LINES = [line for text in SAMPLES for line in text.splitlines() if not line.startswith(b"#")]
SHORT = rb"""0 -1 1 2 65535 65536 1e400 nan 0.5 true '' "\u0000" '~' '~nobody-here' 'any'
'dynamic' 'slurm' [] [[]] [1] ['a',2] ['a','a'] ['::1'] {} {a={b=1}} [{a=1}]
1979-05-27 07:32:00 'a..b' '-'"""
LONG = [b"9" * 5000, b"0x" + b"f" * 5000, b"[0x" + b"f" * 5000 + b"]", b"'" + b"x" * 5000 + b"'"]
VALUES = SHORT.split() + LONG


def damage(rng, data):
    lines = data.split(b"\n")
    at, spot = rng.randrange(len(lines)), rng.randrange(len(data) + 1)
    match rng.randrange(7):
        case 0:
            return data[:spot] + rng.randbytes(rng.randrange(1, 4)) + data[spot + 1 :]
        case 1:
            return (
                data[:spot]
                + bytes([rng.choice(b"[]{}.\"'\\=#\r\n")]) * rng.choice([1, 3, 999])
                + data[spot:]
            )
        case 2:
            return data[:spot]
        case 3:
            del lines[at]
        case 4:
            lines.insert(at, rng.choice(LINES))
        case _:
            at = rng.choice([i for i, line in enumerate(lines) if b"=" in line] or [at])
            lines[at] = lines[at].partition(b"=")[0] + b"= " + rng.choice(VALUES)
    return b"\n".join(lines)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.heavy) for n in (1, 2))])
def test_each_input_gives_a_config_or_a_clear_error(tmp_path, seed):
    rng, path, loaded, rounds = random.Random(seed), tmp_path / "job.toml", 0, 1500
    for _ in range(rounds):
        data = rng.choice(SAMPLES)
        for _ in range(rng.randrange(1, 4)):
            data = damage(rng, data)
        path.write_bytes(data)
        try:
            config = load_config(path)
        except ConfigError as error:
            message = str(error).removeprefix(str(path))
            assert message.startswith(": ") and "\n" not in message and len(message) < 600, data
            continue
        loaded += 1
        if (clients := config.num_clients) and not config.counts_accelerators:
            sizes = config.mesh_for(clients).values()
            assert math.prod(sizes) == len(config.client_ports) * config.devices_for(clients)
        if service := config.service:
            TFDataServiceConfig(
                "host:1",
                service.job_name,
                service.sharding,
                service.workers,
                service.connect_timeout,
            )
    assert rounds // 20 < loaded < rounds // 2
