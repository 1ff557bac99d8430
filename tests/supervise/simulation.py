"""The real supervisor, batches and scheduler, in a simulated cluster with a simulated clock."""

import collections
import heapq
import itertools
import random
from dataclasses import dataclass, field

from distcollect.arguments.options import CollectOptions, WorkerOptions
from distcollect.batches.base import Progress
from distcollect.batches.episodes import EpisodeBatches
from distcollect.batches.frames import FrameBatches
from distcollect.batches.topology import Topology
from distcollect.launch.base import Job, State, Status
from distcollect.supervise import vocabulary as v
from distcollect.supervise.supervisor import Supervisor
from distcollect.transport.messages import Hello, Joined, Lost, Notice, Retiring
from distcollect.util.errors import WorkerError

FAULTS = ("kill node", "kill worker", "freeze", "warn", "refuse", "pause", "preempt")


@dataclass(kw_only=True)
class Setting:
    """A run and its cluster. Times are in seconds."""

    nodes: int = 2
    workers: int = 1
    sync: bool = True
    workers_share_batches: bool = True
    lag: int | None = 0
    min_nodes: int | None = None
    batches: int = 20
    max_restarts: int = 3
    handover: bool = True
    fragment_seconds: float = 1
    queue_seconds: float = 2
    hosts: int = 3
    time_limit: float | None = None
    learner_ends_at: float | None = None
    #: A QOS's limits on the jobs that may run, and on those that may be submitted.
    max_running: int | None = None
    max_submitted: int | None = None
    #: On this host every job dies: "at start", "while building" or "while collecting".
    bad_host: str | None = None
    dies: str = "at start"
    #: Every worker dies in this fragment of its life.
    fatal_fragment: int | None = None
    #: The number of random faults, which come in bursts.
    faults: int = 0
    #: If given, a batch is so many groups of one episode.
    groups: int | None = None
    #: This task ends every worker that runs it.
    fatal_task: int | None = None

    @classmethod
    def random(cls, rng):
        sync, nodes = rng.random() < 0.5, rng.randint(1, 4)
        return cls(
            nodes=nodes,
            workers=rng.randint(1, 3),
            sync=sync,
            workers_share_batches=rng.random() < 0.5,
            lag=rng.choice([0, 1, 3] if sync else [None, 0, 2, 5]),
            min_nodes=rng.randint(1, nodes),
            batches=rng.randint(5, 25),
            max_restarts=rng.choice([0, 1, 3, 3, 10, 10]),
            handover=rng.random() < 0.8,
            queue_seconds=rng.choice([0.1, 2, 10]),
            hosts=rng.randint(1, 3),
            time_limit=rng.choice([None, None, 30]),
            max_running=rng.choice([None, None, nodes]),
            max_submitted=rng.choice([None, None, None, nodes]),
            bad_host=rng.choice([None, None, None, "host-0"]),
            dies=rng.choice(["at start", "while building", "while collecting"]),
            fatal_fragment=rng.choice([None] * 5 + [1, 2, 3]),
            faults=rng.choice([0, 3, 10, 20]),
        )


@dataclass(kw_only=True, eq=False)
class Node:
    """One job, and the process in it."""

    id: v.LaunchId
    job: Job
    avoid: tuple
    submitted_at: float
    status: Status = field(default_factory=lambda: Status(State.PENDING, "Priority"))
    started_at: float | None = None
    is_admitted: bool = False
    is_frozen: bool = False
    is_disconnected: bool = False
    retiring_since: float | None = None
    #: By live worker: the credits that it holds. A replaced worker gets a new queue.
    queues: dict = field(default_factory=dict)
    fragments: collections.Counter = field(default_factory=collections.Counter)
    #: When its latest message arrives, and when the latest credit reaches it, since messages keep their order.
    last_arrival: float = 0
    last_credit: float = 0

    @property
    def is_running(self):
        return self.status.state is State.RUNNING and not self.is_frozen and not self.is_disconnected

    @property
    def is_over(self):
        return self.status.state in (State.ENDED, State.EVICTED)


