"""Running statistics of observations and rewards. The learner keeps them, so a whole run has one set."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch.distributed import ProcessGroup

from distcollect.compat.modules import ModuleWithFixedDtypes
from distcollect.data.arrays import Key, format_key
from distcollect.data.keys import MASK, NEXT_DONE, NEXT_REWARD, TRAJ_IDS
from distcollect.learner.ranks import Ranks
from distcollect.util import checks

#: A lost trajectory never ends, and nothing in a batch tells it from one whose worker is slow. So a `RewardScaler`
#: remembers as many unfinished ones as this many batches hold, which is one batch for each worker of a large async run.
_BATCHES_REMEMBERED = 1_000
_FEWEST_TRAJECTORIES_REMEMBERED = 10_000
_TOO_LARGE = "numbers too large to square in float64"


class _Moments(NamedTuple):
    """Those of `size` inputs."""

    size: int
    mean: torch.Tensor
    variance: torch.Tensor

    def cpu(self) -> _Moments:
        return _Moments(self.size, self.mean.cpu(), self.variance.cpu())


class RunningNorm(ModuleWithFixedDtypes):
    """A module that subtracts a running mean from its input, and divides by the running standard deviation.

    Make it a part of the policy, and call `update` in the learner. The statistics are the buffers `mean`, `variance`
    and `count`, so they are pushed, versioned and saved with the policy's weights. Calling the module never changes
    them, and until the first update it only clips. They stay float64 through `.float()` and `.half()`. The output has
    the input's dtype, or float32 for integers.

    Args:
        shape: The shape of one input, without batch dimensions. Each of its elements has statistics of its own.
        clip: The output is kept between `-clip` and `clip`. None turns that off.

    Example:
        >>> import torch
        >>> from distcollect import RunningNorm
        >>> norm = RunningNorm(2)
        >>> norm.update(torch.tensor([[1.0, 100.0], [3.0, 300.0]]))
        >>> norm(torch.tensor([4.0, 100.0]))
        tensor([ 2., -1.])
    """

    def __init__(self, shape: int | Sequence[int], clip: float | None = 10) -> None:
        super().__init__()
        sizes = shape if isinstance(shape, Sequence) else [shape]
        shape = [checks.integer("each size in shape", size, 1) for size in sizes]
        self.clip = _checked_clip(clip)
        self.epsilon = 1e-8  # added to the variance, for an element that never varies
        self.mean: torch.Tensor  # declared here, since TorchScript cannot read a class's postponed annotations
        self.variance: torch.Tensor
        self.count: torch.Tensor
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean = self.mean
        _check_shape(x, mean)
        return self._scaled(x.double() - mean, like=x)

    def _scaled(self, values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        scaled = (values / (self.variance + self.epsilon).sqrt()).clamp(-self.clip, self.clip)
        return scaled.to(like.dtype) if like.is_floating_point() else scaled.float()

    def update(
        self, x: torch.Tensor, mask: torch.Tensor | None = None, *, process_group: ProcessGroup | None = None
    ) -> None:
        """Add inputs to the statistics. A NaN or an infinity among them is a `ValueError`, and changes nothing.

        Args:
            x: The inputs, with any batch dimensions in front.
            mask: Booleans over the first batch dimensions, such as `batch["collector", "mask"]`. Inputs where it is
                false are left out.
            process_group: Makes the call collective: each of this group's ranks adds the inputs of all of them.
        """
        if process_group is None:
            self._add([self._moments(x, mask)])
        else:
            self._add(Ranks(process_group).share("RunningNorm.update()", lambda: self._moments(x, mask).cpu()))

    @torch.no_grad()
    def _moments(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> _Moments:
        if isinstance(x, TensorDictBase):
            raise TypeError("RunningNorm.update takes a tensor, such as batch['observation'], not a TensorDict")
        x = torch.as_tensor(x)
        _check_shape(x, self.mean)
        if mask is not None:
            x = x[_checked_mask(mask, x.shape[: x.dim() - self.mean.dim()]).to(x.device)]
        x = x.reshape(-1, *self.mean.shape).to(self.mean)
        variance, mean = torch.var_mean(x, dim=0, correction=0) if len(x) else (self.variance, self.mean)
        if not (mean.isfinite().all() and variance.isfinite().all()):
            raise _refusal(_unusable(x))
        return _Moments(len(x), mean, variance)

    @torch.no_grad()
    def _add(self, parts: Sequence[_Moments]) -> None:
        """Sets are merged by their means and variances. Sums of squares would lose a small spread at a large offset."""
        count, mean, variance = int(self.count), self.mean, self.variance
        if len(shapes := {tuple(each.mean.shape) for each in parts}) > 1:
            raise ValueError(f"the ranks of process_group must agree on the shape, but have {sorted(shapes)}")
        for size, its_mean, its_variance in (each for each in parts if each.size):
            new_share, old_share, count = size / (count + size), count / (count + size), count + size
            shift = its_mean.to(mean) - mean
            variance = old_share * variance + new_share * its_variance.to(mean) + old_share * new_share * shift * shift
            mean = mean + new_share * shift
        if not (mean.isfinite().all() and variance.isfinite().all()):
            raise _refusal(_TOO_LARGE)
        self.mean.copy_(mean)
        self.variance.copy_(variance)
        self.count.fill_(count)

    def extra_repr(self) -> str:
        return f"{tuple(self.mean.shape)}, clip={self.clip}"


class _Steps(NamedTuple):
    """The real steps of a batch."""

    mask: torch.Tensor
    rewards: torch.Tensor
    #: Each step's id and discounted return, sorted by id.
    ids: torch.Tensor
    returns: torch.Tensor
    #: The places there of the last steps of unfinished trajectories.
    open_steps: torch.Tensor
    #: For each trajectory that was unfinished before, whether the batch has more of it.
    goes_on: torch.Tensor


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted returns.

    Call it in the learner, once on each batch, in the order of delivery. It adds the batch to its statistics, and
    returns a tensor like `batch["next", "reward"]`, with zeros in any padding. The batch is not changed. A trajectory's
    discounted return goes on from batch to batch by `("collector", "traj_ids")`, so a batch may have any layout. Each
    element of a vector reward has a deviation of its own. A reward that is NaN or infinite is a `ValueError`, and
    changes nothing.

    Args:
        gamma: The discount, from 0 to 1. Use your algorithm's.
        clip: The scaled rewards are kept between `-clip` and `clip`. None turns that off.
        process_group: Makes each call collective: each of this group's ranks adds the batches of all of them.

    Example:
        >>> from distcollect import GymEnv, RewardScaler, SyncDataCollector
        >>> scaler = RewardScaler(gamma=0.99)
        >>> with SyncDataCollector(lambda: GymEnv("CartPole-v1"), frames_per_batch=100, total_frames=200) as collector:
        ...     for batch in collector:
        ...         batch["next", "reward"] = scaler(batch)
        >>> bool((batch["next", "reward"] < 1).all())
        True
    """

    def __init__(self, gamma: float, clip: float | None = 10, *, process_group: ProcessGroup | None = None) -> None:
        self._ranks = None if process_group is None else Ranks(process_group)
        self.gamma, self.clip = _checked_gamma(gamma), _checked_clip(clip)
        #: The statistics of the discounted returns. The first batch gives them their shape.
        self._statistics = RunningNorm((), self.clip)
        #: The trajectories that have not ended, the longest unseen first, and the discounted return of each.
        self._open_ids = torch.zeros(0, dtype=torch.int64)
        self._open_returns = torch.zeros(0, dtype=torch.float64)
        self._most_open = _FEWEST_TRAJECTORIES_REMEMBERED

    def __call__(self, batch: TensorDictBase) -> torch.Tensor:
        steps: _Steps

        def follow() -> _Moments:
            nonlocal steps
            steps = self._follow(batch)
            try:
                return self._statistics._moments(steps.returns)
            except ValueError:
                problem = f"the batch's rewards hold {_unusable(steps.rewards)}"
                raise ValueError(f"{problem}, so the RewardScaler was left as it was") from None

        moments = [follow()] if self._ranks is None else self._ranks.share("a RewardScaler's call", follow)
        self._statistics._add(moments)
        self._remember_unfinished(steps)
        given = batch[NEXT_REWARD]
        scaled = torch.zeros(given.shape, dtype=given.dtype if given.is_floating_point() else torch.float32)
        scaled[steps.mask] = self._statistics._scaled(steps.rewards, like=scaled)
        return scaled.to(given.device)

    def _match_shape(self, shape: torch.Size) -> None:
        known = self._statistics.mean.shape
        if shape != known:
            if self._statistics.count:
                raise ValueError(f"this RewardScaler has followed rewards of shape {list(known)}, not {list(shape)}")
            self._statistics = RunningNorm(shape, self.clip)
            self._open_returns = torch.zeros((0, *shape), dtype=torch.float64)

    def _follow(self, batch: TensorDictBase) -> _Steps:
        given, ids, done = (_entry(batch, key).detach().cpu() for key in (NEXT_REWARD, TRAJ_IDS, NEXT_DONE))
        mask = batch.get(MASK, None)
        mask = torch.ones(ids.shape, dtype=torch.bool) if mask is None else mask.cpu()
        rewards, done = given[mask].double(), done[mask].unsqueeze(-1).flatten(1).all(1)
        self._match_shape(rewards.shape[1:])
        ids, order = ids[mask].sort(stable=True)  # each trajectory's steps are now together, and still in order
        trajectories, lengths = ids.unique_consecutive(return_counts=True)
        last_steps = lengths.cumsum(0) - 1
        goes_on = torch.isin(self._open_ids, trajectories)
        returns = rewards[order]
        returns[torch.searchsorted(ids, self._open_ids[goes_on])] += self.gamma * self._open_returns[goes_on]
        _accumulate(returns, ids=ids, gamma=self.gamma, longest=max(lengths.tolist(), default=0))
        open_steps = last_steps[~done[order[last_steps]]]
        return _Steps(mask=mask, rewards=rewards, ids=ids, returns=returns, open_steps=open_steps, goes_on=goes_on)

    def _remember_unfinished(self, steps: _Steps) -> None:
        unseen, open_steps = ~steps.goes_on, steps.open_steps
        self._most_open = max(self._most_open, _BATCHES_REMEMBERED * len(open_steps))
        self._open_ids = torch.cat([self._open_ids[unseen], steps.ids[open_steps]])[-self._most_open :]
        self._open_returns = torch.cat([self._open_returns[unseen], steps.returns[open_steps]])[-self._most_open :]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the statistics and of the unfinished returns, which `torch.load` accepts with its defaults."""
        return {
            "statistics": {name: tensor.clone() for name, tensor in self._statistics.state_dict().items()},
            "open_ids": self._open_ids.clone(),
            "open_returns": self._open_returns.clone(),
            "most_open": self._most_open,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state that `state_dict` returned.

        Args:
            state_dict: That state.
        """
        if not isinstance(state_dict, Mapping) or state_dict.keys() != self.state_dict().keys():
            found = f"the keys {list(state_dict)}" if isinstance(state_dict, Mapping) else repr(state_dict)
            raise ValueError(f"state_dict must come from RewardScaler.state_dict(), but it holds {found}")
        statistics = RunningNorm(state_dict["statistics"]["mean"].shape, self.clip)
        statistics.load_state_dict(state_dict["statistics"])
        self._statistics, self._most_open = statistics, state_dict["most_open"]
        self._open_ids, self._open_returns = state_dict["open_ids"].cpu(), state_dict["open_returns"].cpu()


