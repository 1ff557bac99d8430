"""A worker's env, which is built anew when its tasks' "env_kwargs" change."""

from __future__ import annotations

import pickle
from typing import Any

from distcollect.data.group import EnvKwargs
from distcollect.data.running_statistics import LOAD_STATISTICS, RunningStatistics, are_equal, shared_out
from distcollect.data.schema import Schema
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.batch import EnvBatch
from distcollect.envs.creator import as_array_env
from distcollect.process import worker_info
from distcollect.process.worker_info import EnvPlace, WorkerInfo
from distcollect.shipping.pickling import load_stored
from distcollect.transport.messages import Call, NodeSpec
from distcollect.util.errors import final
from distcollect.util.seeding import seed_globals


class OwnEnv:
    """Has no `env` until `start`, and perhaps not until its first task."""

    def __init__(self, spec: NodeSpec) -> None:
        self._spec, [own] = spec, spec.workers
        self._place = EnvPlace(own.first_env, size=own.envs)
        self._in_factory = WorkerInfo(node=own.node, worker_id=own.id, world_size=own.world_size, place=self._place)
        self._set_info(self._in_factory)
        self.env: ArrayEnv | None = None
        #: Whether `call_env` has reset or stepped it. Whoever then resets it clears this.
        self.was_disturbed = False
        #: The keyword arguments that it was built with.
        self._kwargs: EnvKwargs | None = None
        #: The calls of `configure_env` by their names, oldest first.
        self._configuration: dict[str, bytes] = {}
        self._statistics_as_built: RunningStatistics = {}
        #: The first recording's schema, and the keyword arguments of its env.
        self._first: tuple[Schema, EnvKwargs | None] | None = None

    def _set_info(self, info: WorkerInfo) -> None:
        #: What `get_worker_info` returns outside the factory.
        self.info = info
        if self._spec.context is not None:
            worker_info.give_to_process(info)

    def load_factory(self) -> Any:
        factory = self._spec.workers[0].factory
        return pickle.loads(factory) if isinstance(factory, bytes) else factory

    def start(self, make_env: Any) -> None:
        """Build the env, unless that takes a task's keyword arguments."""
        if self._spec.has_env_kwargs:
            return
        if self._spec.storage is not None:  # an episode must not depend on which worker ran it
            seed_globals(self._spec.common_seed())
        try:
            self._build(make_env)
        except TypeError:  # a generator's tasks may yet bring what it lacks. If not, the first one raises this again
            if self._spec.has_env_kwargs is not None:
                raise

    def fits(self, kwargs: EnvKwargs | None) -> bool:
        return self.env is not None and kwargs == self._kwargs

    def rebuild_env(self, kwargs: EnvKwargs | None) -> None:
        """`node/call_watch.py` knows this function by its name."""
        self._require_one_env()
        self.close()
        self._kwargs = kwargs
        seed_globals(self._spec.common_seed())
        self._build(self.load_factory(), **(pickle.loads(kwargs.pickled) if kwargs else {}))
        self._require_one_env()
        for pickled in self._configuration.values():
            self._call(*load_stored(pickled))

    def _build(self, make_env: Any, /, **kwargs: Any) -> None:
        with worker_info.given(self._in_factory):
            self.env = as_array_env(make_env(**kwargs))
        self.env.start()
        self._set_info(self._in_factory.at(None) if isinstance(self.env, EnvBatch) else self._in_factory)
        self._statistics_as_built = self.env.running_statistics()

    def _require_one_env(self) -> None:
        if self.env is not None and self.env.rows > 1:
            problem = f'tasks with "env_kwargs" need one env for each worker, but this one has {self.env.rows}'
            raise final(ValueError(f"{problem}: use more workers instead"))

    def indices_read(self) -> tuple[int, ...]:
        return tuple(self._place.indices_read())

    def require_one_schema(self, schema: Schema) -> None:
        """`schema` is that of a recording, since the spaces after a reset count."""
        first, its_kwargs = self._first = self._first or (schema, self._kwargs)
        if its_kwargs != self._kwargs and (difference := first.difference(schema)):
            key, form, other = difference
            raise final(
                ValueError(
                    f'the envs of all "env_kwargs" must give the same keys and shapes, but for {key} that of '
                    f"{its_kwargs} gives {form} and that of {self._kwargs} gives {other}"
                )
            )

    def learned_statistics(self) -> bytes | None:
        """What the env's wrappers have learnt since the factory made them. None if they are absent or frozen."""
        assert self.env is not None
        as_built = self._statistics_as_built
        if not as_built or are_equal(present := self.env.running_statistics(), as_built):
            return None
        if self._spec.options.is_evaluation or self._kwargs is not None:
            harm = (
                "the policy would be scored with other statistics than it was trained with"
                if self._spec.options.is_evaluation
                else 'they would start again whenever "env_kwargs" change'
            )
            raise final(
                ValueError(
                    f"the env has a normalising wrapper that is still learning (it keeps {' and '.join(present)}), so "
                    f"{harm}. Use distcollect's RunningNorm in the policy instead, or give the wrapper its statistics "
                    "and freeze it in the factory, as with update_running_mean = False"
                )
            )
        return pickle.dumps(present)

    def answer(self, call: Call) -> list[Any]:
        """Each env's result. Later envs get a call that lasts too."""
        name, args, kwargs = load_stored(call.pickled)
        results = [] if self.env is None else self._call(name, args, kwargs)
        if call.lasts and name != LOAD_STATISTICS:
            self._configuration.pop(call.name, None)
            self._configuration[call.name] = call.pickled
        return results

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        assert self.env is not None
        if name != LOAD_STATISTICS:
            self.was_disturbed |= name in ("reset", "step", "rollout")
            return self.env.call(name, *args, **kwargs)
        [own] = shared_out(pickle.loads(args[0]), like=[self._statistics_as_built])
        self.env.load_running_statistics(own)
        return []

    def close(self) -> None:
        env, self.env = self.env, None
        try:
            if env is not None:
                env.close()
        finally:
            self._place.scratch.remove()
