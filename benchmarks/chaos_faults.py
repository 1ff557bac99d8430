"""The faults of `benchmarks.chaos`. They are dealt from outside the learner, so they go on while it is paused."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.chaos_learner import EVENTS, GIL_SECONDS, HEARTBEAT_TIMEOUT, WORKERS_PER_NODE
from tests.cluster.lab import NODES, SCRIPT

#: How often each kind is chosen.
KINDS = {
    "kill worker": 4,
    "kill node": 3,
    "kill server": 3,
    "stop server": 1,
    "stop worker": 1,
    "stop node": 1,
    "stop and resume": 3,
    "cut": 1,
    "time-limit warning": 3,
    "stop learner": 0.6,
    "hold GIL": 0.6,
    "during push": 5,
    "during start-up": 4,
}
#: A connection with this many bytes yet to be acknowledged is carrying weights.
_PUSH_BYTES = 50_000


@dataclass(kw_only=True)
class Victim:
    """The process of a node, a worker or a policy server."""

    role: str
    process: psutil.Process
    host: str
    was_warned: bool = False
    was_killed: bool = False

    def status(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if not self.was_killed and self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE:
                return "stopped" if self.process.status() == psutil.STATUS_STOPPED else "running"
        return "gone"


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A fault that hit something."""

    kind: str
    time: float
    #: Whether an earlier fault was still in force, or a worker that it had cost was still missing.
    overlaps: bool


class Observer:
    """Follows what the processes of a run announce."""

    def __init__(self):
        EVENTS.touch()
        self._position = 0
        self.victims = []
        self.newest_node = None
        #: The beginning and the end of each wait for a batch, and of each pause of the learner.
        self.waits, self.pauses = [], []
        #: When each worker's fragment was last delivered.
        self.delivered_at = {}
        self.frames = self.restarts = None

    def update(self):
        with EVENTS.open("rb") as file:
            file.seek(self._position)
            lines = [line for line in file if line.endswith(b"\n")]
        self._position += sum(map(len, lines))
        for line in lines:
            match line.decode().split():
                case ["node" | "worker" | "server" as role, pid, host]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self.victims.append(victim := Victim(role=role, process=psutil.Process(int(pid)), host=host))
                        self.newest_node = victim if role == "node" else self.newest_node
                case ["batch", began, ended, *workers]:
                    self.waits.append((float(began), float(ended)))
                    self.delivered_at |= dict.fromkeys(workers, float(ended))
                case ["pause", began, ended]:
                    self.pauses.append((float(began), float(ended)))
                case ["audited", frames, restarts]:
                    self.frames, self.restarts = int(frames), int(restarts)

    def all_delivered_since(self, moment):
        return sum(time > moment for time in self.delivered_at.values()) == len(NODES) * WORKERS_PER_NODE

    def stall_after(self, moment):
        """The longer of the two waits for a batch that ended next, less the learner's own pauses in it."""
        waits = [wait for wait in self.waits if wait[1] > moment][:2]
        return max(
            ended - began - sum(max(0, min(ended, end) - max(began, start)) for start, end in self.pauses)
            for began, ended in waits
        )