def _accumulate(rewards: torch.Tensor, *, ids: torch.Tensor, gamma: float, longest: int) -> None:
    """Add to each reward the discounted earlier ones of its trajectory, whose steps lie together and in order.

    Each pass doubles the number of steps that a sum spans, so a trajectory of 1,000 steps takes 10 passes.
    """
    span = 1
    while span < longest:
        is_same_trajectory = (ids[span:] == ids[:-span]).reshape(-1, *[1] * (rewards.dim() - 1))
        rewards[span:] += gamma**span * rewards[:-span] * is_same_trajectory
        span *= 2


def _entry(batch: TensorDictBase, key: Key) -> torch.Tensor:
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"a RewardScaler is called on a whole batch, not on a {type(batch).__name__}")
    if (value := batch.get(key, None)) is None:
        advice = ": to scale a group's rewards, put them there first" if key[-1] == "reward" else ""
        raise ValueError(f"a RewardScaler needs {format_key(key)}, which this batch lacks{advice}")
    return value


def _check_shape(x: torch.Tensor, mean: torch.Tensor) -> None:
    if x.shape[x.dim() - mean.dim() :] != mean.shape:
        raise ValueError(f"this RunningNorm takes shapes that end in {list(mean.shape)}, not {list(x.shape)}")


def _checked_gamma(gamma: Any) -> float:
    if isinstance(gamma, bool) or not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
        raise ValueError(f"gamma must be a number from 0 to 1, such as 0.99, not {gamma!r}")
    return float(gamma)


def _checked_clip(clip: Any) -> float:
    if clip is not None and (isinstance(clip, bool) or not isinstance(clip, numbers.Real) or not float(clip) > 0):
        raise ValueError(f"clip must be a positive number, such as 10, or None, not {clip!r}")
    return math.inf if clip is None else float(clip)


def _checked_mask(mask: Any, batch_shape: torch.Size) -> torch.Tensor:
    mask = torch.as_tensor(mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must hold booleans, not {mask.dtype}")
    if mask.shape != batch_shape[: mask.dim()]:
        raise ValueError(f"mask must have the inputs' batch shape {list(batch_shape)}, not {list(mask.shape)}")
    return mask


def _refusal(given: str) -> ValueError:
    return ValueError(f"RunningNorm.update was given {given}, so the statistics were left as they were")


def _unusable(values: torch.Tensor) -> str:
    """Why the variance of `values` is not finite."""
    if values.isnan().any():
        return "a NaN"
    return "an infinity" if values.isinf().any() else _TOO_LARGE
