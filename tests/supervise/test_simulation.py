import collections
import dataclasses
import random

import pytest

import distcollect as dc
from distcollect.batches.base import Batches
from distcollect.batches.scheduler import Scheduler
from distcollect.launch.base import State
from tests.supervise.simulation import Setting, Simulation


def random_runs(seeds):
    for seed in seeds:
        setting = Setting.random(random.Random(seed))
        try:
            yield Simulation(setting, seed).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {setting}: {error}") from error


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 2000), marks=pytest.mark.full)])
def test_every_schedule_of_faults_ends_in_batches_or_an_error(seeds):
    finished = 0
    for run in random_runs(seeds):
        setting = run.setting
        serials = [serial for slots in run.delivered for serial in slots.values()]
        assert len(serials) == len(set(serials))
        if run.failure is None:
            finished += 1
            assert len(run.delivered) == setting.batches and not run.slots, "more was collected than delivered"
        else:
            assert run.failure.error in (dc.WorkerError, dc.LaunchError) and run.failure.stage
            assert setting.faults or setting.bad_host or setting.fatal_fragment or setting.max_restarts == 0, setting
    assert finished > len(seeds) / 2


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 700), marks=pytest.mark.full)])
def test_every_schedule_of_faults_delivers_groups_in_order_with_their_own_seeds(seeds):
    finished, seeds_of_task = 0, {}
    for seed in seeds:
        rng = random.Random(seed)
        setting = dataclasses.replace(Setting.random(rng), groups=rng.randint(1, 5))
        run = Simulation(setting, seed).run()
        for command in run.commands.values():
            assert seeds_of_task.setdefault(command.group.first_task, command.seeds) == command.seeds
        tasks = [run.commands[slots[slot]].group.first_task for slots in run.delivered for slot in sorted(slots)]
        assert tasks == list(range(len(tasks))), seed
        if run.failure is None:
            finished += 1
            assert len(tasks) == setting.batches * setting.groups
        else:
            assert setting.faults or setting.bad_host or setting.fatal_fragment or setting.max_restarts == 0, seed
    assert finished > len(seeds) / 2
    assert len(set(map(tuple, seeds_of_task.values()))) == len(seeds_of_task)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("nodes", [1, 3])
def test_a_group_that_ends_every_worker_is_named_and_blames_no_host(nodes, workers):
    for seed in range(10):
        run = Simulation(Setting(nodes=nodes, workers=workers, groups=4, fatal_task=9, max_restarts=5), seed).run()
        if isinstance(run.failure, dc.WorkerError):
            assert "It holds task 9." in str(run.failure)
        else:  # a node's own restarts ran out first, and the engine adds what it was running
            assert "task 9" in run.batches.describe_work(run.topology.workers_of(run.failure.node))
        assert len(run.delivered) == 2 and not warnings(run)


@pytest.mark.full
@pytest.mark.parametrize("workers", [1, 2])
def test_a_host_that_ends_every_group_is_named_and_avoided(workers):
    setting = Setting(nodes=3, workers=workers, groups=6, bad_host="host-0", dies="while collecting", batches=60)
    for seed in range(10):
        run = Simulation(setting, seed).run()
        assert run.failure is None and all(node.status.host != "host-0" for node in run.routes.values())


def test_the_simulation_notices_if_a_dropped_fragment_clears_the_count_of_restarts(monkeypatch):
    arrive = Batches.arrive

    def confirm_at_once(self, credit):
        arrive(self, credit)
        self.pool.confirm([credit.worker])

    monkeypatch.setattr(Batches, "arrive", confirm_at_once)
    with pytest.raises(AssertionError, match="replaced for ever"):
        list(random_runs(range(2000)))


def test_the_simulation_notices_a_second_ledger_that_counts_dropped_credits(monkeypatch):
    """As when a node counted the credits that it received, and cleared a worker's only when that worker died."""
    receive_credit, kill_worker, dismiss = Simulation.receive_credit, Simulation.kill_worker, Simulation.dismiss
    dropped = collections.Counter()

    def count_credit(self, node, command):
        dropped[node, command.worker] += command.worker not in node.queues
        receive_credit(self, node, command)

    def forget_worker(self, node, worker):
        del dropped[node, worker]
        kill_worker(self, node, worker)

    def dismiss_if_nothing_is_owed(self, worker):
        node = self.routes.get(self.topology.node_of(worker))
        if not any(dropped[node, each] for each in self.topology.workers_of(self.topology.node_of(worker))):
            dismiss(self, worker)

    monkeypatch.setattr(Simulation, "receive_credit", count_credit)
    monkeypatch.setattr(Simulation, "kill_worker", forget_worker)
    monkeypatch.setattr(Simulation, "dismiss", dismiss_if_nothing_is_owed)
    with pytest.raises(AssertionError, match="nothing left to do, and stays"):
        list(random_runs(range(2000)))


def test_the_simulation_notices_if_a_lost_workers_credits_are_still_owed(monkeypatch):
    leave = Scheduler.leave

    def leave_in_debt(self, worker, **options):
        owed = self._owed[worker]
        given_up = leave(self, worker, **options)
        self._owed[worker] = owed
        return given_up

    monkeypatch.setattr(Scheduler, "leave", leave_in_debt)
    with pytest.raises(AssertionError, match="nothing left to do, and stays"):
        list(random_runs(range(2000)))


def warnings(run):
    return [notice.text for notice in run.notices if notice.is_warning]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("dies", ["at start", "while building", "while collecting"])
