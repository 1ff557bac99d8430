"""A served policy on slow, uneven envs: python -m benchmarks.served [NAME ...]. It needs an idle machine.

`model` needs the `lora` extra, and downloads distilgpt2. Every env is a worker's only one, and each of its steps sleeps
for 10 ms, or for 100 ms one time in ten. Each subject runs in a process of its own, in turn, in each of three rounds.

In `uneven` the policy is a stand-in for a GPU: it sleeps for 8 ms and 0.1 ms for each row, and a lock allows one call
at a time on the host. The loop that sets the pace has a thread for each env, calls the policy on whatever is waiting,
and stores nothing. TorchRL's `AsyncBatchedCollector` runs with its defaults, and as its docs advise for speed.

Memory is the peak, in samples 2 ms apart, of the private memory of a node's processes and of its shared files together,
less that of a run whose policy is a few bytes.

The round trip is the time that a worker spends on each action when its tiny policy is served, less that when it is not.
It includes the seeding of each call. Both ends stay awake while their waits are below 0.5 ms, so it is measured with
and without pauses. The bare one sends a byte each way between two Python processes.
"""

import concurrent.futures
import contextlib
import fcntl
import functools
import multiprocessing
import os
import queue
import re
import socket
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import distcollect as dc
from benchmarks.measure import batches, rate, ratios, settle, spread
from benchmarks.weights import Ballast, Tokens
from distcollect.process import forkserver

ENVS, ROUNDS, SECONDS, WARM_UP_SECONDS = 32, 3, 20, 5
TOKENS = 8


class Uneven(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1000, (TOKENS,), np.float32)
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self):
        self.draws = np.random.default_rng()

    def observe(self):
        return self.draws.integers(1000, size=TOKENS).astype(np.float32)

    def reset(self, **_):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        time.sleep(0.1 if self.draws.random() < 0.1 else 0.01)
        self.steps += 1
        return self.observe(), 0.0, False, self.steps == 200, {}


class StandIn(nn.Module):
    def __init__(self, lock_path):
        super().__init__()
        self.lock_path, self.layer = lock_path, nn.Linear(TOKENS, 1)

    def forward(self, observation):
        with open(self.lock_path) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            time.sleep(0.008 + 0.0001 * observation[..., 0].numel())
        return self.layer(observation)


def steady_rate(advance):
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        advance()
        deadline = deadline or time.monotonic() + WARM_UP_SECONDS
    return rate(advance, SECONDS, backlog=0)


def threads(make_policy):
    policy, waiting = make_policy(), queue.SimpleQueue()

    def play():
        env, answers = Uneven(), queue.SimpleQueue()
        observation, _ = env.reset()
        while True:
            waiting.put((observation, answers))
            observation, _, _, truncated, _ = env.step(answers.get())
            observation = env.reset()[0] if truncated else observation

    @torch.no_grad()
    def serve():
        requests = [waiting.get(), *(waiting.get() for _ in range(waiting.qsize()))]
        actions = policy(torch.from_numpy(np.stack([observation for observation, _ in requests]))).numpy()
        for (_, answers), action in zip(requests, actions, strict=True):
            answers.put(action)
        return len(requests)

    for _ in range(ENVS):
        threading.Thread(target=play, daemon=True).start()
    return steady_rate(serve)


def ours(make_policy, *, inference, envs=ENVS, steps=16):
    with (
        tempfile.TemporaryDirectory() as logs,
        dc.DistributedDataCollector(
            [Uneven],
            policy_factory=make_policy,
            frames_per_batch=steps,
            num_workers_per_collector=envs,
            collector_class="async",
            inference=inference,
            launcher="mp",
            log_dir=logs,
        ) as collector,
    ):
        return steady_rate(batches(collector))


def torchrl_env():
    from torchrl.envs import GymWrapper

    return GymWrapper(Uneven())


def as_tensordict_module(make_policy):
    return TensorDictModule(make_policy(), in_keys=["observation"], out_keys=["action"])


def torchrl(make_policy, *, tuned):
    from torchrl.collectors import AsyncBatchedCollector
    from torchrl.modules.inference_server import InferenceServerConfig

    warnings.simplefilter("ignore", FutureWarning)
    config = InferenceServerConfig(max_batch_size=ENVS, min_batch_size=1, timeout=0.001)
    options = {"env_backend": "multiprocessing", "transport": "auto", "server_config": config} if tuned else {}
    factory = functools.partial(as_tensordict_module, make_policy)
    collector = AsyncBatchedCollector([torchrl_env] * ENVS, policy_factory=factory, frames_per_batch=64, **options)
    try:
        return steady_rate(batches(collector))
    finally:
        collector.shutdown()


def in_rounds(subjects):
    """Each subject's frames a second in each round."""
    rates = {name: [] for name in subjects}
    for _ in range(ROUNDS):
        for name, subject in subjects.items():
            settle()
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rates[name].append(process.submit(subject).result())
    return rates


def uneven():
    """32 envs under the stand-in."""
    with tempfile.NamedTemporaryFile() as lock:
        make_policy = functools.partial(StandIn, lock.name)
        rates = in_rounds(
            {
                "threads": functools.partial(threads, make_policy),
                "served": functools.partial(ours, make_policy, inference="node"),
                "unserved": functools.partial(ours, make_policy, inference="worker", steps=4),
                "TorchRL": functools.partial(torchrl, make_policy, tuned=False),
                "TorchRL, tuned": functools.partial(torchrl, make_policy, tuned=True),
            }
        )
    for name, own in rates.items():
        print(
            f"{name:15} {spread(own, 0)} frames/s, {spread(ratios(own, rates['threads']))} of threads; "
            f"served is {spread(ratios(rates['served'], own))} times that"
        )


