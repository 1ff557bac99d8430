"""Finds the `action_mask` of each action, and turns random actions into legal ones.

An action is first drawn as if there were no mask. If it is illegal, it is drawn again among the legal ones, which
leaves each of those equally likely.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.data.arrays import Arrays, Key, Shape, format_key, leaves, squeezed, to_rows, to_tensor
from distcollect.data.foreign_specs import our_spec
from distcollect.data.keys import ACTION_MASK, DONE, PRESENT
from distcollect.data.spec_trees import leaf_specs
from distcollect.data.specs import DiscreteTensorSpec, OneHotDiscreteTensorSpec, TensorSpec
from distcollect.data.widening import Form
from distcollect.loop.actions import ActionDecoder


@dataclass(frozen=True, kw_only=True)
class _Choice:
    """One draw for each agent, which a stretch of the mask governs."""

    #: Which of an agent's indices the draw sets, and how many values each of those has.
    indices: slice
    counts: Shape
    #: Which of an agent's mask entries belong to it. There is one for each combination of the indices.
    entries: slice


@dataclass(frozen=True, kw_only=True)
class ActionMask:
    """A mask, and how it lies over one action."""

    key: Key
    action_key: Key
    #: How many agents of one env it serves.
    agents: int
    choices: tuple[_Choice, ...]
    #: The entries that say that an agent does not act, and the value by which each does so.
    absent_if: tuple[tuple[Key, bool], ...]

    def make_legal(self, actions: np.ndarray, read: Callable[[Key], np.ndarray], *, strict: np.ndarray) -> bool:
        """Replace the illegal ones among decoded `actions`, [rows, ...], in place. Returns whether there were any.

        `read` gives the rows of an entry. An empty mask is an error only in the rows that are `strict`.
        """
        count = len(actions) * self.agents
        given = read(self.key).reshape(count, -1)
        if given.dtype.kind in "if" and (lowest := given.min()) < 0:  # as in one that is meant to be added to logits
            raise ValueError(
                f"{format_key(self.key)} holds {lowest}, but must be 1 for a legal action and 0 for others"
            )
        mask = given != 0
        indices, every_agent = actions.reshape(count, -1).astype(np.int64), np.arange(count)
        changed = False
        for choice in self.choices:
            legal, own = mask[:, choice.entries], indices[:, choice.indices]
            drawn = np.ravel_multi_index(tuple(own.T), choice.counts)
            illegal = (~legal[every_agent, drawn]).nonzero()[0]
            if not len(illegal):
                continue
            legal_so_far = legal[illegal].cumsum(axis=1)
            is_empty = legal_so_far[:, -1] == 0
            if is_empty.any():
                self._refuse_empty(illegal[is_empty], read, strict)
                illegal, legal_so_far = illegal[~is_empty], legal_so_far[~is_empty]
            ranks = torch.rand(len(illegal), dtype=torch.float64).numpy() * legal_so_far[:, -1]
            chosen = (legal_so_far > ranks[:, None]).argmax(axis=1)
            own[illegal] = np.array(np.unravel_index(chosen, choice.counts)).T
            changed = True
        if changed:
            actions[...] = indices.reshape(actions.shape)
        return changed

    def _refuse_empty(self, agents: np.ndarray, read: Callable[[Key], np.ndarray], strict: np.ndarray) -> None:
        must_act = strict.repeat(self.agents)
        for key, value in self.absent_if:
            absent = read(key).ravel() == value
            must_act &= ~absent.repeat(len(must_act) // len(absent))
        if len(stuck := agents[must_act[agents]]):
            row, agent = divmod(int(stuck[0]), self.agents)
            who = f"agent {agent} of env {row}" if self.agents > 1 else f"env {row}"
            raise ValueError(
                f"{format_key(self.key)} allows no action for {who}, so no random one can be drawn: "
                "the env must end the episode there, or allow an action"
            )


def is_action_mask(key: Key) -> bool:
    """Whether `key` is a mask, or one of a dict of masks for a dict of actions."""
    return ACTION_MASK[0] in key


def find_masks(
    action_specs: Mapping[Key, TensorSpec], env_dims: int, entries: Mapping[Key, Form]
) -> tuple[list[ActionMask], list[Key]]:
    """The masks among an env's `entries` that fit an action, and the keys of those that fit none.

    A mask is for the actions whose keys begin most like its own. Of several for one action, the least nested counts.
    """
    found: dict[Key, ActionMask] = {}
    misfits = []
    for key in sorted(filter(is_action_mask, entries), key=len):
        part = key[key.index(ACTION_MASK[0]) + 1 :]
        nearness = {action: _common_start(action, key) for action in action_specs}
        near = [action for action in action_specs if nearness[action] == max(nearness.values())]
        named = [action for action in near if not part or action[-len(part) :] == part]
        fits = [mask for action in named if (mask := _fit(key, action, action_specs[action], env_dims, entries))]
        if len(fits) == 1:
            found.setdefault(fits[0].action_key, fits[0])
        else:
            misfits.append(key)
    return list(found.values()), misfits


def warn_of_misfit(key: Key, form: Form) -> None:
    advice = ": make it one numpy array, with the masks of a MultiDiscrete end to end" if form[1].hasobject else ""
    warnings.warn(
        f"{format_key(key)} has shape {list(form[0])} and dtype {form[1]}, which does not fit exactly one discrete "
        f"action, so random actions ignore it{advice}",
        stacklevel=1,
    )


def _common_start(one: Key, other: Key) -> int:
    return sum(one[:length] == other[:length] for length in range(1, len(one)))


def _fit(key: Key, action_key: Key, spec: TensorSpec, env_dims: int, entries: Mapping[Key, Form]) -> ActionMask | None:
    shape, dtype = entries[key]
    layout = _layout(spec, env_dims, shape) if dtype.kind in "biuf" else None
    if layout is None:
        return None
    agents, choices = layout
    signs = [
        (action_key[:length] + name, value)
        for length in range(1, len(action_key))
        for name, value in ((PRESENT, False), (DONE, True))
    ]
    absent_if = [(sign, value) for sign, value in signs if sign in entries and _leads(entries[sign][0], agents)]
    return ActionMask(
        key=key, action_key=action_key, agents=math.prod(agents), choices=tuple(choices), absent_if=tuple(absent_if)
    )


def _layout(spec: TensorSpec, env_dims: int, mask_shape: Shape) -> tuple[Shape, list[_Choice]] | None:
    """The dimensions of agents in an action, and the choices of each agent. None if a mask of this shape is no fit."""
    shape = tuple(spec.shape[env_dims:])
    if isinstance(spec, DiscreteTensorSpec):
        agents, counts = shape, [spec.n]
    elif isinstance(spec, OneHotDiscreteTensorSpec):
        agents, counts = shape[:-1], [spec.n]
    elif (nvec := getattr(spec, "nvec", None)) is not None and shape and (nvec == nvec.reshape(-1, shape[-1])[0]).all():
        agents, counts = shape[:-1], nvec.reshape(-1, shape[-1])[0].tolist()
    else:
        return None
    end_to_end = squeezed(mask_shape) == squeezed((*agents, sum(counts)))
    in_rows = len(set(counts)) == 1 and mask_shape == (*agents, len(counts), counts[0])
    if end_to_end or in_rows:
        return agents, [
            _Choice(indices=slice(i, i + 1), counts=(count,), entries=slice(sum(counts[:i]), sum(counts[: i + 1])))
            for i, count in enumerate(counts)
        ]
    if mask_shape == (*agents, *counts):
        return agents, [_Choice(indices=slice(None), counts=tuple(counts), entries=slice(None))]
    return None


def _leads(shape: Shape, whole: Shape) -> bool:
    return squeezed(whole)[: len(squeezed(shape))] == squeezed(shape)


def set_random_actions(
    td: TensorDictBase, spec: TensorSpec, key: Key, *, missing: Shape = (), strict: bool
) -> TensorDictBase:
    """Put random actions under `key` that the masks in `td` allow.

    `spec` lacks the `missing` batch dimensions. If `strict`, an empty mask is an error for an agent that must act.
    """
    drawn = spec.rand(missing)
    td = td.set(key, drawn) if key else td.update(drawn)
    tensors = {name: value for name, value in leaves(td) if isinstance(value, torch.Tensor)}
    if not any(map(is_action_mask, tensors)):
        return td
    size, spec = tuple(td.batch_size), our_spec(spec)
    env_dims = len(size) - len(missing)
    rows: Arrays = {name: to_rows(name, value, size) for name, value in tensors.items()}
    forms = {name: (values.shape[1:], values.dtype) for name, values in rows.items()}
    masks, misfits = find_masks(leaf_specs(spec, key), env_dims, forms)
    for misfit in misfits:
        warn_of_misfit(misfit, forms[misfit])
    decoder = ActionDecoder(spec, key, env_dims)
    for mask in masks:
        actions, written = decoder.decode_one(mask.action_key, rows), rows[mask.action_key].copy()
        if mask.make_legal(actions, rows.__getitem__, strict=np.full(math.prod(size), strict)):
            decoder.write(mask.action_key, actions, written)
            old = tensors[mask.action_key]
            td.set(mask.action_key, to_tensor(written).reshape(old.shape).to(old.device))
    return td