@pytest.mark.parametrize("nodes", [1, pytest.param(4, marks=pytest.mark.full)])
def test_a_host_that_kills_every_job_is_named_once_and_avoided(nodes, dies, workers):
    setting = Setting(nodes=nodes, workers=workers, min_nodes=1, bad_host="host-0", dies=dies, batches=60)
    for seed in range(10):
        run = Simulation(setting, seed).run()
        assert run.failure is None
        assert all(node.status.host != "host-0" for node in run.routes.values()) and len(run.routes) == nodes
        named = [text for text in warnings(run) if "keep failing" in text]
        failed_once = len(run.losses) == 1
        assert len(named) == (not failed_once) and all("host-0" in text for text in named)


def test_a_fault_of_the_runs_own_blames_no_host_and_backs_off():
    run = Simulation(Setting(nodes=1, fatal_fragment=1, max_restarts=6, queue_seconds=0)).run()
    assert run.failure.error is dc.WorkerError and "max_restarts=6 is spent" in run.failure.message
    assert not warnings(run)
    delays = [run.nodes[f"0.{number}"].submitted_at - time for number, (time, _) in enumerate(run.losses, 1)]
    assert all(least <= delay <= least + 1.1 for delay, least in zip(delays, [0, 0.5, 1, 2, 4, 8], strict=True))


def test_a_launch_that_is_broken_everywhere_gets_one_more_try():
    run = Simulation(Setting(nodes=1, hosts=1, bad_host="host-0")).run()
    assert run.failure.error is dc.LaunchError and "ended before it connected" in run.failure.message
    assert len(run.nodes) == 2


HOURLY = {"time_limit": 3600, "queue_seconds": 600, "fragment_seconds": 20, "batches": 600}


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"workers": 2, "lag": 1}, {"sync": False, "lag": None, "batches": 1200}])
def test_with_handover_no_batch_waits_for_the_queue(options):
    run = Simulation(Setting(**(HOURLY | options), max_restarts=0)).run()
    assert run.failure is None and max(run.waits) < 45 and not warnings(run)
    assert len(run.losses) >= 4 and all(lost.handed_over for _, lost in run.losses)


def test_without_handover_training_waits_for_the_queue():
    run = Simulation(Setting(**HOURLY, handover=False, max_restarts=0)).run()
    assert run.failure is None and max(run.waits) > 590


def test_no_successor_is_submitted_in_the_first_half_of_a_time_limit():
    run = Simulation(Setting(**(HOURLY | {"nodes": 1, "queue_seconds": 3000, "batches": 300}))).run()
    assert 1800 <= run.nodes["0.1"].submitted_at - run.nodes["0.0"].started_at < 1805


def test_no_successor_is_submitted_if_the_learners_job_ends_first():
    run = Simulation(Setting(**(HOURLY | {"nodes": 1, "batches": 300}), learner_ends_at=4000)).run()
    assert run.nodes["0.1"].submitted_at >= run.losses[0][0]


@pytest.mark.full
@pytest.mark.parametrize("quota", ["max_running", "max_submitted"])
def test_a_quota_that_forbids_the_overlap_breaks_nothing(quota):
    run = Simulation(Setting(**HOURLY, max_restarts=0, **{quota: 2})).run()
    assert run.failure is None and run.losses and all(lost.planned for _, lost in run.losses)


def test_a_successor_is_cancelled_when_the_time_limit_is_extended():
    run = Simulation(Setting(**(HOURLY | {"nodes": 1, "batches": 220})))
    run.after(3500, setattr, run.setting, "time_limit", 9000)
    run.run()
    assert run.nodes["0.1"].status.state is State.ENDED and run.nodes["0.1"].started_at is None and not run.losses


def test_a_successor_keeps_its_place_in_the_queue_when_slurm_rounds_the_time_left_differently():
    run = Simulation(Setting(**(HOURLY | {"nodes": 1, "queue_seconds": 3000, "batches": 140})))
    run.after(3000 + 1801.5, setattr, run.setting, "time_limit", 3610)
    run.run()
    assert run.nodes["0.1"].submitted_at < 3000 + 1801.5 and list(run.nodes) == ["0.0", "0.1"]


def test_a_successor_keeps_its_place_in_the_queue_when_later_launches_are_quick():
    run = Simulation(Setting(**(HOURLY | {"nodes": 1, "batches": 200})))
    for _ in range(100):  # as the successors of a large run's other nodes would
        run.after(3300, run.supervisor._handover_clock.record_launch, 5)
    assert not run.run().nodes["0.1"].is_over and run.now > 3400


def test_a_paused_learner_does_not_time_out_a_start():
    run = Simulation(Setting(max_restarts=0))
    run.after(3.01, setattr, run, "paused_until", 500)
    assert run.run().failure is None and not run.losses


@pytest.mark.parametrize(("nodes", "ends"), [(1, True), (2, False)])
def test_refused_replacements_end_the_run_only_when_no_node_is_left(nodes, ends):
    run = Simulation(Setting(nodes=nodes, batches=1000))
    run.refusing_until = 1e9
    run.after(20, lambda: run.end(run.nodes["0.0"], "FAILED"))
    run.run()
    assert run.now > 900 and warnings(run) == ["node 0 cannot be replaced yet: QOSMaxSubmitJobPerUserLimit"]
    assert ("could not be replaced" in run.failure.message) if ends else run.failure is None
