"""A worker's copy of the policy, into which it loads versions."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distcollect.compat.modules import convert_tensors
from distcollect.compat.parallel import is_from, is_sharded, whole
from distcollect.data import plain
from distcollect.data.weights import Snapshot, StoredTensor
from distcollect.policy import networks as nets
from distcollect.policy import values
from distcollect.policy.actor import Policy
from distcollect.policy.copying import copy_policy
from distcollect.policy.entries import MISSING, Path, Step, follow, put
from distcollect.policy.holdings import Holdings, Variable
from distcollect.policy.networks import ModuleFinder, hooks_of
from distcollect.policy.parts import Parts
from distcollect.policy.saved_state import SavedState
from distcollect.policy.supply import BuiltPolicy
from distcollect.policy.tensors import overwrite, without_values
from distcollect.process.devices import LooseTensors
from distcollect.shipping.pickling import serialize
from distcollect.util.seeding import seed_globals

_DEVICE_NAME = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
#: A container that is pushed with more items is a table, such as one of Q values, and counts as weights. Checking it
#: after each group would take longer than the group.
_TABLE_ITEMS = 1024


class ActingPolicy:
    """Use it only inside `with`, which gives the variables that it shares with other code its own values meanwhile.

    Those are the variables of imported code that hold its networks. In the learner's process they are also those of
    whatever refers to no weights, since that is not copied.
    """

    def __init__(self, holdings: Holdings) -> None:
        self.policy: Policy | None = holdings.policy
        self.networks = holdings.networks()
        #: Each has the value that is not in force at the moment.
        self._variables = [Variable(owner=each.owner, step=each.step, value=each.value) for each in holdings.imported]
        weights = self.tensors().values()
        self._device_types = {tensor.device.type for tensor in weights} - {"meta"}
        on_gpu = ModuleFinder(self.everything()).gpu_tensors
        self._loose = LooseTensors([on_gpu[key] for key in on_gpu.keys() - set(map(id, weights))])
        self._passed_in_eval_mode = holdings.in_eval_mode()
        #: By id, the parts that are the script's own objects.
        self._shared: dict[int, Any] = {}
        self._device = torch.device("cpu")
        #: By a value's name, the number of the change that was made last.
        self._changes: dict[str, int] = {}
        #: The networks that `evaluate` has taken out of train mode.
        self._evaluated: list[nn.Module] = []

    def tensors(self) -> dict[str, torch.Tensor]:
        return nets.tensors_of(self.networks)

    def everything(self) -> list[Any]:
        """The policy, and the networks that its own pickle may lack."""
        return [self.policy, *self.networks.values()]

    # In the learner.

    def private_copy(self, *, script: Parts) -> ActingPolicy:
        """A copy that edits of the original's weights do not reach. A version must be loaded before it acts."""
        with self._advising_a_factory():
            private = copy_policy(self, weights=self.tensors().values()) if self.tensors() else self
        private.shares_with(script)
        return private

    def shares_with(self, script: Parts) -> None:
        self._shared |= {id(part.thing): part.thing for part in script.all}

    def pickled(self) -> bytes:
        """The policy for another process, without the weights' values: those come with the first version."""
        modules = nets.modules_of(self.networks).values()
        with self._advising_a_factory():
            try:
                return serialize("policy", self, reductions=without_values(self.tensors(), modules), back_to_gpu=False)
            except TypeError:
                for name, hook in hooks_of(self.networks):
                    serialize(name, hook)
                raise

    @contextlib.contextmanager
    def _advising_a_factory(self) -> Iterator[None]:
        """Around the making of a worker's copy, which for a sharded policy has to be a plain one."""
        try:
            for name, hook in hooks_of(self.networks):
                if is_from("torch.distributed.tensor", hook):  # as tensor parallelism adds
                    raise TypeError(f"{name} needs the other ranks")
            yield
        except TypeError as error:
            if not any(map(is_sharded, self.tensors().values())):
                raise
            raise TypeError(
                f"workers cannot get a plain copy of this sharded policy ({error}). Give a policy_factory that builds "
                "it without sharding: policy then only supplies the weights"
            ) from error

    # In the worker.

    def __enter__(self) -> None:
        for variable in self._variables:
            _swap(variable)

    def __exit__(self, *_: object) -> None:
        for variable in reversed(self._variables):
            _swap(variable)

    def to(self, device: torch.device) -> None:
        """Move the weights, and with them the tensors and devices that the policy holds where those were."""
        self._device = device
        holder = nn.ParameterList(each for each in self.networks.values() if isinstance(each, nn.Parameter))
        for module in (*nets.only_modules(self.networks).values(), holder):
            if any(tensor.is_meta for tensor in nets.named_tensors(module).values()):  # `to` refuses them
                convert_tensors(module, lambda tensor: tensor if tensor.is_meta else tensor.to(device))
            else:
                module.to(device)
        self._loose.to(device)
        parts = Parts(self.policy)
        for part in parts.all:
            for step, value in parts.counted(part, part.thing).items():
                if (moved := self._on_device(value, name=step)) is not value:
                    self._assign((*part.path, step), lambda _, moved=moved: moved)  # type: ignore[misc]

    def _on_device(self, value: Any, *, name: Any) -> Any:
        """`value` itself, unless it is a device that follows the weights, or a plain dict with the name of one."""
        if type(value) is dict and plain.is_plain(value):
            moved = {key: self._on_device(each, name=key) for key, each in value.items()}
            return value if all(moved[key] is each for key, each in value.items()) else moved
        is_name = type(value) is str and "device" in str(name).lower() and _DEVICE_NAME.fullmatch(value)
        if not (is_name or type(value) is torch.device) or (held := torch.device(value)) == self._device:
            return value
        is_absent = (
            held.type not in ("cpu", "meta") and (held.index or 0) >= torch.get_device_module(held).device_count()
        )
        if held.type in self._device_types or is_absent:
            return str(self._device) if is_name else self._device
        return value

    def load(self, version: Snapshot) -> None:
        """Write every tensor, since the policy may have changed it, and the values that the script has changed."""
        self.leave_eval_mode()
        tensors = self.tensors()
        for name, stored in values.tensors_in(version).items():
            overwrite(tensors[name], stored.read(), self._device)
        for name, stored in values.changes_in(version):
            if self._changes.get(name) != (number := values.change_number(stored)):
                self._changes[name] = number
                self.change(stored)
        self.set_modes(version)

    def change(self, stored: StoredTensor) -> Callable[[], None]:
        """Assign one of a version's plain values. Returns what puts the earlier value back."""
        (path, encoded), earlier = values.read(stored), MISSING

        def decode(like: Any) -> Any:
            nonlocal earlier
            earlier = like
            return self._on_device(values.decode(encoded, like=like, gpu=self._device), name=path[-1])

        self._assign(path, decode)
        vars(self).pop("_parts", None)
        return lambda: self._assign(path, lambda _: earlier)

    def set_modes(self, version: Snapshot) -> None:
        in_eval_mode = self._passed_in_eval_mode.union(values.modules_in_eval_mode(version))
        for name, module in nets.modules_of(self.networks).items():
            if id(module) in self._shared:
                self._take_over(module, "training")
            module.training = name not in in_eval_mode  # not by `train`, which may change the weights
        vars(self).pop("_as_pushed", None)

    def evaluate(self) -> None:
        """Put the version that was just loaded in eval mode, as the script's `eval()` would."""
        for module in nets.only_modules(self.networks).values():
            self._evaluated += [module] if module.training else []
            module.eval()

    def leave_eval_mode(self) -> None:
        """Undo `evaluate`, before another version is loaded."""
        while self._evaluated:
            self._evaluated.pop().train()

    def _assign(self, path: Path, make: Callable[[Any], Any]) -> None:
        """Replace the value at `path` by `make(value)`, if this copy has the object that would hold it."""
        *way, step = path
        owner = functools.reduce(follow, way, self.policy)
        if owner is MISSING or (plain.is_plain(owner) and not isinstance(owner, dict | list | tuple)):
            return
        value = make(before := follow(owner, step))
        if value is before and id(owner) in self._shared and not plain.is_plain(value):
            self._shared[id(value)] = value  # a config, which the script may have made since the collector
            return
        if isinstance(owner, tuple):
            put(items := list(owner), step, value)
            self._assign(tuple(way), lambda _: tuple.__new__(type(owner), items))
            return
        if id(owner) in self._shared:
            variable = self._take_over(owner, step)
            pair = variable.value, value
            if all(map(plain.is_plain, pair)) and len(set(map(plain.fingerprint, pair))) == 1:
                value = variable.value  # so the script goes on seeing what the policy does to it
                self._variables = [each for each in self._variables if each is not variable]
        put(owner, step, value)

    def _take_over(self, owner: Any, step: Step) -> Variable:
        """From now on, give the script its own value of this entry back at the end of `with`."""
        for variable in self._variables:
            if variable.owner is owner and variable.step == step:
                return variable
        self._variables.append(Variable(owner=owner, step=step, value=_get(owner, step)))
        return self._variables[-1]

    @functools.cached_property
    def _parts(self) -> Parts:
        return Parts(self.everything())

    @functools.cached_property
    def _as_pushed(self) -> SavedState:
        return SavedState(self._parts, most_items=_TABLE_ITEMS)

    def leaving_no_trace(self) -> SavedState:
        """A context after which the policy is as it was before, which is as it was pushed if it always acts in one."""
        if self._shared:  # which the script may have changed since
            return SavedState(self._parts, most_items=_TABLE_ITEMS)
        return self._as_pushed


