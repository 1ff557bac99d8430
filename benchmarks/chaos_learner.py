"""The run that `benchmarks.chaos` attacks: a learner that audits every step, and nodes that say when they start."""

import ctypes
import faulthandler
import logging
import os
import pickle
import signal
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from tensordict import TensorDict

import distcollect as dc
from distcollect.launch import slurm
from distcollect.launch.base import Job, State, Status
from distcollect.launch.local import LocalLauncher
from distcollect.launch.table import LAUNCHERS
from distcollect.node import program as node_program
from distcollect.process import forkserver
from distcollect.transport.links.table import LINKS
from tests.cluster.lab import NODES
from tests.fakes import Stamped
from tests.oracle import Ledger

WORKERS_PER_NODE, STEPS = 2, 2
HEARTBEAT_TIMEOUT = 2
GIL_SECONDS = 3
#: The time limit of a forked node that starts while faults are dealt, so that handovers fall among them.
TIME_LIMIT = 8

# The processes of a run speak through files in its working folder.
EVENTS, FAULTS_ARE_ON, HURRY = Path("events"), Path("faults-are-on"), Path("hurry")


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One of the benchmark's runs."""

    link: str
    sync: bool
    served: bool
    on_slurm: bool
    batches: int
    seed: int


def announce(*words):
    with EVENTS.open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


class AnnouncedEnv(Stamped):
    """Sleeps in each step, until the faults are over."""

    def __init__(self):
        super().__init__(delay=0.02)
        announce("worker", os.getpid(), socket.gethostname())

    def step(self, action):
        if self.delay and HURRY.exists():
            self.delay = 0
        return super().step(action)


class LargePolicy(torch.nn.Module):
    """All its 2 MB of weights hold one value, which is its action. A torn push would make that -1."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(500_000))

    def forward(self, observation):
        least, most = torch.aminmax(self.weight[::1000])  # one from each page of memory
        return torch.where(least == most, least, -1).expand(*observation.shape[:-1], 1)


class NamespaceLauncher(LocalLauncher):
    """Forks nodes onto the test cluster's hosts. That takes milliseconds, where a SLURM job has to import torch."""

    listen_on = "0.0.0.0"
    is_sealed = True
    has_time_limits = True

    def __init__(self, run_dir):
        super().__init__(run_dir)
        self._ends_at = {}

    def addresses(self):
        return slurm.own_addresses()

    def start(self, credentials, nodes, incarnation, *, avoid=()):
        hosts, jobs = [host for host in NODES if host not in avoid] or NODES, []
        for node in nodes:
            job = Job(id=f"{node}.{incarnation}", log=self._run_dir / f"node-{node}.log")
            self._processes[job.id] = forkserver.Process(
                f"{__name__}:run_node", hosts[node % len(hosts)], credentials, node, incarnation, log=job.log
            )
            if FAULTS_ARE_ON.exists():
                self._ends_at[job.id] = time.monotonic() + TIME_LIMIT
            jobs.append(job)
        return jobs

    def poll(self, jobs):
        statuses = super().poll(jobs)
        for id, status in statuses.items():
            if status.state is State.RUNNING and id in self._ends_at:
                statuses[id] = Status(State.RUNNING, seconds_left=max(0, self._ends_at[id] - time.monotonic()))
        return statuses

    def stop(self, job):
        self._ends_at.pop(job.id, None)
        return super().stop(job)


def run_node(host, credentials, node, incarnation):
    """Take the network and the name of the host's slurmd, and go on as a node does under SLURM."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    slurmd = Path(os.environ["SLURM_LAB_DIR"], "run", f"{host}.pid").read_text().strip()
    for kind in ("net", "uts"):
        with open(f"/proc/{slurmd}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {host}")
    os.environ["SLURMD_NODENAME"] = host
    forkserver.become_template()
    announce("node", os.getpid(), host)
    node_program.run(credentials, node, incarnation)


def build_served_policy():
    announce("server", os.getpid(), socket.gethostname())
    return LargePolicy()


def launch_options(setting):
    if not setting.on_slurm:
        # The nodes are forked from a copy of this process, which should have imported all that they need.
        list(dc.SyncDataCollector(Stamped, LargePolicy(), frames_per_batch=1, total_frames=1))
        LINKS[setting.link].end(is_supervisor=False)
        forkserver.become_template()
        LAUNCHERS["namespaces"] = lambda run_dir, settings: NamespaceLauncher(run_dir)
        return {"launcher": "namespaces", "startup_timeout": 5}
    prolog = Path("prolog.sh").absolute()
    prolog.write_text(f'#!/bin/sh\necho node "$SLURM_TASK_PID" "$SLURMD_NODENAME" >>{EVENTS}\n')
    prolog.chmod(0o700)
    # Two nodes fit on a host, so that there is room for all of them if a host is taken for a bad one.
    job = {"cpus_per_task": 4, "slurm_srun_args": [f"--task-prolog={prolog}"]}
    return {"launcher": "submitit", "startup_timeout": 90, "slurm_kwargs": job}


def hold_the_gil(*_):
    began = time.monotonic()
    ctypes.PyDLL(None).sleep(GIL_SECONDS)
    announce("pause", began, time.monotonic())


def learn(setting):
    """The learner's process. SIGUSR1 makes it hold the GIL, and SIGQUIT print its threads."""
    with open("learner.log", "a") as log:
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    options, policy = launch_options(setting), LargePolicy()
    if setting.served:
        options |= {"inference": "node", "policy_factory": build_served_policy}
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGUSR1, hold_the_gil)
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT)
    frames_per_batch = STEPS * WORKERS_PER_NODE * (len(NODES) if setting.sync else 1)
    collector = (dc.RPCDataCollector if setting.link == "rpc" else dc.DistributedDataCollector)(
        [AnnouncedEnv] * len(NODES),
        policy,
        frames_per_batch=frames_per_batch,
        total_frames=frames_per_batch * setting.batches,
        sync=setting.sync,
        num_workers_per_collector=WORKERS_PER_NODE,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        max_restarts=1000,
        seed=setting.seed,
        **options,
    )
    with collector, tempfile.TemporaryFile() as record:  # on disk, so as not to pass for a leak
        asked_at = time.monotonic()
        for number, batch in enumerate(collector):
            announce("batch", asked_at, time.monotonic(), *batch["collector", "worker_id"].unique().tolist())
            assert (batch["action"][..., 0] == batch["collector", "policy_version"]).all()
            pickle.dump((batch.numpy(), batch.shape), record)
            if not HURRY.exists():
                # The batches have to outlast the faults, so the last ones are taken slowly.
                time.sleep(0.5 if setting.on_slurm or setting.batches - number < 400 else 0.05)
                policy.weight.data += 1
                collector.update_policy_weights_()
            asked_at = time.monotonic()
        ledger = Ledger()
        record.seek(0)
        while record.peek(1):
            ledger.add(TensorDict(*pickle.load(record)))
    stats = collector.stats()
    assert len(ledger.stamps) == ledger.frames == stats["frames"] == collector.total_frames
    announce("audited", ledger.frames, stats["restarts"])
