"""The collectors of a process group are one run."""

import functools
import itertools
import os
import signal
import time
from pathlib import Path

import gymnasium
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distcollect as dc
from tests.episode_fakes import WORKER_ID, Dice, Learner, column, episodes_of, four_cartpoles
from tests.fakes import Breaks, Const, Count, Stamped, Wordy
from tests.fixtures import write_checkpoint
from tests.helpers import (
    KINDS,
    ROOT,
    SYNC,
    alive,
    assert_equal,
    collector,
    episode_collector,
    python,
    sampled,
    until,
    values,
)
from tests.launch.fake_slurm import FakeSlurm
from tests.oracle import Ledger
from tests.ranks import on_ranks, world

TRAJ_IDS, TASK_ID = ("collector", "traj_ids"), ("collector", "task_id")


def sample(td):
    return td.set("action", torch.rand(*td.batch_size, 1, dtype=torch.float64))


class Numbered(Stamped):
    def __init__(self, delay=0.001):
        super().__init__(delay=delay)
        self.info = dc.get_worker_info()
        self.numbers = self.info.worker_id, self.info.env_index


def assert_disjoint(parts):
    everything = [each for part in parts for each in set(part)]
    assert len(everything) == len(set(everything))


QUICK = [("in-process", 3), ("multi-async", 2), ("dist-sync", 2)]


@pytest.mark.parametrize(
    ("kind", "count"), sampled([(kind, 2) for kind in KINDS] + [QUICK[0], ("dist-async", 3)], QUICK)
)
def test_ranks_share_no_frame_seed_or_id_and_get_as_many_batches(kind, count):
    size = 12 if kind in SYNC else 6

    def run(rank):
        env = functools.partial(Numbered, delay=0.01 * rank)  # so that each would get another number by itself
        options = {"seed": 3, "init_random_frames": size * count + 1, **world()}
        with collector(kind, env, sample, frames=6, batches=5 * count, **options) as running:
            numbers = running.call_env("numbers")
            assert len(running) == 5
            return list(running), numbers, running.pop_episodes(), running.stats()

    batches, numbers, episodes, stats = zip(*on_ranks(count, run), strict=True)
    assert [len(each) for each in batches] == [5] * count
    ledger = Ledger()  # which sees an id or a random draw that comes twice
    for batch in itertools.chain(*batches):
        ledger.add(batch)
    assert [each["frames"] for each in stats] == [ledger.frames] * count == [5 * size * count] * count
    assert [each["episodes"] for each in stats] == [sum(map(len, episodes))] * count
    joined = [torch.stack(each) for each in batches]
    for key in ("action", TRAJ_IDS, WORKER_ID):
        assert_disjoint(values(each, key) for each in joined)
    assert sorted(itertools.chain(*numbers)) == [(number, number) for number in range(len(numbers[0]) * count)]
    for its, its_numbers, its_episodes in zip(joined, numbers, episodes, strict=True):
        assert set(values(its, WORKER_ID)) <= {worker for worker, _ in its_numbers}
        assert {each["traj_id"] for each in its_episodes} == set(its[TRAJ_IDS][its["next", "done"][..., 0]].tolist())
        assert (its["collector", "policy_version"] == -1).sum() == 2 * size


