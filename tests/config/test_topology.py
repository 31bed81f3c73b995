import random

import pytest

from dtensor_input.config.job import ConfigError, load_config
from dtensor_input.config.topology import find_topology, sign_of_other_tasks

SLURM = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_PROCID": "2",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "0",
}
KUBERNETES = {"JOB_COMPLETION_INDEX": "1", "DTENSOR_INPUT_JOB": "lm", "DTENSOR_INPUT_CLIENTS": "3"}


@pytest.fixture
def find(shell):
    def find(scheduler, text="", **changes):
        path = shell.write(f"[mesh]\nbatch = -1\n[clients]\nscheduler = '{scheduler}'\n{text}")
        variables = (SLURM if scheduler == "slurm" else KUBERNETES) | changes
        return find_topology(load_config(path), {k: v for k, v in variables.items() if v})

    return find


def step(nodelist, per_node, rank=0):
    unset = dict.fromkeys(["SLURM_STEP_NUM_TASKS", "SLURM_NODEID", "SLURM_LOCALID"])
    told = {"SLURM_STEP_NODELIST": nodelist, "SLURM_STEP_TASKS_PER_NODE": per_node}
    return unset | told | {"SLURM_PROCID": str(rank)}


@pytest.mark.parametrize(
    ("nodelist", "per_node", "hosts"),
    [
        ("solo", "2", "solo solo"),
        ("n[1-2]", "2,1", "n1 n1 n2"),
        ("gpu[08-10,3],login.example", "1(x4),2", "gpu08 gpu09 gpu10 gpu3" + " login.example" * 2),
        ("n[9-11]", "1,2(x2)", "n9 n10 n10 n11 n11"),
        ("r[1-2]n[01,03]-ib,x[7]", "1(x5)", "r1n01-ib r1n03-ib r2n01-ib r2n03-ib x7"),
    ],
)
def test_slurms_lists_give_each_client_its_node(find, nodelist, per_node, hosts):
    found = [find("slurm", **step(nodelist, per_node, i)) for i in range(len(hosts.split()))]
    assert [topology.client_id for topology in found] == list(range(len(found)))
    assert all(topology.places == found[0].places for topology in found)
    assert [host for host, _ in found[0].places] == hosts.split()


def test_a_client_is_on_its_tasks_node_however_slurm_deals_out_ranks(find):
    cyclic = [("0", "0", "0"), ("1", "1", "0"), ("2", "0", "1")]
    found = [find("slurm", SLURM_PROCID=r, SLURM_NODEID=n, SLURM_LOCALID=i) for r, n, i in cyclic]
    assert [(t.client_id, t.places[t.client_id][0]) for t in found] == [
        (0, "n1"),
        (2, "n2"),
        (1, "n1"),
    ]


def test_neighbouring_jobs_and_steps_take_other_ports_below_the_free_ones(find):
    rng = random.Random(0)
    for first in (rng.randrange(2**26) for _ in range(10)):
        ports = []
        for job, number in ((job, number) for job in range(4) for number in range(3)):
            ids = {"SLURM_JOB_ID": str(first + job), "SLURM_STEP_ID": str(number)}
            topology = find("slurm", "[service]", **step("n[1-8]", "8(x8)"), **ids)
            ports += [port for _, port in topology.places]
            ports.append(int(topology.dispatcher.removeprefix("n1:")))
        assert len(set(ports)) == len(ports) == 12 * 65
        assert min(ports) > 1023 and max(ports) < 32768


def test_ports_and_a_dispatcher_may_be_set(find):
    topology = find("slurm", "port = 9000\n[service]\nport = 8000")
    assert (topology.addresses, topology.dispatcher) == ("n1:9000,n1:9001,n2:9000", "n1:8000")
    external = "[service]\nhost = 'input'\nport = 8000\nexternal = true"
    assert find("kubernetes", external).dispatcher == "input:8000"
    with pytest.raises(ConfigError, match="both take n1:9001"):
        find("slurm", "port = 9000\n[service]\nport = 9001")
    with pytest.raises(ConfigError, match=r"clients\.port leaves no room"):
        find("slurm", "port = 65535")


