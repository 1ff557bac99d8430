"""A call that never returns costs its worker, and one that only takes long does not."""

import math
import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.node import call_watch
from distcollect.supervise import call_limits
from distcollect.supervise.call_limits import CallLimits
from distcollect.util import waiting
from tests.fakes import Count, echo
from tests.helpers import collect, collector, episode_collector, sampled, until, values
from tests.supervise.test_hardships import is_first


def hang_once():
    if is_first("has-hung"):
        threading.Event().wait()


class Hangs(Count):
    """Of all envs, the first that makes call `number` of this method never returns."""

    def __init__(self, method, number, length=3):
        super().__init__(length)
        self.hangs_in, self.calls_left = method, number

    def count_call(self, method):
        self.calls_left -= method == self.hangs_in
        if method == self.hangs_in and not self.calls_left:
            hang_once()

    def reset(self, **keywords):
        self.count_call("reset")
        return super().reset(**keywords)

    def step(self, action):
        self.count_call("step")
        return super().step(action)

    def work(self):
        self.count_call("work")
        return "done"


def impatient(make, *, shortest=1.0, times=20):
    """A factory whose worker has a rule for "auto" in seconds instead of minutes."""

    def factory():
        call_limits.SHORTEST_LIMIT, call_limits.TIMES_THE_LONGEST, call_watch.LONG_SECONDS = shortest, times, 0.2
        return make()

    return factory


def losses(caplog):
    return [message for message in caplog.messages if "was lost" in message]


#: Workers look at their calls five times within this.
OFTEN = {"heartbeat_timeout": 2}
IN_THIS_FILE = r"at \S+test_step_timeout.py:\d+ in hang_once \(inside \S+threading.py:\d+ in wait\)"


def test_the_rule_for_auto():
    limits, other = CallLimits("auto"), CallLimits("auto")
    assert limits.limit("a step") == math.inf
    assert limits.record("a step", 0.001) and not limits.record("a step", 30)
    assert (limits.limit("a step"), limits.limit("a reset")) == (600, math.inf)
    assert limits.record("a step", 100) and not limits.record("a step", 40) and limits.limit("a step") == 2000
    assert other.record("a reset", 50) and other.record("a step", 1) and limits.merge(other.learned)
    assert other.merge(limits.learned) and not other.merge(limits.learned)
    assert limits.learned == other.learned == {"a step": 2000, "a reset": 1000}
    for step_timeout, expected in ((5, 5), (None, math.inf)):
        fixed = CallLimits(step_timeout)
        assert fixed.limit("a step") == expected and not fixed.record("a step", 100)
        assert fixed.limit("a step") == expected


PLACES = [("step", 2, "a step"), ("reset", 2, "a reset"), ("policy", 2, "a call of the policy")]


@pytest.mark.parametrize(("method", "number", "kind"), sampled([*PLACES, ("step", 5, "a step")], quick=PLACES[:1]))
def test_by_default_the_only_worker_is_replaced_when_a_later_call_never_returns(method, number, kind, caplog):
    def policy(td):
        if method == "policy" and td["observation"].item() == number:
            hang_once()
        return echo(td)

    factory = impatient(lambda: Hangs(method, number))
    batches = collect("dist-sync", [factory], policy, frames=4, batches=2, **OFTEN)
    assert values(batches[0], "action") == [1, 2, 3, 1]
    assert values(batches[1], "action") == ([1, 2, 3, 1] if number == 5 else [2, 3, 1, 2])
    [loss] = losses(caplog)
    assert re.search(f'stuck in {kind} {IN_THIS_FILE} for 1 s, the limit of step_timeout="auto"', loss)


def test_and_so_is_a_policy_server_whose_workers_wait(caplog):
    def policy(td):
        if (td["observation"] == 2).any():
            hang_once()
        return echo(td)

    options = {"policy_factory": impatient(lambda: policy), "inference": "node", **OFTEN}
    [batch] = collect("dist-sync", [impatient(Count)], frames=4, **options)
    [loss] = losses(caplog)
    assert values(batch, "action") == [1, 2, 3, 1] and "the policy server on cpu" in loss
    assert re.search(f"stuck in a call of the policy {IN_THIS_FILE} for 1 s", loss)


@pytest.mark.full
def test_step_0_of_a_later_tape_is_no_first_step(caplog):
    factory = impatient(lambda: Hangs("step", 65, length=70))
    with episode_collector("multi-sync", [factory], episodes=1, **OFTEN) as running:
        assert values(next(running), "observation") == list(range(1, 71))
    assert "stuck in a step" in losses(caplog)[0]