class Simulation:
    """Stands in for `Fleet`, `Engine`, SLURM, the nodes and the user, and asserts what must always hold."""

    def __init__(self, setting, seed=0):
        self.setting, self.rng = setting, random.Random(seed)
        self.now, self.agenda, self.order = 0.0, [], itertools.count()
        self.topology = Topology(
            workers_per_node=setting.workers,
            nodes_share_batches=setting.sync,
            workers_share_batches=setting.workers_share_batches,
            leading_shape=(),
        )
        self.supervisor = Supervisor(
            max_restarts=setting.max_restarts,
            startup_timeout=20,
            handover=setting.handover,
            address="the learner",
            defers_blame=bool(setting.groups),
        )
        workers = WorkerOptions(max_policy_lag=setting.lag, max_restarts=setting.max_restarts)
        if setting.groups:
            options = {"trajs_per_batch": setting.groups, "tasks": [{}] * setting.groups * setting.batches}
        else:
            options = {"frames_per_batch": 1, "total_frames": setting.batches}
        kind = EpisodeBatches if setting.groups else FrameBatches
        self.batches = kind(topology=self.topology, options=CollectOptions.take(options), workers=workers)
        self.batches.pool = self
        self.nodes, self.routes, self.confirmed, self.commands = {}, {}, [], {}
        self.paused_until = self.refusing_until = 0
        self.version, self.asked_at, self.has_enough_nodes = 0, None, False
        self.slots, self.seeds = {}, set()
        self.delivered, self.waits, self.losses, self.notices, self.failure = [], [], [], [], None
        self.losses_since_a_batch = 0

    def run(self):
        setting = self.setting
        self.batches.add_nodes(setting.nodes)
        self.batches.start(Progress(), entropy=0, generation=0)
        for node in range(setting.nodes):
            workers = tuple(self.topology.workers_of(node))
            id = self.supervisor.add(name=f"node {node}", workers=workers, now=0)
            self.submit(v.Submit(id=id, avoid=()))
        self.observe(v.OwnJobSeen(seconds_left=setting.learner_ends_at))
        bursts = [self.rng.uniform(0, 25) for _ in range(3)]
        for _ in range(setting.faults):
            self.after(self.rng.choice(bursts) + self.rng.expovariate(1), self.strike, self.rng.choice(FAULTS))
        self.in_learner(0, self.tick)
        self.in_learner(0, self.ask)
        while len(self.delivered) < setting.batches and self.failure is None:
            self.now, _, is_learners, function, args = heapq.heappop(self.agenda)
            if is_learners and self.now < self.paused_until:
                heapq.heappush(self.agenda, (self.paused_until, _, True, function, args))
                continue
            try:
                function(*args)
            except WorkerError as error:
                self.failure = error
                break
            self.take_batch()
            waited = 0 if self.asked_at is None else self.now - self.asked_at
            assert waited < 2000 + 3 * setting.queue_seconds, "the run hangs"
        return self

    def after(self, seconds, function, *args):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), False, function, args))

    def in_learner(self, seconds, function, *args):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), True, function, args))

    # The user.

    def ask(self):
        self.version += 1
        self.asked_at = self.now
        if self.has_enough_nodes:
            self.request()

    def request(self):
        self.batches.plan(Progress())
        self.batches.request(self.version)

    def take_batch(self):
        if self.asked_at is None or self.now < self.paused_until:
            return
        if not self.has_enough_nodes and self.batches.ready_nodes() >= (self.setting.min_nodes or self.setting.nodes):
            self.has_enough_nodes, self.asked_at = True, self.now
            self.request()
        if self.has_enough_nodes and (batch := self.batches.scheduler.deliver()):
            slots = self.slots.pop(batch.number)
            assert sorted(slots) == list(range(self.setting.groups or len(batch.team.slots)))
            if self.setting.groups:
                self.batches.take_oldest_tasks()  # as `finish` does
            assert self.setting.lag is None or self.version - batch.version <= self.setting.lag
            self.delivered.append(slots)
            self.waits.append(self.now - self.asked_at)
            self.asked_at = None
            self.in_learner(self.rng.uniform(0, 0.5), self.ask)

    # The pool, as the batches see it.

    def send_credits(self, credits):
        for credit in credits:
            self.send(credit)

    def send(self, command):
        self.commands[command.serial] = command
        if command.seeds is not None and command.group is None:
            assert tuple(command.seeds) not in self.seeds, "a random stream is used twice"
            self.seeds.add(tuple(command.seeds))
        if node := self.routes.get(self.topology.node_of(command.worker)):
            node.last_credit = max(node.last_credit + 1e-6, self.now + self.rng.choice([0.01, 0.5]))  # behind a push
            self.after(node.last_credit - self.now, self.receive_credit, node, command)

    def dismiss(self, worker):
        if node := self.routes.get(self.topology.node_of(worker)):
            self.disconnect(node, v.DISMISSED)

    def confirm(self, workers):
        self.confirmed += workers

    def blame(self, loss):
        self.in_learner(0, self.observe, v.HostBlamed(loss=loss))

    # The fleet and the engine.

    def observe(self, observation):
        while self.confirmed:
            assert not self.supervisor.handle(v.FragmentUsed(worker=self.confirmed.pop()), self.now)
        for action in self.supervisor.handle(observation, self.now):
            match action:
                case v.Submit():
                    self.in_learner(0.05, self.submit, action)
                case v.Cancel():
                    self.after(0.05, self.end, self.nodes[action.job.id], "CANCELLED")
                case v.Admit():
                    self.admit(self.node_of(action.id))
                case v.Route():
                    assert action.id.member not in self.routes, "two incarnations of a node collect at once"
                    self.routes[action.id.member] = self.node_of(action.id)
                case v.HangUp():
                    self.disconnect(self.node_of(action.id), "it was told to go")
                case v.Report():
                    self.apply(action.event)
                case v.GiveUp():
                    self.failure = self.failure or action.failure

    def node_of(self, id):
        return self.nodes[f"{id.member}.{id.incarnation}"]

    def apply(self, event):
        match event:
            case Joined():
                assert event.worker not in self.batches.scheduler.live
                self.batches.admit(event)
                self.batches.join(event.worker)
            case Retiring():
                self.routes[self.topology.node_of(event.workers[0])].retiring_since = self.now
                self.batches.retire(event.workers)
            case Lost():
                self.losses.append((self.now, event))
                self.losses_since_a_batch += not event.planned
                setting = self.setting
                allowed = setting.nodes * (setting.workers + 1) * (setting.max_restarts + 1) * setting.hosts
                assert self.losses_since_a_batch <= allowed, "nodes are replaced for ever, and no batch comes"
                for batch in self.batches.lose(event):
                    self.slots.pop(batch.number, None)
            case Notice():
                self.notices.append(event)

    def receive_fragment(self, node, command):
        if (credit := self.batches.scheduler.credit(command.serial)) is not None:
            slots = self.slots.setdefault(credit.batch.number, {})
            assert credit.slot not in slots
            slots[credit.slot] = command.serial
            self.batches.arrive(credit)
            if self.setting.groups or not credit.batch.missing:
                self.losses_since_a_batch = 0

    def tick(self):
        self.start_jobs()
        for connected in (False, True) if self.setting.time_limit else (False,):
            for job, (id, _) in self.supervisor.jobs(connected=connected).items():
                self.observe(v.JobSeen(id=id, status=self.status_of(self.nodes[job.id])))
        self.observe(v.Tick())
        for node in self.routes.values():
            if node.retiring_since is not None and any(node.queues.values()):
                node.retiring_since = self.now
            is_idle = node.retiring_since is not None and self.now - max(node.retiring_since, self.paused_until) > 10
            assert not is_idle, "a retiring node has nothing left to do, and stays"
        self.in_learner(1, self.tick)

    def disconnect(self, node, reason):
        def tell():
            if self.routes.get(node.id.member) is node:
                del self.routes[node.id.member]
            self.observe(v.Disconnected(id=node.id, reason=reason))

        if node.is_admitted and not node.is_disconnected:
            node.is_disconnected = True
            self.transmit(node, tell)
            if not node.is_frozen:
                self.after(0.2, self.end, node, "COMPLETED")

    def transmit(self, node, function, *args):
        node.last_arrival = max(node.last_arrival, self.now + self.rng.uniform(0, 0.05))
        self.in_learner(node.last_arrival - self.now, function, *args)
        node.last_arrival += 1e-6

    # SLURM.

    def submit(self, action):
        jobs = sum(not node.is_over for node in self.nodes.values())
        if action.id.incarnation and (self.now < self.refusing_until or jobs >= (self.setting.max_submitted or 999)):
            self.observe(v.SubmitFailed(id=action.id, reason="QOSMaxSubmitJobPerUserLimit"))
            return
        job = Job(f"{action.id.member}.{action.id.incarnation}", None)
        assert job.id not in self.nodes, "an incarnation is submitted twice"
        self.nodes[job.id] = Node(id=action.id, job=job, avoid=action.avoid, submitted_at=self.now)
        self.observe(v.Submitted(id=action.id, job=job))

    def start_jobs(self):
        setting = self.setting
        for node in [node for node in self.nodes.values() if node.status.state is State.PENDING]:
            running = sum(each.status.state is State.RUNNING for each in self.nodes.values())
            if self.now - node.submitted_at >= setting.queue_seconds and running < (setting.max_running or 999):
                hosts = [f"host-{number}" for number in range(setting.hosts)]
                usable = [host for host in hosts if host not in node.avoid] or hosts
                node.status = Status(State.RUNNING, host=usable[node.id.member % len(usable)])
                node.started_at = self.now
                self.after(self.rng.uniform(0.5, 2), self.connect, node)
                if setting.time_limit:
                    self.after(setting.time_limit - min(90, setting.time_limit / 4), self.warn, node)
                    self.after(setting.time_limit, self.end, node, "TIMEOUT")

    def status_of(self, node):
        if node.status.state is not State.RUNNING or not self.setting.time_limit:
            return node.status
        left = node.started_at + self.setting.time_limit - self.now
        return Status(State.RUNNING, host=node.status.host, seconds_left=left)

    def end(self, node, reason, state=State.ENDED):
        if not node.is_over:
            node.status = Status(state, reason, host=node.status.host)
            self.disconnect(node, "its connection closed")

    # The nodes.

    def dies(self, node, when):
        if node.status.host == self.setting.bad_host and self.setting.dies == when:
            self.end(node, "FAILED")
        return not node.is_running

    def connect(self, node):
        if node.is_running and not self.dies(node, "at start"):
            self.transmit(node, self.observe, v.Connected(id=node.id))

    def admit(self, node):
        node.is_admitted = True
        if node.is_over or node.is_frozen:
            self.disconnect(node, "its connection closed")
        self.say(node, Hello(host=node.status.host, pid=1, slurm_host=node.status.host, python=""))
        for worker in self.topology.workers_of(node.id.member):
            self.after(self.rng.uniform(0.1, 1), self.join, node, worker)

    def say(self, node, message):
        if node.is_running and node.is_admitted:
            self.transmit(node, self.observe, v.Heard(id=node.id, message=message))

    def join(self, node, worker):
        if not self.dies(node, "while building"):
            node.queues[worker], node.fragments[worker] = collections.deque(), 0
            self.say(node, Joined(worker=worker, batch_size=(), partial_resets=True))

    def receive_credit(self, node, command):
        if (queue := node.queues.get(command.worker)) is not None:  # a credit for a dead worker is dropped
            queue.append(command)
            if len(queue) == 1:
                self.begin_fragment(node, command.worker, queue)

    def begin_fragment(self, node, worker, queue):
        self.after(self.setting.fragment_seconds * self.rng.uniform(0.5, 1), self.end_fragment, node, worker, queue)

    def end_fragment(self, node, worker, queue):
        if not node.is_running or node.queues.get(worker) is not queue:
            return
        node.fragments[worker] += 1
        is_too_slow = node.status.host == self.setting.bad_host and self.setting.dies == "while collecting"
        is_fatal_task = queue[0].group is not None and queue[0].group.first_task == self.setting.fatal_task
        if is_too_slow or is_fatal_task or node.fragments[worker] == self.setting.fatal_fragment:
            self.kill_worker(node, worker)
            return
        self.transmit(node, self.receive_fragment, node, queue.popleft())
        if queue:
            self.begin_fragment(node, worker, queue)

    def kill_worker(self, node, worker):
        if self.setting.workers == 1:
            self.end(node, "FAILED")
        elif node.queues.pop(worker, None) is not None:
            self.say(node, Lost(workers=(worker,), reason=f"worker {worker} was lost"))
            self.after(self.rng.uniform(0.1, 1), self.join, node, worker)

    def warn(self, node):
        self.say(node, Retiring(workers=tuple(self.topology.workers_of(node.id.member))))

    def strike(self, fault):
        victims = [node for node in self.nodes.values() if node.is_running]
        if fault == "pause":
            self.paused_until = max(self.paused_until, self.now + self.rng.choice([1, 100]))
        elif fault == "refuse":
            self.refusing_until = self.now + self.rng.uniform(0, 20)
        elif victims:
            node = self.rng.choice(victims)
            if fault == "kill node":
                self.end(node, "FAILED")
            elif fault == "preempt":
                self.end(node, "PREEMPTED", State.EVICTED)
            elif fault == "kill worker":
                self.kill_worker(node, self.rng.choice(self.topology.workers_of(node.id.member)))
            elif fault == "warn":
                self.warn(node)
            else:
                node.is_frozen = True
                self.in_learner(5, self.disconnect, node, "it was silent")
