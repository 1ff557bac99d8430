"""The collectors' keyword arguments. Each one's default, check and description are written here, once.

The public classes name the same arguments in their signatures, take their defaults from here, and get their `Args:`
from here too.
"""

# ruff: noqa: RUF009 - `option` makes a dataclass field
from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import nn
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader

from distcollect.data.arrays import Key, format_key
from distcollect.data.keys import FLAGS
from distcollect.data.specs import Device
from distcollect.envs.batch import EnvBatch
from distcollect.launch.table import LAUNCHERS
from distcollect.loop.options import EpisodeLimits
from distcollect.loop.random_actions import RandomPolicy
from distcollect.policy.actor import Policy
from distcollect.transport.links.table import BACKENDS
from distcollect.util import checks

Keywords = Mapping[str, Any]
#: An entry of `create_env_fn`.
EnvSource = Callable[..., Any] | EnvBatch
#: What `policy` may be. Only beside a `policy_factory` will a mapping of tensors do.
PolicyOrWeights = Policy | Mapping[str, Any]
Self = TypeVar("Self", bound="Options")
T = TypeVar("T")
#: The most batches that a sync run collects ahead, however much lag it is allowed.
MAX_BATCHES_AHEAD = 64
#: What a frame takes in a batch before any observation or action: its ids, its flags and its reward.
_LEAST_BYTES_PER_FRAME = 34


def option(default: Any, check: Callable[[str, Any], Any], description: str) -> Any:
    """A field whose `check` takes the argument's name and value, and returns the value in its one inner form."""
    return dataclasses.field(default=default, metadata={"check": check, "description": description})


def _at_least(least: int) -> Callable[[str, Any], int]:
    return lambda name, value: checks.integer(name, value, least)


def _off_or_at_least(least: int) -> Callable[[str, Any], int | None]:
    return lambda name, value: checks.optional_integer(name, value, least)


def _one_of(*choices: Any) -> Callable[[str, Any], Any]:
    return functools.partial(checks.choice, choices=choices)


def _none_or(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def _factory(name: str, value: Any) -> Any:
    if value is not None and (not callable(value) or isinstance(value, nn.Module)):
        raise TypeError(
            f"{name} must be None or a function that makes a policy, not a {type(value).__name__}: "
            "give a policy that is already built as policy"
        )
    return value


def _step_timeout(name: str, value: Any) -> float | str | None:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"{name} must be 'auto', a number of seconds such as 600, or None, not {value!r}")
    return value if value is None or isinstance(value, str) else checks.seconds(name, value)


class _InOrder:
    """The items of a data set that has a length and indices."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return (self._items[index] for index in range(len(self)))


def check_tasks(name: str, value: Any) -> Any:
    is_iterable = isinstance(value, Iterable) or hasattr(type(value), "__getitem__")  # as a torch Dataset has
    if value is not None and (not is_iterable or isinstance(value, str | bytes | dict)):
        raise TypeError(
            f"{name} must be an iterable with a dict for each episode, such as [{{'seed': 1}}, {{'seed': 2}}] "
            f"or a running generator, not {reprlib.repr(value)}"
        )
    if isinstance(value, DataLoader) and value.batch_size is not None:
        raise ValueError(f"{name} must give one dict for each episode, so make its DataLoader with batch_size=None")
    if isinstance(value, Sized) and not isinstance(value, Iterable):  # Python would read it until an IndexError
        return _InOrder(value)
    return value


def _flattened(key: Any) -> tuple[Any, ...]:
    """A key's parts. A TensorDict allows tuples within tuples, and a key from a YAML file is a list."""
    return tuple(part for each in key for part in _flattened(each)) if isinstance(key, tuple | list) else (key,)