class Language(nn.Module):
    """distilgpt2 without its head. The action is one feature of the last token."""

    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("distilbert/distilgpt2")

    def forward(self, observation):
        features = self.model(observation.long().reshape(-1, TOKENS), use_cache=False).last_hidden_state
        return features[:, -1, :1].reshape(*observation.shape[:-1], 1)


def model():
    """16 envs under distilgpt2 on the CPU, with 8 tokens for an observation."""
    Language()  # once, for the download
    rates = in_rounds(
        {each: functools.partial(ours, Language, inference=each, envs=16, steps=2) for each in ("node", "worker")}
    )
    print(
        f"served {spread(rates['node'], 0)} and unserved {spread(rates['worker'], 0)} frames/s: "
        f"{spread(ratios(rates['node'], rates['worker']))} times"
    )


def bytes_held(pids):
    """Private memory, and each shared file once."""
    private, files = 0, {}
    for number, pid in enumerate(pids):
        private += 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        for path in Path(f"/proc/{pid}/fd").iterdir() if number < 2 else ():  # workers' files are mapped by those two
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(path).startswith("/dev/shm/"):
                    status = path.stat()
                    files[status.st_ino] = 512 * status.st_blocks
    return private + sum(files.values())


def peak_of_node(size, *, workers, inference):
    policy, samples, is_over = Ballast(size, 50), [], threading.Event()
    options = {"num_workers_per_collector": workers, "inference": inference, "launcher": "mp", "sync": True}
    with (
        tempfile.TemporaryDirectory() as logs,
        dc.DistributedDataCollector(
            [Tokens], Rowwise(policy), frames_per_batch=4 * workers, log_dir=logs, **options
        ) as collector,
    ):
        workers_pids, stats = collector.call_env("pid"), collector.stats()
        pids = [stats["nodes"][0]["pid"], *(server["pid"] for server in stats["servers"]), *workers_pids]

        def sample():
            while not is_over.wait(0.002):
                samples.append(bytes_held(pids))

        (sampler := threading.Thread(target=sample)).start()
        for _ in range(8):
            batch = next(collector)
            assert torch.equal(batch["action"][..., 0], batch["collector", "policy_version"] + 1.0)
            policy.train_on()
            collector.update_policy_weights_()
        is_over.set()
        sampler.join()
    return max(samples)


class Rowwise(nn.Module):
    def __init__(self, ballast):
        super().__init__()
        self.ballast = ballast

    def forward(self, tokens):
        return self.ballast(tokens).expand(*tokens.shape[:-1], 1)


def memory():
    """A node's peak under a policy of 200 MB, all of which is pushed for each sync batch."""
    size = 200 * 10**6
    for workers, inference in ((8, "node"), (32, "node"), (8, "worker")):
        large, small = (peak_of_node(each, workers=workers, inference=inference) for each in (size, 200))
        print(f"{workers} workers, inference={inference!r}: {(large - small) / size:.2f} times the weights")


def bare_round_trip(*, pause, count):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not (pid := os.fork()):
        ours.close()
        while message := theirs.recv(1):
            theirs.send(message)
        os._exit(0)
    seconds = 0
    with ours, theirs:
        for _ in range(count):
            if pause:
                time.sleep(pause)
            began = time.perf_counter()
            ours.send(b"+")
            ours.recv(1)
            seconds += time.perf_counter() - began
    os.waitpid(pid, 0)
    return seconds / count


def seconds_for_an_action(collector):
    before = collector.stats()["nodes"][0]["busy_seconds"]["policy"]
    frames = next(collector).numel()
    return (collector.stats()["nodes"][0]["busy_seconds"]["policy"] - before) / frames


class Pausing(Uneven):
    def __init__(self, pause):
        super().__init__()
        self.pause = pause

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        return self.observe(), 0.0, False, False, {}


def trip():
    """What serving adds to one action, with and without a pause before each, and the CPU time of an idle server."""
    for pause, count in ((0, 5000), (0.01, 100)):
        envs, policy = [functools.partial(Pausing, pause)], nn.Linear(TOKENS, 1)
        with (
            dc.MultiSyncDataCollector(envs, policy, frames_per_batch=count, inference="node") as served,
            dc.MultiSyncDataCollector(envs, policy, frames_per_batch=count) as unserved,
        ):
            added, bare = [], []
            for _ in range(10):
                added.append(1e6 * (seconds_for_an_action(served) - seconds_for_an_action(unserved)))
                bare.append(1e6 * bare_round_trip(pause=pause, count=count))
            print(f"pauses of {1e3 * pause:g} ms: it adds {spread(added[1:], 0)} µs; bare {spread(bare[1:], 0)} µs")
            server = psutil.Process(served.stats()["servers"][0]["pid"])
            before = sum(server.cpu_times()[:2])
            time.sleep(20)
            print(f"then the idle server took {sum(server.cpu_times()[:2]) - before:.2f} s of CPU time in 20 s")


if __name__ == "__main__":
    ALL = {each.__name__: each for each in (uneven, model, memory, trip)}
    with contextlib.closing(forkserver.Lease()):
        for chosen in sys.argv[1:] or ALL:
            print(f"\n{chosen}: {ALL[chosen].__doc__}", flush=True)
            ALL[chosen]()
