"""torch.distributed's groups and its RPC agent, made without a default group, and the user's own group."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from distcollect.compat import private_api

_distributed: Any = dist  # its type stubs leave out what is used here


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


def timeout_of(group: Any) -> timedelta:
    """How long a collective call may wait in the user's group."""
    with private_api("torch", "process_group"):
        backends = map(group._get_backend, group._device_types)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each.
        timeouts: list[timedelta] = [getattr(each, "wrapped_pg", each).options._timeout for each in backends]
        return min(timeouts)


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