def test_ranks_may_have_different_nodes_and_add_more():
    def run(rank):
        options = {"num_workers_per_collector": 1 + rank, "collector_class": "async", **world()}
        envs = [dc.SerialEnv(2, Numbered)] * (2 - rank)
        with collector("dist-async", envs, frames=4, **options) as running:
            running.add_nodes(1)
            until(lambda: len(running.call_env("numbers")) == (6, 8)[rank])
            return running.call_env("numbers"), [next(running) for _ in range(8)]

    (first, its_batches), (second, other_batches) = on_ranks(2, run)
    assert first == [(0, 0), (0, 2), (2, 4), (2, 6), (4, 8), (4, 10)]
    assert second == [(1 + 2 * (n // 2), 1 + 2 * n) for n in range(8)]
    ledger = Ledger()
    for batch in its_batches + other_batches:
        ledger.add(batch)


def some_tasks(count):
    return [{"goal": float(n), "name": f"task {n}"} | ({"seed": n} if n % 3 else {}) for n in range(count)]


def real_steps(batches):
    return [episode.exclude(WORKER_ID, "name", ("next", "name")) for batch in batches for episode in episodes_of(batch)]


CASES = [("in-process", 3, 29), ("in-process", 2, 3), ("dist-async", 2, 22), ("multi-sync", 3, 24), ("rpc-sync", 2, 17)]


@pytest.mark.parametrize(("kind", "count", "tasks"), sampled(CASES, CASES[:3]))
def test_the_ranks_batches_joined_are_a_single_learners(kind, count, tasks):
    def run(size, **options):
        given = {"tasks": iter(some_tasks(tasks)), "seed": 5, **options}
        with episode_collector(kind, four_cartpoles, Learner(), episodes=size, **given) as running:
            batches = [
                (batch.exclude("name", ("next", "name")), [row[0] for row in batch["name"] or ()]) for batch in running
            ]
            return batches, [each["task_id"] for each in running.pop_episodes()], running.stats()["frames"]

    expected, _, frames = run(4 * count)
    batches, logged, counted = zip(*on_ranks(count, lambda rank: run(4, **world())), strict=True)
    assert list(counted) == [frames] * count and sorted(itertools.chain(*logged)) == list(range(tasks))
    for number, ((whole, _), *parts) in enumerate(zip(expected, *batches, strict=True)):
        for rank, (part, names) in enumerate(parts):
            own = range(tasks)[4 * (number * count + rank) :][:4]
            assert column(part, TASK_ID) == list(own) and part.names == whole.names
            assert names == [f"task {n}" for n in own]
            forms = [{key: (v.shape[2:], v.dtype) for key, v in each.items(True, True)} for each in (part, whole)]
            assert forms[0] == forms[1]
        for joined, single in zip(real_steps(part for part, _ in parts), real_steps([whole]), strict=True):
            assert_equal(joined, single)


def test_an_empty_batch_works_with_objects_and_end_to_end_and_total_frames_counts_all_ranks():
    def run(rank):
        options = {"episodes": 2, "traj_format": "cat", **world()}
        with episode_collector("in-process", Wordy, tasks=[{}] * 5, **options) as running:
            assert len(running) == 2
            _, last = running
        assert last.shape == (0 if rank else 3,) and "text" in last and last["observation"].shape[1:] == (1,)
        with episode_collector("in-process", Wordy, episodes=1, tasks=[{}], **world()) as running:
            [padded] = running
        stand_in = padded.new_zeros(1, *padded.shape[1:])  # as the manual advises
        assert stand_in["observation"].shape == (1, 3, 1) and not stand_in["collector", "mask"].any()
        with episode_collector("in-process", lambda: Count(2 + rank), total_frames=21, **options) as running:
            return [len(batch) for batch in running], running.stats()["frames"]

    assert on_ranks(2, run) == [([4] * 3, 30), ([6] * 3, 30)]


def test_a_subgroup_is_a_run_of_its_own_and_a_fresh_seed_is_common():
    def run(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            with pytest.raises(ValueError, match="not a rank of process_group"):
                episode_collector("in-process", Dice, episodes=2, process_group=group)
            return dist.barrier()
        with episode_collector("in-process", Dice, episodes=2, process_group=group) as running, torch.inference_mode():
            result = next(running), int(running.state_dict()["entropy"])
        dist.barrier()
        return result

    _, (first, seed), (second, its_seed) = on_ranks(3, run)
    with episode_collector("in-process", Dice, episodes=4, seed=seed) as single:
        for joined, expected in zip(real_steps([first, second]), real_steps([next(single)]), strict=True):
            assert_equal(joined, expected)
    assert seed == its_seed


def test_a_group_that_checks_each_collective_call_finds_them_alike():
    def run(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        with episode_collector("in-process", Wordy, episodes=1, tasks=[{}], process_group=dist.new_group()) as running:
            return [len(batch) for batch in running]

    assert on_ranks(2, run) == [[1], [0]]


def test_what_is_no_group_is_refused():
    with pytest.raises(TypeError, match="process_group must be a process group, such as .* not 'gloo'"):
        collector("in-process", Count, frames=1, process_group="gloo")


# Checkpoints.


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(torch.ones(1)), 1.0

    def forward(self, observation):
        return self.scale * self.weight


def stored(state):
    torch.save(state, path := f"state-{os.getpid()}.pt")
    return torch.load(path)


@pytest.mark.parametrize("kind", sampled(["in-process", "dist-async"], ["in-process"]))
def test_a_checkpoint_of_two_ranks_repeats_and_drops_no_task_on_one_or_three(kind):
    def run(state=None, batches=None, **options):
        options |= {"episodes": 3, "tasks": some_tasks(23), "seed": 1 if state is None else None}
        with episode_collector(kind, Dice, sample, **options) as running:
            if state:
                running.load_state_dict(state)
            return real_steps(itertools.islice(running, batches)), stored(running.state_dict())

    expected, _ = run()
    firsts, states = zip(*on_ranks(2, lambda rank: run(batches=2, **world())), strict=True)
    assert states[0] == states[1]
    on_three = on_ranks(3, lambda rank: run(states[1], **world()))
    for rests in (on_three, on_ranks(1, lambda rank: run(states[0], **world())), [run(states[0])]):
        episodes = [*itertools.chain(*firsts), *itertools.chain(*(rest for rest, _ in rests))]
        for episode, single in zip(sorted(episodes, key=lambda each: each[TASK_ID][0]), expected, strict=True):
            assert_equal(episode, single)
        assert rests[0][1]["frames"] == sum(map(len, expected))


def test_frames_resume_on_any_number_of_ranks_and_end_with_the_batch_that_reaches_the_total():
    def run(state, batches):
        with collector("in-process", Stamped, Const(), frames=5, batches=10, seed=0, **world()) as running:
            if state:
                running.load_state_dict(state)
            return list(itertools.islice(running, batches)), stored(running.state_dict()), len(running)

    ledger, state = Ledger(), None
    for count, batches, frames, length in [(2, 2, 20, 5), (1, 1, 25, 8), (3, None, 55, 5), (2, None, 55, 5)]:
        results = on_ranks(count, lambda rank, state=state, batches=batches: run(state, batches))
        for its_batches, state, its_length in results:  # noqa: B007
            for batch in its_batches:
                ledger.add(batch)
            assert its_length == length
        assert state["frames"] == ledger.frames == frames


def test_checkpoints_of_the_earlier_formats_resume_on_several_ranks():
    def run(rank):
        with collector("in-process", Stamped, Const(), frames=4, batches=16, **world()) as running:
            running.load_state_dict(torch.load(ROOT / "tests/fixtures/checkpoint-v1.pt"))
            return torch.cat(list(running))

    first, second = on_ranks(2, run)
    assert values(first, "action") == values(second, "action") == [3] * 8
    assert (first[TRAJ_IDS].min(), second[TRAJ_IDS].min()) == (8, 9)

    def run_later_format(rank):
        name = "checkpoint-v2-function.pt"
        with collector(
            "in-process", write_checkpoint.Levelled, write_checkpoint.policy, frames=6, **world()
        ) as running:
            running.load_state_dict(torch.load(ROOT / "tests/fixtures" / name))
            batch = next(running)
        return values(batch, "observation"), set(values(batch, "value")), batch[TRAJ_IDS].min().item()

    first, second = on_ranks(2, run_later_format)
    assert first[:2] == second[:2] == ([1, 2, 3, 4, 5, 1], {-7}) and second[2] == first[2] + 1 > 1


def test_any_ranks_checkpoint_has_what_the_wrappers_of_all_have_learnt():
    def make_env():
        return gymnasium.wrappers.NormalizeObservation(Dice())

    def run(rank, state=None):
        with collector("in-process", make_env, frames=5, seed=0, **world()) as running:
            running.load_state_dict(state) if state else next(running)
            [statistics] = running.call_env("obs_rms")
            return statistics.mean.tolist(), stored(running.state_dict())

    (first, _), (second, state) = on_ranks(2, run)
    assert first != second
    assert [mean for mean, _ in on_ranks(3, lambda rank: run(rank, state))] == [first, second, first]


def test_torchs_distributed_checkpoint_restores_all_or_is_refused():
    def run(rank):
        def make(policy, **options):
            def make_env():
                return gymnasium.wrappers.NormalizeObservation(Count())

            return collector("in-process", make_env, policy, frames=6, **options, **world())

        with make(policy := Scaled()) as running:
            running.configure_env("set_length", 2)
            policy.scale = 5.0
            next(running)
            dcp.save({"collector": running}, checkpoint_id="saved")
        with make(Scaled()) as running:
            dcp.load({"collector": running}, checkpoint_id="saved")
            assert running.call_env("obs_rms")[0].count > 6
            batch = next(running)
        assert values(batch, "action") == [5] * 6 and values(batch, "next", "done") == [False, True] * 3
        with make(None, policy_factory=Scaled) as running, pytest.raises(ValueError, match="lost 1 of its weights"):
            dcp.load({"collector": running}, checkpoint_id="saved")

    on_ranks(2, run)


# Disagreements and faults.


def test_ranks_that_disagree_all_get_the_error_and_can_go_on():
    def run(rank):
        def make(kind="in-process", policy=None, **options):
            size = {} if "trajs_per_batch" in options else {"frames_per_batch": 4}
            if kind == "in-process":
                return dc.SyncDataCollector(Count, policy, **(size | options), **world())
            return kind([Count], policy, launcher="mp", **(size | options), **world())

        def assert_refused(name, action):
            with pytest.raises(ValueError, match=f"must agree on {name}, but rank 0 has .* and rank 2 has"):
                action()

        odd = rank == 2
        for name in ("frames_per_batch", "total_frames", "seed", "init_random_frames", "max_frames_per_traj"):
            assert_refused(name, functools.partial(make, **{name: 8 + 4 * odd}))
        assert_refused("seed", lambda: make(seed=0 if odd else None))
        assert_refused("sync", lambda: make(dc.DistributedDataCollector, sync=odd))
        assert_refused("update_interval", lambda: make(dc.DistributedSyncDataCollector, update_interval=1 + odd))
        assert_refused("the class", lambda: make(dc.RPCDataCollector if odd else dc.DistributedDataCollector))
        assert not Path("distcollect-logs").exists()
        assert_refused("policy", lambda: make(policy=torch.nn.Linear(1, 1, bias=not odd)))
        assert_refused("tasks", lambda: make(trajs_per_batch=1, tasks=[{}] * (4 + odd)))
        assert_refused("tasks", lambda: list(make(trajs_per_batch=1, tasks=[{}] * 4 + [{"seed": int(odd)}])))
        assert_refused("tasks", lambda: list(make(trajs_per_batch=1, tasks=iter([{}] * (3 + odd)))))

        running = make()
        running.set_seed(int(odd))
        assert_refused("the seed", running.next)
        running = make(policy=Const())
        next(running)
        if odd:
            running.update_policy_weights_()
        assert_refused("the policy's version", running.next)
        running = make(postproc=lambda batch: 1 / (not odd))
        with pytest.raises(ZeroDivisionError if odd else RuntimeError, match="division by zero"):
            next(running)
        assert running.stats()["frames"] == 12
        running = make(seed=0)
        states = [(next(running), running.state_dict())[1] for _ in range(2)]
        assert_refused("state_dict", lambda: make().load_state_dict(states[odd]))
        with pytest.raises(ValueError, match="not a distcollect checkpoint"):
            make().load_state_dict({} if odd else states[0])
        with pytest.raises(RuntimeError, match=r"is in load_state_dict\(\).* every rank must make these calls"):
            make().load_state_dict(states[0]) if odd else next(make())
        with pytest.raises(
            ValueError, match="^frames_per_batch" if odd else "^rank 2 failed in the constructor: .*_per_"
        ):
            make(frames_per_batch=0 if odd else 4)
        with pytest.raises(dc.LaunchError, match="cannot write in log_dir"):
            make(dc.DistributedDataCollector, log_dir="/proc/logs" if odd else "logs")
        return next(running).numel()

    assert on_ranks(3, run) == [4] * 3


def test_an_error_of_one_ranks_env_is_raised_on_all_and_ends_all_nodes():
    def run(rank):
        running = collector("dist-sync", [functools.partial(Breaks if rank else Count, 9)], frames=3, **world())
        next(running)
        [node] = running.stats()["nodes"]
        with pytest.raises(dc.WorkerError, match="the env broke on step 5") as caught:
            next(running)
        until(lambda: not alive(node["pid"]))
        return str(caught.value), caught.value.worker

    (echo, _), (_, worker) = on_ranks(2, run)
    assert echo.startswith("rank 1 failed in next(): WorkerError") and worker == 1


def test_a_killed_rank_makes_the_others_raise_and_leaves_no_node():
    def run(rank):
        running = collector("dist-async", [Stamped], frames=3, **world())
        next(running)
        Path(f"node-{rank}").write_text(str(running.stats()["nodes"][0]["pid"]))
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=rf"rank {rank} lost another rank in next\(\)"):
            next(running)
        Path(f"raised-{rank}").touch()  # each notices by itself, and not only when a neighbour exits
        until(lambda: len(list(Path().glob("raised-*"))) == 3)
        until(lambda: not any(alive(int(path.read_text())) for path in Path().glob("node-*")))
        return "raised"

    first, killed, *others = on_ranks(4, run, timeout=1000)
    assert [first, *others] == ["raised"] * 3 and killed.startswith("killed by signal 9")


def held_up_until_go(rank):
    def make_env():
        until(lambda: rank == 0 or Path("go").exists(), 200)
        return Count()

    return [make_env]


@pytest.mark.full
def test_a_long_wait_on_one_rank_outlasts_the_groups_timeout_and_next_times_out_on_all():
    def run(rank):
        with collector("dist-sync", held_up_until_go(rank), frames=2, batches=4, **world()) as running:
            running.configure_env("set_length", 2)
            with pytest.raises(TimeoutError, match="on rank 1, node 0 .*is (building|starting|pending)"):
                running.next(timeout=12 if rank == 0 else None)
            assert running.pop_episodes() == [] and running.state_dict()["frames"] == 0
            Path("go").touch()
            return [values(batch, "observation") for batch in running], len(running.pop_episodes())

    assert on_ranks(2, run, timeout=10) == [([[1, 2]] * 2, 2)] * 2


@pytest.mark.parametrize("is_waiting", sampled([False, True], [True]))
def test_a_signal_to_one_rank_has_all_save_and_then_requeues_once(is_waiting, tmp_path, monkeypatch):
    slurm = FakeSlurm(tmp_path / "bin")
    slurm.runs("scontrol", 'echo "$@" saved-* >> requeues')
    monkeypatch.setenv("PATH", str(slurm.folder))
    monkeypatch.setenv("SLURM_JOB_ID", "77")

    def run(rank):
        def save():
            time.sleep(0.5 * rank)
            Path(f"saved-{rank}-{running.state_dict()['frames']}").touch()

        with collector("multi-sync", held_up_until_go(rank * is_waiting), frames=3, **world()) as running:
            running.requeue_on_signal(save)
            if is_waiting and rank == 0:
                signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGUSR1))
                signal.alarm(1)
            for number, _ in enumerate(running):
                if (number, rank) == (1, 1):
                    os.kill(os.getpid(), signal.SIGUSR1)

    assert [each.code for each in on_ranks(2, run)] == [0, 0]
    frames = 0 if is_waiting else 12
    assert Path("requeues").read_text() == f"requeue 77 saved-0-{frames} saved-1-{frames}\n"


def test_a_save_that_fails_on_one_rank_requeues_nothing():
    def run(rank):
        with collector("in-process", Count, frames=3, **world()) as running:
            running.requeue_on_signal(lambda: 1 / (1 - rank))
            os.kill(os.getpid(), signal.SIGUSR1)
            with pytest.raises(ZeroDivisionError if rank else RuntimeError, match="division by zero"):
                next(running)

    on_ranks(2, run)


@pytest.mark.full
def test_a_rank_that_exits_straight_after_a_collective_call_does_not_abort():
    """gloo's threads get the lowest priority, so that they are still finishing the call at the exit."""
    script = """
import gc, os, pathlib, sys, torch.distributed as dist
from distcollect.learner.ranks import Ranks
gc.freeze()
for round in range(8):
    pids = []
    for rank in range(3):
        if not (pid := os.fork()):
            dist.init_process_group("gloo", store=dist.FileStore(f"store-{round}", 3), rank=rank, world_size=3)
            for thread in pathlib.Path("/proc/self/task").iterdir():
                if "runloop" in (thread / "comm").read_text():
                    os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
            Ranks(dist.group.WORLD).share("a test", int)
            sys.exit()
        pids.append(pid)
    print(*(os.waitpid(pid, 0)[1] for pid in pids), flush=True)
"""
    assert python("-c", script, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}).stdout.split() == ["0"] * 24