def _get(owner: Any, step: Step) -> Any:
    return owner.training if isinstance(owner, nn.Module) and step == "training" else follow(owner, step)


def _swap(variable: Variable) -> None:
    value, variable.value = variable.value, _get(variable.owner, variable.step)
    put(variable.owner, variable.step, value)


@dataclass(frozen=True, kw_only=True)
class PolicyFactory:
    """The user's `policy_factory`, with the seed under which every worker calls it."""

    function: Callable[[], Policy]
    seed: int
    #: Whether the worker is in the learner's process, and then the collector's `policy`.
    is_in_learner: bool = False
    learners_policy: Any = None

    def build(self) -> tuple[ActingPolicy, BuiltPolicy]:
        script = Holdings([self.function, self.learners_policy] if self.is_in_learner else None)
        bare_tensors = ModuleFinder(self.learners_policy).tensors
        seed_globals(self.seed)
        policy = self.function()
        if not callable(policy) or isinstance(policy, type):
            raise TypeError(f"policy_factory must return a policy, such as a module, not {policy!r}")
        holdings = Holdings(policy)
        acting = built = ActingPolicy(holdings)
        own = {*bare_tensors, *map(id, script.tensors().values())}
        if self.is_in_learner and (holdings.imported or not own.isdisjoint(map(id, built.tensors().values()))):
            # As with `lambda: model`. Pushes must not write into the user's model, nor its training act without a push.
            acting = built.private_copy(script=holdings.parts)
            for tensor, original in zip(acting.tensors().values(), built.tensors().values(), strict=True):
                if not original.is_meta and tensor is not original:
                    overwrite(tensor, whole(original).detach(), original.device)
        acting.shares_with(script.parts)
        return acting, BuiltPolicy.of(holdings)