def _excluded_keys(name: str, value: Any) -> tuple[Key, ...]:
    given = [] if value is None else [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    keys = []
    for each in given:
        key = _flattened(each)
        if not (key and all(isinstance(part, str) for part in key)):
            raise TypeError(f"{name} must be a list of keys, such as [('next', 'pixels'), 'logits'], but has {each!r}")
        if key == ("next",) or key[0] == "collector" or key[-1:] in FLAGS:
            advice = ". A nested key is a tuple inside the list, as in [('next', 'pixels')]" if len(key) == 1 else ""
            raise ValueError(f"{name} has {format_key(key)}, but flags and ids cannot be excluded{advice}")
        keys.append(key)
    return tuple(keys)


def _checked_later(name: str, value: Any) -> Any:
    """For an argument whose meaning depends on others, and which is checked where they meet."""
    return value


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of keyword arguments."""

    @classmethod
    def take(cls: type[Self], arguments: Mapping[str, Any]) -> Self:
        """This group's share of a constructor's arguments, checked. Those that its class lacks get their defaults."""
        given = {each: arguments.get(each.name, each.default) for each in dataclasses.fields(cls)}
        return cls(**{each.name: each.metadata["check"](each.name, value) for each, value in given.items()})

    def as_fields_of(self, cls: type[T]) -> T:
        """A dataclass whose fields are the options of the same names."""
        return cls(**{name: getattr(self, name) for name in inspect.signature(cls).parameters})


@dataclass(frozen=True, kw_only=True)
class CollectOptions(Options):
    """What every collector takes."""

    policy: PolicyOrWeights | None = option(
        None,
        lambda name, value: value if isinstance(value, Mapping) else checks.optional_callable(name, value),
        "A callable on TensorDicts, or a plain module from observation to action. None takes random actions. "
        "Workers act with copies of it, whose weights change only by a push. Beside `policy_factory` it only supplies "
        "weights, matched by name. It may then hold just some of them, and may be a dict of tensors.",
    )
    policy_factory: Callable[[], Policy] | None = option(
        None,
        _factory,
        "Each worker calls it with no arguments to build its policy, under a seed that is the same on all of them. "
        "That seed follows from `seed`, or from 0. Tensors that neither `policy` nor a push supplies must come out "
        "equal on every worker. A plain value that the script changed before it made the collector must be set here "
        "too.",
    )
    inference: str = option(
        "worker",
        _one_of("worker", "node"),
        'With "worker" each worker has a copy of the policy. With "node" a policy server on each node holds the only '
        "copy, and calls it on the rows of all workers that are waiting, with a batch size of `[rows]`. Each device "
        "has a server, and the Multi classes count as one node. `SyncDataCollector` has nothing to share.",
    )
    max_inference_rows: int | None = option(
        None,
        _none_or(_at_least(1)),
        "The most rows of one call of a policy server. A worker's request is never split, so a larger one is served "
        "alone.",
    )
    action_chunk: int | None = option(
        None,
        _none_or(_at_least(1)),
        "How many actions of each call to play, one on each step. The policy writes `[*batch, horizon, *action]`, with "
        'a horizon of at least that. `("collector", "chunk_step")` counts the steps of a chunk from 0.',
    )
    frames_per_batch: int | None = option(
        None,
        _none_or(_at_least(1)),
        "The number of frames in each batch. The envs that fill a batch must be able to share it evenly. "
        "Give either this or `trajs_per_batch`.",
    )
    trajs_per_batch: int | None = option(
        None, _none_or(_at_least(1)), "The number of whole episodes in each batch, each under one policy version."
    )
    traj_format: str = option(
        "padded",
        _one_of("padded", "cat"),
        'With `trajs_per_batch`: "padded" gives a row for each episode, with `("collector", "mask")`, and "cat" gives '
        "the episodes end to end.",
    )
    tasks: Iterable[Keywords] | None = option(
        None,
        check_tasks,
        'With `trajs_per_batch`: a dict for each episode. Its "seed" and "options" go to the env\'s `reset`, and its '
        '"env_kwargs" to the env\'s factory. Any '
        "other entry is an input of the policy, and is recorded at the root and under `next`. Every task needs the "
        "same such entries, shapes and dtypes. Floats become float32, while text and `NonTensorData` stay objects. "
        "A torch `Dataset` will do. The run ends when the tasks do, perhaps with a short batch.",
    )
    process_group: ProcessGroup | None = option(
        None,
        checks.process_group,
        "Makes one run of the collectors of this group's ranks, such as `torch.distributed.group.WORLD`. Each rank has "
        "nodes of its own. `frames_per_batch` and `trajs_per_batch` are then one rank's, and `total_frames` and "
        "`init_random_frames` the whole run's. The constructor, `next` and `load_state_dict` become collective.",
    )
    total_frames: int | None = option(
        -1,
        _off_or_at_least(1),
        "The run ends with the batch that reaches this many frames. Without a `process_group` it warns if "
        "`frames_per_batch` does not divide it. Padding does not count. -1 means never.",
    )
    seed: int | None = option(
        None,
        _none_or(_at_least(0)),
        "Seeds every env and the policy's sampling, and gives each rank other data, so pass the same on all. "
        "None draws a fresh seed.",
    )
    max_frames_per_traj: int | None = option(
        -1,
        _off_or_at_least(1),
        "An episode is truncated and reset after this many steps. -1 means never. With a limit, batches have an int64 "
        "`step_count` at the root and under `next`, in the place of any that the env gives.",
    )
    init_random_frames: int | None = option(
        -1,
        _off_or_at_least(0),
        "The batches that cover this many frames are collected with random actions, in the form that the policy "
        "writes. Its other outputs are zeros there, and `policy_version` is -1.",
    )
    reset_at_each_iter: bool = option(
        False, checks.flag, "Whether every episode is truncated and reset at the end of each batch."
    )
    split_trajs: bool = option(
        False,
        checks.flag,
        'Whether a batch has one padded row for each trajectory, with `("collector", "mask")`. Padding is zeros, or '
        "None for objects.",
    )
    exclude_keys: tuple[Key, ...] = option(
        (),
        _excluded_keys,
        'Keys to leave out of batches, such as `[("next", "pixels")]`. They are neither sent nor rebuilt, and the '
        "policy still gets them. Flags and ids cannot be excluded, so an excluded group keeps its flags. A reward is "
        "still sent, for the episode log, and so is an entry of `info_keys` unless both of its copies are excluded.",
    )
    postproc: Callable[[TensorDictBase], Any] | None = option(
        None,
        checks.optional_callable,
        "Is called on each finished batch in the learner, padding included, and its result is delivered.",
    )
    exploration_type: InteractionType | str | None = option(
        "random",
        lambda name, value: checks.exploration(value),
        "How tensordict's probabilistic modules choose actions: an `InteractionType`, or its name. Of a distribution "
        'that a plain module returns, "deterministic" takes the mode if it is discrete, and otherwise the mean before '
        "any transform such as tanh.",
    )
    create_env_kwargs: Keywords | Sequence[Keywords] | None = option(
        None, checks.optional_mappings, "Keyword arguments for the env factories: one dict for all, or one for each."
    )
    storing_device: Device = option("cpu", _checked_later, "The device on which batches are delivered.")
    exploration_mode: InteractionType | str | None = option(
        None, _none_or(lambda name, value: checks.exploration(value)), "TorchRL 0.2's name for `exploration_type`."
    )
    reset_when_done: bool = option(True, _one_of(True), "TorchRL 0.2's argument. It must be True.")

    def __post_init__(self) -> None:
        if self.frames_per_batch is None and self.trajs_per_batch is None:
            raise TypeError("give frames_per_batch for batches of frames, or trajs_per_batch for whole episodes")
        if self.frames_per_batch is not None and self.trajs_per_batch is not None:
            raise ValueError("trajs_per_batch replaces frames_per_batch: give only one of them")
        if self.trajs_per_batch is None and (self.tasks is not None or self.traj_format != "padded"):
            name = "traj_format" if self.tasks is None else "tasks"
            raise ValueError(f"{name} is for whole episodes: give trajs_per_batch instead of frames_per_batch")
        if self.trajs_per_batch is not None and (self.split_trajs or self.reset_at_each_iter):
            name = "split_trajs" if self.split_trajs else "reset_at_each_iter"
            raise ValueError(f"{name} is for batches of frames. trajs_per_batch gives whole episodes: leave it out")
        if self.max_inference_rows is not None and self.inference != "node":
            raise ValueError("max_inference_rows is for a policy server: pass inference='node', or leave it out")
        if self.action_chunk is not None and self.acts_randomly:
            raise ValueError("action_chunk needs a policy that writes chunks: leave it out for random actions")
        name = "trajs_per_batch" if self.frames_per_batch is None else "frames_per_batch"
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if getattr(self, name) * _LEAST_BYTES_PER_FRAME > memory:
            raise ValueError(
                f"{name}={getattr(self, name)} cannot fit in this host's {memory >> 30} GiB of memory: "
                "use smaller batches, and total_frames for the length of the run"
            )

    @property
    def acts_randomly(self) -> bool:
        return self.policy_factory is None and (self.policy is None or type(self.policy) is RandomPolicy)

    @property
    def is_served(self) -> bool:
        """Whether workers in other processes get their actions from policy servers."""
        return self.inference == "node" and not self.acts_randomly

    def limits(self) -> EpisodeLimits:
        return self.as_fields_of(EpisodeLimits)


@dataclass(frozen=True, kw_only=True)
class PushOptions(Options):
    """Automatic pushes of the weights."""

    update_after_each_batch: bool = option(False, checks.flag, "Whether to push the weights before every batch.")
    max_weight_update_interval: int | None = option(
        -1, _off_or_at_least(0), "Push the weights once this many batches have come under one version. -1 means never."
    )

    def __post_init__(self) -> None:
        if self.update_after_each_batch and self.max_weight_update_interval is not None:
            raise ValueError(
                "update_after_each_batch=True leaves no use for max_weight_update_interval: set that to -1"
            )


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(Options):
    """What every collector with worker processes takes."""

    max_policy_lag: int | None = option(
        None,
        _none_or(_at_least(0)),
        "How many versions old a delivered frame may be. None means 0 in a sync run, and no limit in an async one. "
        f"A sync run collects that many batches ahead, up to {MAX_BATCHES_AHEAD}.",
    )
    interchangeable: bool = option(
        False,
        checks.flag,
        "Whether any worker may do another's work. With False it may only if their factories and keyword arguments "
        "have equal pickles. `min_nodes` below the number of nodes implies True.",
    )
    max_restarts: int = option(
        3,
        _at_least(0),
        "How often a node or worker may be replaced without delivering data before the run fails. The first "
        "replacement is submitted at once, and the next ones after 0.5, 1, 2 and up to 60 seconds.",
    )
    on_env_error: str = option(
        "raise",
        _one_of("raise", "restart"),
        'With "restart", an exception from an env\'s `step` or `reset` replaces that worker and spends a restart. '
        'With "raise" it ends the run, as one from a policy or a factory always does.',
    )
    heartbeat_timeout: float = option(
        30,
        checks.seconds,
        "A node or worker that is silent for this many seconds is replaced, as is one that holds the GIL so long. A "
        "data link that stalls gets 4 s more for each MB under way.",
    )
    step_timeout: float | str | None = option(
        "auto",
        _step_timeout,
        'A worker is replaced when a reset, a step or a call of the policy lasts this many seconds. "auto" means 10 '
        "minutes, and also 20 times the longest earlier call of its kind. Until one has finished it may be compiling, "
        "and only draws warnings. A step of a batch of envs is one call, and `call_env` counts too. None means no "
        "limit.",
    )
    fragment_timeout: float | None = option(
        None, _none_or(checks.seconds), "A worker that spends this many seconds on one fragment is replaced."
    )
    startup_timeout: float = option(
        300,
        checks.seconds,
        "How many seconds a job may run without connecting, or a worker be silent while it builds its env. Time in "
        "the queue does not count.",
    )


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(Options):
    """What the collectors with nodes take. `sync` and `backend` are only for those that leave the choice."""

    sync: bool = option(
        False, checks.flag, "Whether every node is in each batch. Otherwise a batch comes from whichever node is ready."
    )
    backend: str = option(
        "gloo", _one_of(*BACKENDS), f"torch.distributed's backend: one of {', '.join(map(json.dumps, BACKENDS))}."
    )
    num_workers_per_collector: int = option(1, _at_least(1), "The number of worker processes on each node.")
    collector_class: type | str | None = option(
        None,
        _checked_later,
        'How a node\'s workers share batches: "sync" puts them all in each, "async" lets them take turns, and '
        '"single" is for one worker. `MultiSyncDataCollector`, `MultiaSyncDataCollector` and `SyncDataCollector` '
        'stand for those three. None means "single" for one worker and "sync" for more.',
    )
    collector_kwargs: Keywords | Sequence[Keywords] | None = option(
        None,
        checks.optional_mappings,
        'Where the policy runs, as `{"device": "cuda:0"}`, or `{"devices": [...]}` with one for each worker: one dict '
        "for all nodes, or one for each. TorchRL's `storing_device` and `storing_devices` have no effect here.",
    )
    launcher: str = option(
        "submitit",
        lambda name, value: checks.choice(name, value, list(LAUNCHERS)),
        f"How nodes are started: one of {', '.join(map(json.dumps, LAUNCHERS))}.",
    )
    slurm_kwargs: Keywords | None = option(
        None,
        checks.optional_mapping,
        "submitit's parameters for the nodes' jobs, such as `{\"timeout_min\": 100}`. "
        "The prefix `slurm_` is optional, None means unset, and a site's own options go in the dict "
        "`additional_parameters`. `python` names the command that starts Python there, as for a container.",
    )
    handover: bool = option(
        True,
        checks.flag,
        "Whether a node's successor is submitted ahead of its time limit, so that no batch waits. That happens 150 s, "
        "plus 1.5 times the longest recent launch, before the limit, but never in its first half, nor if the "
        "learner's job ends first. It spends no restart.",
    )
    min_nodes: int | None = option(
        None,
        _none_or(_at_least(1)),
        "The run starts once this many nodes have joined. None means all. "
        "Jobs beyond these that a limit of the site refuses are tried again at least once a minute.",
    )
    compression: str | None = option(
        "auto",
        _one_of("auto", "zstd", None),
        'Lossless compression of uint8 entries of 1 KiB or more a step: "zstd" always, "auto" where a sample '
        "shrinks by a third, or None.",
    )
    tcp_port: int | str | None = option(
        None,
        checks.port,
        "The one port that nodes call, and so all that a firewall must open. None means any free one.",
    )
    master_addr: str | None = option(
        None,
        checks.host,
        "The address at which nodes reach the learner. By default they try its `NodeAddr`, or outside a job the "
        "address by which it would reach them, and then its host's name.",
    )
    log_dir: str | Path = option(
        "distcollect-logs", checks.folder, "A folder that the nodes share. Each run makes a private folder in it."
    )
    run_name: str | None = option(
        None, checks.optional_text, 'Names the run\'s folder, and its jobs, which are otherwise called "distcollect".'
    )
    forward_logs: bool = option(
        False, checks.flag, "Whether what nodes print also appears on the learner's stderr, prefixed and rate-limited."
    )


GROUPS = (CollectOptions, PushOptions, WorkerOptions, ClusterOptions)
