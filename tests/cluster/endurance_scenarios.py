"""Runs that outlast time limits and bad hosts. Each keeps to hosts of its own choice, so that all can run at once."""

import functools
import itertools
import logging
import logging.handlers
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from tests.cluster.lab import NODES
from tests.cluster.scenarios import run
from tests.fakes import Const, Stamped
from tests.helpers import collector, until, values
from tests.oracle import Ledger

BAD_HOST, GOOD_HOST, UNWANTED_HOST = NODES
DIE_AT_START = f'[ "$SLURMD_NODENAME" != {BAD_HOST} ] || exit 1'


class Witnessed(Stamped):
    """Adds its job's id to its node's file, at the beginning and the end of each step."""

    def __init__(self, node):
        super().__init__(delay=0.1)
        self.node = node

    def witness(self):
        with open(f"steps-{self.node}", "a") as file:
            print(os.environ["SLURM_JOB_ID"], file=file)

    def step(self, action):
        self.witness()
        outcome = super().step(action)
        self.witness()
        return outcome


class DiesOnTheBadHost(Stamped):
    def step(self, action):
        if os.environ["SLURMD_NODENAME"] == BAD_HOST:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class DiesOnce(Stamped):
    def step(self, action):
        if not Path("has-died").exists():
            Path("has-died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def jobs_named(name, columns="%i", states="PENDING,RUNNING"):
    return run("squeue", "-h", "-r", "-n", name, "-t", states, "-o", columns).splitlines()


def through_time_limits(name, *, minutes, replacements, **job):
    """Train on two nodes until each has been replaced so often. Returns the waits for all batches but the first."""
    ledger, policy, waits = Ledger(), Const(), []
    # The warning comes up to 30 s early, and by default a limit of two minutes could then leave no time for a handover.
    job |= {"timeout_min": minutes, "signal_delay_s": 10 * minutes}
    factories = [functools.partial(Witnessed, node) for node in range(2)]
    options = {
        "launcher": "submitit",
        "max_restarts": 0,
        "run_name": name,
        "slurm_kwargs": job,
        "interchangeable": True,
    }
    with collector("dist-sync", factories, policy, frames=5, **options) as running:
        batches_left = 5
        while batches_left:
            began = time.monotonic()
            batch = next(running)
            waits.append(time.monotonic() - began)
            ledger.add(batch)
            assert values(batch, "action") == values(batch, "collector", "policy_version")
            policy.weight.data += 1
            running.update_policy_weights_()
            nodes = running.stats()["nodes"]
            batches_left -= all(node["restarts"] >= replacements and node["state"] == "running" for node in nodes)
        assert len(ledger.stamps) == running.stats()["frames"]
    until(lambda: not jobs_named(name), 10)
    for node in range(2):
        turns = [job for job, _ in itertools.groupby(Path(f"steps-{node}").read_text().split())]
        assert len(turns) == len(set(turns)) == replacements + 1, f"these jobs collected in turn: {turns}"
    return waits[1:]


def handover(minutes="3"):
    """Successors are submitted halfway. With two minutes they would have 35 s to start, too few on a busy machine."""
    waits = through_time_limits("handover", minutes=int(minutes), replacements=2, slurm_nodelist=UNWANTED_HOST)
    usual = statistics.median(waits)
    print(f"{len(waits)} batches of {usual:.2f} s, of which the latest was {max(waits) - usual:.2f} s late")


def quota():
    """The successors cannot start while the two old jobs run."""
    through_time_limits("quota", minutes=2, replacements=1, slurm_nodelist=GOOD_HOST, qos="two")


def finish(running, ledger):
    for batch in running:
        ledger.add(batch)
    assert len(ledger.stamps) == ledger.frames == running.total_frames


def retire_first_node(running):
    """Have it replaced in a way that counts against no host."""

    def first_node():
        return running.stats()["nodes"][0]

    old = until(lambda: (node := first_node())["state"] == "running" and node, 120)
    os.kill(old["pid"], signal.SIGUSR2)
    until(lambda: first_node()["job_id"] not in (None, old["job_id"]))


def bad_host(dies):
    """SLURM prefers the bad host. The user has excluded another, which leaves one."""
    ledger, name = Ledger(), f"dies-{dies}"
    factory, setup = (Stamped, [DIE_AT_START]) if dies == "at-start" else (DiesOnTheBadHost, [])
    job = {"slurm_exclude": UNWANTED_HOST, "slurm_setup": setup}
    factories = [factory] * (2 if dies == "at-start" else 1)
    options = {"launcher": "submitit", "run_name": name, "slurm_kwargs": job, "interchangeable": True}
    log = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("distcollect").addHandler(log)
    with collector("dist-sync", factories, frames=5, batches=30, **options) as running:
        is_named = False
        while not is_named:  # SLURM passes over a host on which a job is still ending, so this may take several jobs
            ledger.add(next(running))
            time.sleep(1)  # the supervisor learns of the delivery with its next tick
            is_named = any("keep failing" in record.getMessage() for record in log.buffer)
            retire_first_node(running)
        excluded = run("squeue", "-h", "-j", running.stats()["nodes"][0]["job_id"], "-o", "%x")
        assert set(run("scontrol", "show", "hostnames", excluded).split()) == {BAD_HOST, UNWANTED_HOST}
        finish(running, ledger)
    until(lambda: not jobs_named(name), 10)


def only_host():
    """Two jobs in a row die on the one host that the user allows, and the third goes there all the same."""
    job = {"slurm_nodelist": BAD_HOST, "slurm_setup": ["[ -e has-started ] || { touch has-started; exit 1; }"]}
    options = {"launcher": "submitit", "run_name": "only-host", "slurm_kwargs": job}
    with collector("dist-sync", [DiesOnce], frames=5, batches=30, **options) as running:
        finish(running, Ledger())
    exclusions = jobs_named("only-host", "[%x]", states="all")
    assert len(exclusions) == 3 and not any("compute-node" in hosts for hosts in exclusions), exclusions


def bad_hosts():
    """One process for the three, to pay for its imports once."""
    run("scontrol", "update", f"NodeName={GOOD_HOST}", "Weight=2")
    try:
        for dies in ("at-start", "in-env"):
            print(f"== {dies}")
            bad_host(dies)
    finally:
        run("scontrol", "update", f"NodeName={GOOD_HOST}", "Weight=1")
    print("== the only host")
    only_host()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    globals()[sys.argv[1]](*sys.argv[2:])