def test_pods_are_named_by_their_job_and_index(find):
    topology = find("kubernetes", "[service]")
    assert topology.client_id == 1
    assert [host for host, _ in topology.places] == ["lm-0.lm", "lm-1.lm", "lm-2.lm"]
    assert topology.dispatcher.startswith("lm-0.lm:")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, None) for name in KUBERNETES),
        *(
            (f"SLURM_{n}", None)
            for n in ("JOB_ID", "STEP_NODELIST", "STEP_TASKS_PER_NODE", "PROCID")
        ),
        *(("SLURM_STEP_NODELIST", v) for v in ("n[1-", "n[2-1]", "n[1,1]", "n[]", "a b,c", "n1,")),
        ("SLURM_STEP_NODELIST", "n[1-3]"),
        ("SLURM_STEP_NODELIST", "n[0-999999999999]"),
        ("SLURM_STEP_NODELIST", "n" + "[0-9]" * 30),
        *(("SLURM_STEP_TASKS_PER_NODE", v) for v in ("3", "3,0", "2,x", "1(x99999)," * 999)),
        ("SLURM_STEP_NUM_TASKS", "4"),
        ("SLURM_PROCID", "3"),
        ("SLURM_PROCID", "-1"),
        ("SLURM_NODEID", "2"),
        ("SLURM_LOCALID", "1"),
        ("SLURM_JOB_ID", "9" * 5000),
        ("DTENSOR_CLIENT_ID", "0"),
        ("DTENSOR_JOBS", "a:1,b:1,c:1"),
        ("JOB_COMPLETION_INDEX", "3"),
        ("DTENSOR_INPUT_CLIENTS", "0"),
        ("DTENSOR_INPUT_CLIENTS", "three"),
        ("DTENSOR_INPUT_JOB", "My Job"),
    ],
    ids=lambda value: str(value)[:26],
)
def test_a_missing_or_inconsistent_variable_is_named(find, name, value):
    with pytest.raises(ConfigError, match=name) as caught:
        find("kubernetes" if name in KUBERNETES else "slurm", **{name: value})
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    ("text", "variables", "phrase"),
    [
        ("per_host = 2", {}, "dtensor-input launch"),
        ("[service]", {}, "set service.port"),
        ("per_host = 2", {"DTENSOR_JOBS": "a:1"}, "describes 2 clients, but DTENSOR_JOBS lists 1"),
        ("per_host = 2", {"DTENSOR_JOBS": "a:1,b:1"}, "CLIENT_ID must be from 0 to 1, got None"),
        ("per_host = 2\nport = 1", {"DTENSOR_CLIENT_ID": "2"}, "got '2'"),
        ("per_host = 2", {"DTENSOR_JOBS": "a,b", "DTENSOR_CLIENT_ID": "0"}, "'host:port', got 'a'"),
    ],
)
def test_without_a_scheduler_the_environment_must_fit_the_file(shell, text, variables, phrase):
    with pytest.raises(ConfigError, match=phrase):
        find_topology(load_config(shell.write(f"[mesh]\nbatch = 2\n[clients]\n{text}")), variables)


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ({}, None),
        (SLURM, "SLURM_STEP_NUM_TASKS=3"),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_NTASKS": "8"}, "SLURM_NTASKS=8"),
        (KUBERNETES, "DTENSOR_INPUT_CLIENTS=3"),
        ({"JOB_COMPLETION_INDEX": "1"}, "JOB_COMPLETION_INDEX=1"),
        ({"JOB_COMPLETION_INDEX": "0"}, None),
    ],
)
def test_one_task_of_several_is_recognised(variables, sign):
    assert sign_of_other_tasks(variables) == sign
