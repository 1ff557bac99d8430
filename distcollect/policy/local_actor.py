"""Calls a policy in this process, in the quickest way that its first call allows."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distcollect.compat.modules import has_compiled_parts
from distcollect.data.arrays import Arrays
from distcollect.data.keys import IS_INIT
from distcollect.policy.actor import EnvKeys, Policy, Rows, SizedActor, asks_for
from distcollect.policy.networks import ModuleFinder, Networks, tensors_of
from distcollect.policy.parts import Parts
from distcollect.policy.plain_actor import PlainActor, is_plain
from distcollect.policy.saved_state import SavedState
from distcollect.policy.tensordict_actor import TensorDictActor

#: How many of the first calls are watched for networks that were not found. A policy may skip its network on some.
_WATCHED_CALLS = 64


class LocalActor(SizedActor):
    """After its first calls, `act` is that of the implementation that it has chosen.

    Args:
        policy: Any policy but a random one.
        keys: The env's.
        device: Where the policy runs.
        pushed: The networks that pushes reach. None if the policy is the script's own object, and needs no push.
    """

    def __init__(self, policy: Policy, *, keys: EnvKeys, device: torch.device, pushed: Networks | None) -> None:
        self._policy = policy
        self._everything = [policy, *(pushed or {}).values()]
        self.reads = tuple(key for key in (IS_INIT, *keys.previous_rewards) if asks_for(policy, key))
        kind = PlainActor if is_plain(policy) else TensorDictActor
        self._chosen: SizedActor = kind(policy, keys=keys, device=device, save_state=self._save_for_a_retry)
        # A hook on every module would make the compiler start again.
        can_watch = pushed is not None and not self.is_compiled
        self._calls, self._watched_calls = 0, _WATCHED_CALLS if can_watch else 0
        self._known = {id(tensor) for tensor in tensors_of(pushed or {}).values()}

    @functools.cached_property
    def is_compiled(self) -> bool:
        return any(has_compiled_parts(part.thing) for part in Parts(self._policy).all)

    def resize(self, rows: int) -> None:
        self._chosen.resize(rows)

    def trial(self) -> SavedState:
        return SavedState(Parts(self._everything))

    def _save_for_a_retry(self) -> SavedState:
        """Every policy pays for this, and few need it. So it leaves out large buffers, which are weights in effect."""
        return SavedState(Parts(self._everything), most_bytes=1 << 20)

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        with self._refusing_other_networks() if self._calls < self._watched_calls else contextlib.nullcontext():
            outputs = self._chosen.act(inputs, rows)
        self._calls += 1
        if self._calls == 1 and isinstance(self._chosen, TensorDictActor):
            self.reads = tuple(dict.fromkeys(self.reads + self._chosen.reads))
            self._chosen = self._chosen.shortcut(inputs, outputs) or self._chosen
        if self._calls >= self._watched_calls:
            self.act = self._chosen.act  # type: ignore[method-assign]
        return outputs

    @contextlib.contextmanager
    def _refusing_other_networks(self) -> Iterator[None]:
        """Check what was found by inspection against the modules that really run."""
        others: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        thread = threading.get_ident()

        def note(module: nn.Module, *_: Any) -> None:  # with keywords if a hook from the learner has its number
            trained = (each for each in module.parameters() if each.requires_grad and id(each) not in self._known)
            is_new = id(module) not in self._known and threading.get_ident() == thread
            if is_new and next(trained, None) is not None:
                others[id(module)] = module
            elif is_new:
                self._known.add(id(module))

        with nn.modules.module.register_module_forward_pre_hook(note):
            yield
        made_itself = ModuleFinder(self._policy).found if others else {}
        for key, module in others.items():  # those that were made for one call have gone
            if key not in made_itself:
                raise ValueError(
                    f"the policy calls a network that no push reaches, {' '.join(repr(module).split())[:200]}: keep it "
                    "in an attribute or variable of the policy's, or call its requires_grad_(False) if it never trains"
                )
            self._known.add(key)
