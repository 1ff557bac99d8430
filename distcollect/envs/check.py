"""A trial run for an env factory."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase

from distcollect.arrays import Key, leaves, show
from distcollect.envs.base import FLAGS, REWARD, observation_specs
from distcollect.envs.creator import EnvCreator, as_array_env
from distcollect.envs.serial import as_factory
from distcollect.envs.shipping import ship
from distcollect.envs.tensordict_env import TensorDictEnv
from distcollect.specs import leaf_specs


def check_env(factory: Any, steps: int = 50) -> None:
    """Pickle `factory` as a collector would, build its env and take random steps.

    Raises a `ValueError` that lists every place where the env's data disagrees with its specs.
    """
    env = as_array_env(pickle.loads(ship("the factory", EnvCreator(as_factory(factory))))())
    env.start()
    source = env.env if isinstance(env, TensorDictEnv) else env
    problems: dict[Key, str] = {}
    try:
        required = observation_specs(env)
        specs = required | leaf_specs(env.state_spec)
        env.fields  # noqa: B018 - checks the specs themselves
        for moment, td in _observations(source, env, steps):
            data = {key: value for key, value in leaves(td) if key[-1:] not in (*FLAGS, REWARD)}
            for key in required.keys() - data.keys():
                problems.setdefault(key, f"is in observation_spec, but missing after {moment}")
            for key, value in data.items():
                if key not in specs and source is not env:
                    problems.setdefault(
                        key, f"appears after {moment}, but is in neither observation_spec nor state_spec"
                    )
                elif key in specs and (fault := _fault(specs[key], value)):
                    problems.setdefault(key, f"{fault} after {moment}, but its spec is {specs[key]}")
    finally:
        env.close()
    if problems:
        lines = (f"- {show(key)} {problem}" for key, problem in problems.items())
        raise ValueError("\n".join(["the env disagrees with its specs:", *lines]))


def _observations(source: Any, env: Any, steps: int) -> Iterator[tuple[str, TensorDictBase]]:
    td = source.reset()
    yield "reset", td
    for step in range(steps):
        following = source.step(td.set(env.action_key, env.action_spec.rand())).get("next")
        yield f"step {step + 1}", following
        td = td.exclude("next").update(following.exclude("reward"))
        if following.get("done").any():
            td = source.reset(td.set("_reset", following.get("done")) if env.partial_resets else None)
            yield "reset", td.select(*observation_specs(env), strict=False)


def _fault(spec: Any, value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return None if spec.dtype is None else "is not a tensor"
    if value.shape != spec.shape or value.dtype != spec.dtype:
        return f"has shape {list(value.shape)} and dtype {value.dtype}"
    if value.isnan().any():
        return "holds NaN"
    return None if spec.is_in(value) else "is out of bounds"