class Striker:
    """Deals faults. Each method that deals one returns whether it hit something that was running."""

    def __init__(self, *, learner, observer, rng, start_up_seconds):
        self._learner, self._observer, self._rng, self._start_up_seconds = learner, observer, rng, start_up_seconds
        self._cut_hosts, self._timers = set(), []
        self._learner_is_paused_until = 0
        self.faults = []

    def deal(self, kind=None):
        kind = kind or self._rng.choices(list(KINDS), list(KINDS.values()))[0]
        if strike := self._aim(kind):
            fault = Fault(kind=kind, time=time.monotonic(), overlaps=self._is_hurt())
            with contextlib.suppress(psutil.NoSuchProcess):
                if strike():
                    self.faults.append(fault)

    def wait_for_faults_to_end(self):
        while self._timers:
            self._timers.pop().join()

    def _aim(self, kind):
        """Wait for the moment, and choose the victim. Returns the function that strikes, or None for no victim."""
        if kind == "stop learner":
            return self._stop_learner
        if kind == "hold GIL":
            return self._hold_gil
        if kind == "during push":
            victim = self._wait_for(self._node_amid_a_push, seconds=0.2)
        elif kind == "during start-up":
            victim = self._node_that_starts()
        else:
            roles = (
                ["node", "worker", "server"]
                if "resume" in kind
                else [*{"worker", "server"} & {*kind.split()}] or ["node"]
            )
            victim = self._rng.choice([each for each in self._running() if each.role in roles] or [None])
        if victim is None:
            return None
        strikes = {"kill": self._kill, "stop": self._stop, "cut": self._cut, "time-limit": self._warn}
        if kind.startswith("during"):
            strike = self._rng.choice([self._kill] * 4 + [self._stop_and_resume, *strikes.values()])
        else:
            strike = self._stop_and_resume if "resume" in kind else strikes[kind.split()[0]]
        return lambda: victim.status() == "running" and strike(victim)

    def _running(self):
        observer = self._observer
        observer.update()
        observer.victims = [each for each in observer.victims if each.status() != "gone"]
        return [each for each in observer.victims if each.status() == "running" and each.host not in self._cut_hosts]

    def _is_hurt(self):
        running = self._running()
        is_in_force = len(running) < len(self._observer.victims) or self._cut_hosts
        is_short = sum(each.role == "worker" for each in running) < len(NODES) * WORKERS_PER_NODE
        return bool(is_in_force or is_short or time.monotonic() < self._learner_is_paused_until)

    def _wait_for(self, find, *, seconds):
        deadline = time.monotonic() + seconds
        while not (found := find()) and time.monotonic() < deadline:
            time.sleep(0.005)
        return found

    def _node_amid_a_push(self):
        receivers = {row[2] for row in _tcp_table("self") if int(row[4].partition(":")[0], 16) > _PUSH_BYTES}
        for victim in self._running() if receivers else []:
            with contextlib.suppress(psutil.Error, OSError):
                if victim.role == "node" and receivers & _local_addresses(victim.process.pid):
                    return victim
        return None

    def _node_that_starts(self):
        observer = self._observer
        observer.update()
        before = observer.newest_node

        def newcomer():
            observer.update()
            return observer.newest_node is not before and observer.newest_node

        if victim := self._wait_for(newcomer, seconds=4 * self._start_up_seconds if before else 60):
            time.sleep(self._start_up_seconds * self._rng.random() ** 2)
        return victim or None

    def _later(self, function, *args):
        """End a fault after a time that may or may not be enough for it to be noticed."""
        seconds = self._rng.uniform(0.1, 2 * HEARTBEAT_TIMEOUT)
        self._timers.append(timer := threading.Timer(seconds, function, args))
        timer.start()
        return seconds

    def _kill(self, victim):
        victim.process.kill()
        victim.was_killed = True
        return True

    def _stop(self, victim):
        victim.process.suspend()
        return True

    def _stop_and_resume(self, victim):
        def resume():
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.process.resume()

        self._later(resume)
        return self._stop(victim)

    def _warn(self, victim):
        is_news, victim.was_warned = not victim.was_warned, True
        victim.process.send_signal(signal.SIGUSR2)
        return is_news

    def _cut(self, victim):
        def heal():
            subprocess.run([SCRIPT, "heal", victim.host], check=True)
            self._cut_hosts.remove(victim.host)

        if victim.host in self._cut_hosts:
            return False
        self._cut_hosts.add(victim.host)
        subprocess.run([SCRIPT, "cut", victim.host], check=True)
        self._later(heal)
        return True

    def _stop_learner(self):
        if (now := time.monotonic()) < self._learner_is_paused_until:
            return False
        os.kill(self._learner.pid, signal.SIGSTOP)
        self._learner_is_paused_until = now + self._later(os.kill, self._learner.pid, signal.SIGCONT)
        self._observer.pauses.append((now, self._learner_is_paused_until))
        return True

    def _hold_gil(self):
        if (now := time.monotonic()) < self._learner_is_paused_until:
            return False
        os.kill(self._learner.pid, signal.SIGUSR1)
        self._learner_is_paused_until = now + GIL_SECONDS
        return True


def _tcp_table(pid):
    """The sockets of a process's network. Columns 1, 2, 4 and 9 are the two ends, the queues and the inode."""
    return [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]


def _local_addresses(pid):
    files = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    return {row[1] for row in _tcp_table(pid) if f"socket:[{row[9]}]" in files}
