"""Every use of another library's private API, so that an upgrade of one is checked in one place."""

from __future__ import annotations

import contextlib
import copyreg
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

#: The requirements in setup.cfg of the libraries whose private APIs are used. A test holds the two equal.
WORKING_VERSIONS = {
    "torch": "torch>=2.6,<2.17",
    "tensordict": "tensordict>=0.14.3,<0.16",
    "cloudpickle": "cloudpickle>=3,<3.2",
    "submitit": "submitit>=1.5.4,<1.6",
}
_distributed: Any = dist  # its type stubs leave out what is used here


@contextlib.contextmanager
def private_api(library: str, purpose: str, *also: type[Exception]) -> Iterator[None]:
    """Turn a missing name, a changed signature or `also` these errors into an error that says what to install."""
    errors: tuple[type[Exception], ...] = (AttributeError, ImportError, TypeError, *also)
    try:
        yield
    except errors as error:
        raise ImportError(
            f"{library} {importlib.import_module(library).__version__} lacks what distcollect needs for {purpose} "
            f"({str(error).splitlines()[0]}): install '{WORKING_VERSIONS[library]}'"
        ) from error


def unchecked_tensordict(
    entries: dict[str, Any], batch_size: tuple[int, ...], device: torch.device | None, names: list[str | None] | None
) -> TensorDict:
    """A TensorDict of entries whose shapes are known to be right."""
    size, own_names = torch.Size(batch_size), names and list(names)
    try:
        # The public constructor checks every leaf again, which would double the learner's cost per batch.
        return TensorDict._new_unsafe(entries, size, device, names=own_names, nested=False)
    except (AttributeError, TypeError):
        return TensorDict(entries, batch_size=size, device=device, names=own_names)


