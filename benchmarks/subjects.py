"""The things that are compared. Each is a context manager that gives a function from seconds to frames per second."""

import contextlib
import functools
import itertools
import multiprocessing
import os
from multiprocessing.connection import Connection
from unittest import mock

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type

import distcollect as dc
from benchmarks.measure import batches, rate
from benchmarks.workloads import NODES
from distcollect.process import forkserver


def choose_actions(workload, space, count):
    """A function from a batch of observations to actions. Random ones are drawn beforehand, at no cost."""
    policy, discrete = workload.policy(), hasattr(space, "n")
    if policy is None:
        drawn = itertools.cycle(np.random.randint(space.n, size=(10_000, count)))
        return lambda observations: next(drawn)

    if workload.compiled:

        def sample(observations):
            return policy(TensorDict({"observation": torch.from_numpy(observations)}, [count]))["action"].numpy()

        return sample
    network = policy.module

    def act(observations):
        output = network(torch.from_numpy(observations)).numpy()
        return output.argmax(-1) if discrete else output

    return act


def _vector_loop(workload, env, space, count):
    """Dummy steps after an episode's end make no frame, and are not counted."""
    act, observations = choose_actions(workload, space, count), env.reset()[0]

    def advance():
        nonlocal observations
        dummies = 0
        for _ in range(32):
            observations, _, terminated, truncated, _ = env.step(act(observations))
            dummies += np.count_nonzero(terminated | truncated)
        return 32 * count - dummies

    return advance


def _agents_loop(workload):
    """A frame is a step of one env, for all its agents."""
    envs, policy = [workload.plain_env() for _ in range(workload.envs)], workload.policy()
    agents, observations = envs[0].possible_agents, [env.reset()[0] for env in envs]
    drawn = itertools.cycle(np.random.randint(envs[0].action_space(agents[0]).n, size=(1000, len(envs), len(agents))))

    def act():
        if policy is None:
            return next(drawn)
        stacked = np.array([[each[agent] for agent in agents] for each in observations])
        return policy.module(torch.from_numpy(stacked)).argmax(-1)

    def advance():
        for _ in range(8):
            for i, (env, actions) in enumerate(zip(envs, act().tolist(), strict=True)):
                seen = env.step(dict(zip(agents, actions, strict=True)))[0]
                observations[i] = seen if env.agents else env.reset()[0]
        return 8 * len(envs)

    return advance


def bare_loop(workload):
    if workload.agents:
        return _agents_loop(workload)
    if workload.envpool:
        pool = workload.pool()
        return _vector_loop(workload, pool, pool.action_space, workload.envs)
    envs = [workload.plain_env() for _ in range(workload.envs)]
    observations = np.stack([env.reset()[0] for env in envs])
    if workload.envs == 1:
        [env], drawn = envs, np.random.randint(envs[0].action_space.n, size=workload.steps).tolist()

        def advance():
            for action in drawn:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
            return len(drawn)

        return advance
    act = choose_actions(workload, envs[0].action_space, len(envs))

    def advance():
        for _ in range(32):
            actions = act(observations)
            for i, action in enumerate(actions.tolist() if actions.ndim == 1 else actions):
                observation, _, terminated, truncated, _ = envs[i].step(action)
                observations[i] = envs[i].reset()[0] if terminated or truncated else observation
        return 32 * len(envs)

    return advance


def serve_bare_loop(fd, make_loop, cpu):
    os.sched_setaffinity(0, {cpu})  # left alone, the two sometimes share one CPU for a second or more
    torch.set_num_threads(1)
    advance, pipe = make_loop(), Connection(fd)
    with torch.inference_mode(), set_interaction_type(InteractionType.RANDOM):
        while True:
            pipe.send(rate(advance, pipe.recv(), backlog=1))


def bare(workload):
    """Two processes that step the envs and call the policy, and store and send nothing."""
    return in_processes([functools.partial(bare_loop, workload)] * NODES)


@contextlib.contextmanager
def in_processes(loop_makers):
    """Runs each loop on a core of its own, and adds up their rates."""

    def measure(seconds):
        for pipe in pipes:
            pipe.send(seconds)
        return sum(pipe.recv() for pipe in pipes)

    with contextlib.ExitStack() as stack:
        pipes = []
        for make_loop, cpu in zip(loop_makers, itertools.cycle(os.sched_getaffinity(0))):
            ours, theirs = map(stack.enter_context, multiprocessing.Pipe())
            stack.callback(forkserver.Process(f"{__name__}:serve_bare_loop", make_loop, cpu, fd=theirs.fileno()).kill)
            theirs.close()
            pipes.append(ours)
        yield measure


