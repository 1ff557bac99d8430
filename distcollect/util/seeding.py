"""Seeds for envs, and for the global generators that policies and factories draw from."""

from __future__ import annotations

import functools
import hashlib
import pickle
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

#: The first entry of a spawn key keeps apart the seeds of factories, of workers' frames, of groups and of ranks.
BUILD_STREAM, FRAMES_STREAM, GROUP_STREAM, _RANK_STREAM = range(4)
#: numpy's and torch's generators are of one kind, so each takes other bits of such a seed.
CALL_SEED_BITS = 95


def spawn_seeds(seed: int | None, count: int, *, key: tuple[int, ...] = ()) -> list[int]:
    """Independent seeds of 31 bits, the most that every env library accepts. Without a `seed` they are fresh."""
    seeds: list[int] = (np.random.SeedSequence(seed, spawn_key=key).generate_state(count) >> 1).tolist()
    return seeds


def number_of_task(task_id: int | str) -> int:
    """What a task's seeds come from, and its `("collector", "task_id")`. Data sets depend on it."""
    if isinstance(task_id, int) and task_id >= 0:
        return task_id
    return int.from_bytes(hashlib.sha256(str(task_id).encode()).digest()[:8], "little") >> 1


def default_rank() -> int:
    """This process's rank in torch's default process group, or 0 if there is none."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def seed_of_rank(seed: int, rank: int) -> int:
    """`seed` itself for rank 0, and an independent one for each other rank."""
    if rank == 0:
        return seed
    words = np.random.SeedSequence(seed, spawn_key=(_RANK_STREAM, rank)).generate_state(4).tolist()
    return sum(word << 32 * place for place, word in enumerate(words))


_process_is_ours = False


def take_over_generators() -> None:
    """Note that the script is not in this process, so that no state of a generator here is worth keeping."""
    global _process_is_ours
    _process_is_ours = True


@functools.cache
def _has_gpus() -> bool:
    return torch.cuda.device_count() > 0


def _uses_cuda(device: torch.device | None) -> bool:
    return torch.cuda.is_initialized() or (device is not None and device.type == "cuda")


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, numpy and torch. In the script's process CUDA is left alone, unless it or `device` is in use."""
    for_python, for_numpy, for_torch = spawn_seeds(seed, 3)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)
    if _uses_cuda(device) or (_process_is_ours and _has_gpus()):
        torch.cuda.manual_seed_all(for_torch)  # this does not start CUDA, but waits for whoever does


def seed_call(seed: int, device: torch.device) -> None:
    """A quicker `seed_globals`, for a seed of `CALL_SEED_BITS` random bits."""
    random.seed(seed)
    np.random.seed(seed & 0xFFFF_FFFF)
    torch.default_generator.manual_seed(seed >> 32)
    if _uses_cuda(device):
        torch.cuda.manual_seed_all(seed >> 32)


def global_states(device: torch.device) -> tuple[Any, ...]:
    of_gpus = torch.cuda.get_rng_state_all() if _uses_cuda(device) else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), of_gpus


def set_global_states(states: tuple[Any, ...]) -> None:
    for_python, for_numpy, for_torch, for_gpus = states
    random.setstate(for_python)
    np.random.set_state(for_numpy)
    torch.set_rng_state(for_torch)
    torch.cuda.set_rng_state_all(for_gpus)


def global_fingerprint(device: torch.device) -> bytes:
    """Equal at two moments only if the global generators stand at the same places."""
    for_python, for_numpy, for_torch, for_gpus = global_states(device)
    return pickle.dumps((for_python, for_numpy, [each.numpy() for each in (for_torch, *for_gpus)]))


class PrivateGenerators:
    """Within this context the global generators have a state of their own, kept from one use to the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._set_aside = global_states(device)

    def _swap(self, *_: object) -> None:
        states, self._set_aside = self._set_aside, global_states(self._device)
        set_global_states(states)

    __enter__ = __exit__ = _swap