def convert_tensors(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `module.to` does, with any function of a parameter or buffer."""
    with private_api("torch", "a policy with tensors on the meta device"):
        module._apply(convert)


class ModuleWithFixedDtypes(torch.nn.Module):
    """A module whose tensors follow `to` between devices, but keep their dtypes. A parent's `to` calls `_apply`."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keeping_dtype, *args, **kwargs)


def when_cuda_starts(function: Callable[[], None]) -> None:
    """Call it at this process's first use of CUDA, or now if that is past."""
    with private_api("torch", "a worker on a GPU"):
        torch.cuda._lazy_call(function)


FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_TORCHS_ATTRIBUTES = frozenset({*vars(torch.nn.Module()), "_compiled_call_impl"})


def module_entries(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes, submodules, buffers and forward hooks, less its parameters and torch's bookkeeping."""
    own = vars(module)
    if isinstance(module, torch.jit.ScriptModule):
        with private_api("torch", "a scripted policy"):
            listed = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
        kept = {name: value for name, value in listed if name not in _TORCHS_ATTRIBUTES}
        return {name: value for name, value in kept.items() if type(value) in (bool, int, float, str)} | dict(
            module.named_children()
        )
    found = {name: value for name, value in own.items() if name not in _TORCHS_ATTRIBUTES}
    hooks = {name: own[name] for name in FORWARD_HOOKS if own.get(name) and forward_hooks(module)}
    return found | own.get("_modules", {}) | own.get("_buffers", {}) | hooks


def registers(module: torch.nn.Module, name: str) -> bool:
    """Whether the module keeps its attribute of this name elsewhere than in its `__dict__`."""
    own = vars(module)
    return isinstance(module, torch.jit.ScriptModule) or name in own["_modules"] or name in own["_buffers"]


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """Those that run in workers."""
    return [hook for name in FORWARD_HOOKS for hook in vars(module).get(name, {}).values() if not only_logs(hook)]


def only_logs(hook: Any) -> bool:
    """Whether `wandb.watch` made this hook, which needs the learner's connection to its run."""
    return type(hook) is FunctionType and str(hook.__module__).startswith("wandb.")


# The arguments of TensorDictModule that `only_calls_its_module` looks at, or that make no difference to its answer.
_KNOWN_MODULE_ARGUMENTS = {"self", "module", "in_keys", "out_keys", "out_to_in_map", "inplace", "strict"}
_KNOWN_MODULE_ARGUMENTS |= {"method", "method_kwargs", "get_kwargs"}


def only_calls_its_module(policy: Any) -> bool:
    """Whether `policy` is a `TensorDictModule` that does nothing but pass its inputs to its module, in order.

    The answer is False whenever that is not certain. The caller then calls the policy itself, which is only slower.
    """
    if type(policy) is not TensorDictModule or "forward" in vars(policy):
        return False
    if not inspect.signature(TensorDictModule.__init__).parameters.keys() <= _KNOWN_MODULE_ARGUMENTS:
        return False
    extras = ("_forward_hooks", "_forward_pre_hooks", "_kwargs", "_get_kwargs", "method", "method_kwargs")
    return all(name in vars(policy) and not vars(policy)[name] for name in extras)


def reduce_tensordict_module(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle a `TensorDictModule` around a function. By itself it hides that, and its networks, in bytes."""
    is_stock = isinstance(obj, TensorDictModule) and type(obj).__getstate__ is TensorDictModule.__getstate__
    if not (is_stock and type(obj).__setstate__ is TensorDictModule.__setstate__ and "module" in vars(obj)):
        return None
    return copyreg.__newobj__, (type(obj),), dict(vars(obj)), None, None, _set_attributes  # type: ignore[attr-defined]


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


class _LazyEntries(dict[str, Any]):
    """Takes the place of the dict inside a TensorDict. See `call_with_lazy_entries`."""

    __slots__ = ("asked", "make", "waiting")
    asked: set[str]
    make: Callable[[str], Any]
    waiting: set[str]

    def _add(self, name: str) -> None:
        if not dict.__contains__(self, name):
            self[name] = self.make(name)

    def _with_all(self) -> Any:
        for name in sorted(self.waiting):
            self._add(name)
        return super()

    def _ask(self, name: Any) -> None:
        if name in self.waiting:
            self.asked.add(name)
            self._add(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._ask(name)
        return dict.get(self, name, default)

    def pop(self, name: str, /, *default: Any) -> Any:
        self._ask(name)
        return dict.pop(self, name, *default)

    def __getitem__(self, name: str) -> Any:
        self._ask(name)
        return dict.__getitem__(self, name)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __contains__(self, name: object) -> bool:
        self._ask(name)
        return dict.__contains__(self, name)

    def __iter__(self) -> Any:
        return self._with_all().__iter__()

    def keys(self) -> Any:
        return self._with_all().keys()

    def values(self) -> Any:
        return self._with_all().values()

    def items(self) -> Any:
        return self._with_all().items()

    def copy(self) -> Any:
        return dict(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def call_with_lazy_entries(
    function: Callable[[Any], Any], td: Any, waiting: set[str], make: Callable[[str], Any], asked: set[str]
) -> Any:
    """`function(td)`, during which `td` gets an entry of `waiting` from `make` as soon as it is looked for.

    To list or to copy the entries is to look for all of them. One that is first sought by name is added to `asked`.
    `make` must take the name out of `waiting`.
    """
    with private_api("tensordict", "calling a policy"):
        entries = td._tensordict = _LazyEntries(td._tensordict)
    entries.waiting, entries.make, entries.asked = waiting, make, asked
    try:
        return function(td)
    finally:
        entries.waiting = set()
        if td._tensordict is entries:
            td._tensordict = dict(dict.items(entries))


def _compile_context(thing: Any) -> Any:
    """What holds the settings of `thing` if `torch.compile` returned it, and otherwise None."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")  # nothing is compiled without it, and it is slow to import
    if dynamo is None:
        return None
    candidates = []
    with private_api("torch", "a policy in a process that uses torch.compile"):
        if isinstance(thing, dynamo.OptimizedModule):
            candidates = [thing.dynamo_ctx]
        elif isinstance(thing, FunctionType) and thing.__globals__ is vars(dynamo):
            cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
            candidates = [cells["self"].cell_contents] if "self" in cells else []
        return next((each for each in candidates if isinstance(each, dynamo.OptimizeContext)), None)


def uncompiled(thing: Any) -> Any:
    """What was given to `torch.compile`, if that returned `thing`, and otherwise `thing`."""
    if _compile_context(thing) is None:
        return thing
    with private_api("torch", "a compiled policy"):
        return thing._orig_mod if isinstance(thing, torch.nn.Module) else thing._torchdynamo_orig_callable


def compile_options(thing: Any) -> dict[str, Any] | None:
    """The arguments with which `torch.compile` returned `thing`, less those that only check. None if it did not."""
    context = _compile_context(thing)
    if context is None:
        return None
    with private_api("torch", "a compiled policy"):
        backend = context.callback
        while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
            backend, "_torchdynamo_orig_callable", None
        ):
            backend = inner
            if hasattr(backend, "compiler_name") and hasattr(backend, "dynamic"):
                break
        if isinstance(backend, torch._TorchCompileInductorWrapper):
            return {"options": backend.config, "dynamic": backend.dynamic}
        if not isinstance(backend, torch._TorchCompileWrapper):
            return {"backend": backend}
        is_named = backend.compiler_name in torch.compiler.list_backends(exclude_tags=())
        compiler = backend.compiler_name if is_named else backend.compiler_fn
        return {"backend": compiler, "dynamic": backend.dynamic, **backend.kwargs}


def has_compiled_parts(policy: Any) -> bool:
    """Whether `policy`, one of its submodules or the `forward` of one is compiled."""
    parts = [policy.__func__ if inspect.ismethod(policy) else policy]
    for module in policy.modules() if isinstance(policy, torch.nn.Module) else ():
        parts += [module, vars(module).get("forward"), vars(module).get("_compiled_call_impl")]
        parts.append(inspect.getattr_static(type(module), "forward", None))
    return any(_compile_context(part) is not None for part in parts)


def empty_parametrized_module(cls: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    """An instance of `cls` with no state yet, whose tensors of these names are computed by its parametrizations."""
    module = cls.__new__(cls)
    with private_api("torch", "a policy with parametrizations"):
        torch.nn.Module.__init__(module)
        torch.nn.utils.parametrize._inject_new_class(module)
        for name in names:
            torch.nn.utils.parametrize._inject_property(module, name)
    return module


def as_new_class(reduced: Any) -> Any:
    """cloudpickle's recipe for a class, changed to make a new one. In the same process it would rewrite the old one."""
    with private_api("cloudpickle", "copying a policy", ValueError):
        if reduced is NotImplemented or reduced[0] is not cloudpickle.cloudpickle._make_skeleton_class:
            return reduced
        make, (metaclass, name, bases, namespace, _tracking_id, extra), *rest = reduced
    return make, (metaclass, name, bases, namespace, None, extra), *rest


def reduce_function_by_value(pickler: Any, function: Any) -> Any:
    """What cloudpickle does with a function that the receiver cannot import."""
    with private_api("cloudpickle", "sending a function that uses a global module"):
        return pickler._dynamic_function_reduce(function)


def give_space_a_generator(space: Any, base_class: Any) -> None:
    """Make the generator that a gym space would make on first use. A `Dict`'s own `seed` would reseed its parts."""
    if vars(space).get("_np_random", "unknown") is None:
        base_class.seed(space)


def gloo_options(*, devices: list[Any], timeout: timedelta) -> Any:
    with private_api("torch", "the gloo link"):
        options = _distributed.ProcessGroupGloo._Options()
        options._devices, options._timeout, options._threads = devices, timeout, 1
        return options


def gloo_device(address: str) -> Any:
    """It starts a thread, and listens at `address`. A group with this device connects as it is made."""
    with private_api("torch", "the gloo link"):
        create_device = _distributed.ProcessGroupGloo.create_device
        # From torch 2.8 on, TORCH_GLOO_LAZY_INIT would put the connection off.
        return create_device(hostname=address, **({"lazy_init": False} if "lazy_init" in create_device.__doc__ else {}))


def gloo_group(store: dist.Store, *, rank: int, device: Any, timeout: timedelta) -> Any:
    """A group of two ranks that torch's default group knows nothing of."""
    options = gloo_options(devices=[device], timeout=timeout)
    with private_api("torch", "the gloo link"):
        return _distributed.ProcessGroupGloo(store, rank, 2, options)


def nccl_options(*, timeout: timedelta) -> Any:
    with private_api("torch", "the NCCL link"):
        options = _distributed.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return options


def nccl_group(store: dist.Store, *, rank: int, timeout: timedelta) -> Any:
    """A group of two ranks that torch's default group knows nothing of. It connects when it is first used."""
    options = nccl_options(timeout=timeout)
    with private_api("torch", "the NCCL link"):
        return _distributed.ProcessGroupNCCL(store, rank, 2, options)


def rpc_is_in_use() -> bool:
    with private_api("torch", "RPCDataCollector"):
        from torch.distributed import rpc

        return bool(rpc.api._is_current_rpc_agent_set())


#: TensorPipe's other transports and channels open ports and sockets of their own, 18 in all, to every account.
_ONE_PORT = {"_transports": ["uv"], "_channels": ["basic"]}


class _AgentStore(dist.Store):
    """Calls `on_address` when the agent stores its address. It takes calls by then, but reads no message yet."""

    def __init__(self, key: str, on_address: Callable[[str], None]) -> None:
        super().__init__()
        self._key, self._on_address = key, on_address
        self.entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        if key == self._key:
            self._on_address(bytes(value).decode().removeprefix("uv://"))
        self.entries[key] = bytes(value)

    def get(self, key: str) -> bytes:
        return self.entries[key]

    def compare_set(self, key: str, expected: Any, value: Any) -> bytes:
        if self.entries.get(key, b"") == bytes(expected):
            self.set(key, value)
        return self.entries.get(key, bytes(expected))

    def check(self, keys: list[str]) -> bool:
        return all(key in self.entries for key in keys)


class RpcAgent:
    """Starts this process's TensorPipe agent, in a dynamic group of its own, without `init_rpc`.

    Args:
        name: The agent's name.
        options: For `TensorPipeRpcBackendOptions`.
        start: Makes the call that starts the agent's port and the thread behind it.
        before_reading: Gets the agent's address, such as "127.0.0.1:4000", before the agent reads its first message.
    """

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        *,
        start: Callable[[Callable[[], None]], None],
        before_reading: Callable[[str], None],
    ) -> None:
        if others := [key for key, value in _ONE_PORT.items() if options.get(key, value) not in (value, (*value,))]:
            raise ValueError(
                f"tensorpipe_options has {others[0]}={options[others[0]]!r}, which would open ports that let any "
                "account run code as you: leave it out"
            )
        with private_api("torch", "RPCDataCollector"):
            from torch.distributed import autograd, rpc

            defaults: dict[str, Any] = {"num_worker_threads": 2, **_ONE_PORT}
            rpc.TensorPipeRpcBackendOptions(**defaults)
            try:
                all_options = rpc.TensorPipeRpcBackendOptions(**(defaults | options))
            except TypeError:
                raise ValueError(
                    f"tensorpipe_options={options} is not valid: try {{'num_worker_threads': 8}}"
                ) from None
            with contextlib.suppress(RuntimeError):  # the user's own init_rpc did it before, under another rank
                autograd._init(0)
            self._add_member = rpc.TensorPipeAgent._update_group_membership
            self._store = _AgentStore(f"addrs/{name}", before_reading)
            self._agent = rpc.TensorPipeAgent(self._store, name, 0, None, all_options, {}, [])
            try:
                start(lambda: rpc.api._init_rpc_states(self._agent))
                if f"addrs/{name}" not in self._store.entries:
                    raise AttributeError("the agent keeps its address under another key")
            except BaseException:
                if rpc_is_in_use():
                    rpc.shutdown(graceful=False)
                raise
        self.address = self._store.entries[f"addrs/{name}"].decode().removeprefix("uv://")

    def add_peer(self, *, name: str, id: int, address: str) -> Any:
        """The `WorkerInfo` by which to call the agent at `address`."""
        with private_api("torch", "RPCDataCollector"):
            peer = _distributed.rpc.WorkerInfo(name, id)
            self._store.entries[f"addrs/{name}"] = f"uv://{address}".encode()
            self._add_member(self._agent, peer, [], {}, True)
            return peer


def submitit_batch_script(command: str, *, folder: Path, array_size: int | None, parameters: dict[str, Any]) -> str:
    """The batch script in which submitit runs a shell command. Its public methods only run its own runner."""
    with private_api("submitit", "writing batch scripts"):
        from submitit.slurm.slurm import _make_sbatch_string

        inspect.signature(_make_sbatch_string).bind(command=command, folder=folder, map_count=array_size, **parameters)
    return _make_sbatch_string(command=command, folder=folder, map_count=array_size, **parameters)


def submitit_log(folder: Path, job_id: str) -> Path:
    """Where that script sends the output of a job's first task."""
    return folder / f"{job_id}_0_log.out"