class Compiles(Count):
    """Its first step waits for a file."""

    def __init__(self, file):
        super().__init__()
        self.file = Path(file)

    def step(self, action):
        until(self.file.exists, 1e6)
        return super().step(action)


@pytest.mark.full
@pytest.mark.parametrize("workers", [1, 2])
def test_a_first_call_only_draws_warnings_until_another_has_finished(workers, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_FIRST_NOTICE", 0.5)

    def on_the_second_node():
        return Compiles("never" if is_first("has-hung") else "compiled")

    factories = [
        impatient(make, shortest=0.2, times=1.5) for make in (lambda: Compiles("compiled"), on_the_second_node)
    ]
    with collector("dist-sync", factories, frames=3 * workers, num_workers_per_collector=workers, **OFTEN) as running:
        running.call_env("pid")
        with pytest.raises(TimeoutError):
            running.next(timeout=2)
        assert not losses(caplog)
        assert re.search(r"Worker \d has spent \d+ s in a step at \S+helpers.py:\d+ in until", caplog.text)
        Path("compiled").touch()
        assert values(next(running), "observation") == [1, 2, 3] * 2 * workers
    [loss] = losses(caplog)
    assert loss.startswith("node 1") and int(re.search(r"stuck in a step .* for (\d+) s", loss)[1]) >= 2


@pytest.mark.full
def test_the_first_call_of_the_policy_after_the_warm_up_may_compile(caplog):
    def policy(td):
        if td["observation"].item() == 4:
            time.sleep(2)
        return echo(td)

    factory = impatient(lambda: Count(length=9), shortest=0.2)
    _, batch = collect("multi-sync", [factory], policy, frames=3, batches=2, init_random_frames=3, **OFTEN)
    assert values(batch, "action") == [4, 5, 6] and not losses(caplog)


@pytest.mark.full
@pytest.mark.parametrize(
    ("batch", "where"),
    [(dc.SerialEnv, IN_THIS_FILE), (dc.ParallelEnv, f"of env 1 of a ParallelEnv {IN_THIS_FILE}")],
    ids=["serial", "parallel"],
)
def test_a_number_limits_a_first_call_too_and_the_warning_names_the_task(batch, where, caplog):
    factory, tasks = batch(2, [Count, lambda: Hangs("step", 1)]), [{"seed": 7}, {"seed": 8}]
    with episode_collector("multi-sync", [factory], episodes=2, tasks=tasks, step_timeout=1) as running:
        assert values(next(running), "observation") == [1, 2, 3] * 2
    [loss] = losses(caplog)
    assert re.search(f"stuck in a step {where} for step_timeout=1 s, while it ran tasks 0 to 1: .'seed': 7", loss)


@pytest.mark.full
def test_many_short_calls_and_a_stopped_process_are_not_stuck(caplog):
    with collector("multi-sync", [lambda: Count(length=99, delay=0.3)], frames=8, step_timeout=1.5) as running:
        [pid] = running.call_env("pid")
        with pytest.raises(TimeoutError):
            running.next(timeout=0.4)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(2)
        os.kill(pid, signal.SIGCONT)
        assert values(next(running), "observation") == list(range(1, 9))
    assert not losses(caplog)


@pytest.mark.full
def test_a_call_of_the_envs_method_is_compared_with_others_of_its_name(caplog):
    with collector("multi-sync", impatient(lambda: Hangs("work", 2)), frames=3, **OFTEN) as running:
        assert running.call_env("work") == ["done", "done"]
        assert running.call_env("work") == ["done"]
        assert values(next(running), "observation") == [1, 2, 3] * 2
    assert re.search(rf"stuck in the env's work\(\) {IN_THIS_FILE}", losses(caplog)[0])


@pytest.mark.full
@pytest.mark.parametrize("goes_on", [False, True])
def test_max_frames_per_traj_is_advised_only_for_an_episode_that_goes_on(goes_on, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_FIRST_NOTICE", 0.3)
    factory = impatient(lambda: Count(length=10**9, delay=0.01) if goes_on else Hangs("step", 1))
    expected = (
        "Worker 0 is still stepping task 0: {'seed': 7}. If an episode may never end, set max_frames_per_traj"
        if goes_on
        else f"Worker 0 has spent \\d+ s in a step {IN_THIS_FILE}, running task 0: {{'seed': 7}}"
    )
    with episode_collector("multi-sync", [factory], episodes=1, tasks=[{"seed": 7}], **OFTEN) as running:

        def has_warned():
            with pytest.raises(TimeoutError):
                running.next(timeout=0.2)
            return re.search(expected, caplog.text)

        until(has_warned, 20)
    assert ("max_frames_per_traj" in caplog.text) == goes_on