@contextlib.contextmanager
def ours(workload, **options):
    with workload.collector(**options) as collector:
        yield lambda seconds: rate(batches(collector), seconds)


@contextlib.contextmanager
def vector_env(workload, cls):
    """All the envs in one of gymnasium's vector envs, storing nothing."""
    count = NODES * workload.envs
    options = {"context": "forkserver"} if cls is gymnasium.vector.AsyncVectorEnv else {}
    with contextlib.closing(cls([workload.plain_env] * count, copy=False, **options)) as env:
        advance = torch.no_grad()(_vector_loop(workload, env, env.single_action_space, count))
        yield lambda seconds: rate(advance, seconds, backlog=1)


def _torchrl_env(workload):
    from torchrl.envs import GymWrapper, MultiThreadedEnv, PettingZooWrapper, SerialEnv, set_gym_backend

    if workload.agents:
        if workload.envs == 1:
            return PettingZooWrapper(workload.plain_env())
        return SerialEnv(workload.envs, lambda: PettingZooWrapper(workload.plain_env()))
    if workload.envpool:
        # It pins legacy gym to read EnvPool's spaces, which are gymnasium's, and so fails unless we redirect it.
        with mock.patch("torchrl.envs.libs.gym.set_gym_backend", lambda _: set_gym_backend("gymnasium")):
            return MultiThreadedEnv(workload.envs, workload.env_id, create_env_kwargs={"num_threads": 1})
    options = {"categorical_action_encoding": workload.envs == 1}
    if workload.envs == 1:
        return GymWrapper(workload.plain_env(), **options)
    # Its fastest batched env. It needs this mode to see final observations.
    vector = gymnasium.vector.SyncVectorEnv([workload.plain_env] * workload.envs, autoreset_mode="SameStep")
    return GymWrapper(vector, **options)


class _Argmax(torch.nn.Module):
    def forward(self, scores):
        return scores.argmax(-1)


def _torchrl_distributed(factories, policy, **options):
    """At its fastest here. In async its learner polls without a pause, and left alone each node takes all the cores."""
    from torchrl.collectors.distributed import DistributedCollector

    if policy is None:
        options["weight_sync_schemes"] = {}  # its default scheme fails without a policy
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        return DistributedCollector(factories, policy, launcher="mp", sync=True, **options)


@contextlib.contextmanager
def torchrl(workload, name):
    from tensordict.nn import TensorDictModule
    from torchrl import collectors

    policy = workload.policy()
    if policy and (workload.envpool or workload.agents):
        policy = TensorDictModule(policy.module.append(_Argmax()), policy.in_keys, policy.out_keys)
    is_async = name == "MultiAsyncCollector"
    make = _torchrl_distributed if name == "DistributedCollector" else getattr(collectors, name)
    collector = make(
        [functools.partial(_torchrl_env, workload)] * NODES,
        policy,
        frames_per_batch=workload.frames * (1 if is_async else NODES),
        total_frames=workload.frames * NODES * 10**6,
    )
    next_batch = batches(collector)

    def advance():
        if workload.compiled:
            collector.update_policy_weights_()
        return next_batch()

    try:
        yield lambda seconds: rate(advance, seconds, backlog=2 if is_async else 0)
    finally:
        collector.shutdown()


def subjects(workload, peers):
    """By name. Of those that share the part before a colon, the fastest is reported."""
    found = {
        "bare loop": bare(workload),
        "async": ours(workload),
        "sync": ours(workload, sync=True),
        "RPC": ours(workload, cls=dc.RPCDataCollector),
    }
    if peers:
        found |= {f"TorchRL: {name}": torchrl(workload, name) for name in ("MultiAsyncCollector", "MultiSyncCollector")}
        found["TorchRL distributed"] = torchrl(workload, "DistributedCollector")
    if peers and not (workload.envpool or workload.agents):
        classes = gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv
        found |= {f"gymnasium: {cls.__name__}": vector_env(workload, cls) for cls in classes}
    return found
