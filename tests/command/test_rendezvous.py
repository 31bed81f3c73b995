"""What the first host tells the launchers, on a clock that the test moves."""

import pytest

from dtensor_input.command.launch.rendezvous import Failure, Rendezvous, fatal


class Hosts:
    def __init__(self):
        self.now = 0
        self.rendezvous = Rendezvous("abc", {"mesh": "[2]"}, 300, 30, clock=lambda: self.now)

    def report(self, host, **news):
        usual = {"host": host, "launcher": host, "settings": {"mesh": "[2]"}, "attempt": 0}
        usual |= {"addresses": {host: f"{host}:1"}, "done": False, "failure": None}
        return self.rendezvous.exchange(usual | news)

    def join(self, **news):
        return [self.report(host, **news) for host in "abc"]


@pytest.fixture
def hosts():
    return Hosts()


def test_hosts_start_when_all_hold_their_ports_and_end_when_all_are_done(hosts):
    assert hosts.join() == [{}, {}, {"addresses": {"a": "a:1", "b": "b:1", "c": "c:1"}}]
    assert [reply.get("done") for reply in hosts.join(done=True)] == [None, None, True]
    assert not hosts.rendezvous.all_told()
    assert hosts.report("a", done=True)["done"] and hosts.report("b", done=True)["done"]
    assert hosts.rendezvous.all_told()


def test_a_host_that_never_joins_is_named(hosts):
    hosts.now = 300
    assert hosts.report("b") == hosts.report("a") == {}
    hosts.now = 301
    failure = hosts.report("a")["failure"]
    assert failure["final"] and failure["reason"].startswith("c did not join within 300 s")
    assert hosts.report("b") == {"failure": failure}


def test_a_silent_host_ends_the_job_and_is_not_waited_for(hosts):
    hosts.join()
    hosts.now = 30
    assert "failure" not in hosts.report("c") | hosts.report("a")
    hosts.now = 31
    failure = hosts.report("a")["failure"]
    assert failure["final"] and "launcher on b has been silent for 30 s" in failure["reason"]
    assert hosts.report("c") == {"failure": failure}
    assert hosts.rendezvous.all_told()


@pytest.mark.parametrize("failing", "abc")
def test_an_attempts_first_failure_stands_for_it_and_a_final_one_for_all(hosts, failing):
    first, second = (Failure(reason="", status=status, final=False) for status in (5, 6))
    hosts.join()
    hosts.report(failing, failure=first)
    assert hosts.join(failure=second) == [{"failure": first}] * 3
    assert list(hosts.join(attempt=1)[-1]) == ["addresses"]
    hosts.report(failing, attempt=1, failure=fatal("Ctrl-C", 130))
    assert hosts.join(attempt=2) == [{"failure": fatal("Ctrl-C", 130)}] * 3


def test_a_launcher_that_does_not_fit_is_sent_away_alone(hosts):
    hosts.join()
    assert "mesh is [4] on b but [2] on a" in str(hosts.report("b", settings={"mesh": "[4]"}))
    assert "another launcher has joined as b" in str(hosts.report("b", launcher="another"))
    assert list(hosts.report("a")) == ["addresses"]
