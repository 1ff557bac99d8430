"""Envs that share a generator in one process draw different numbers, and so must those that get copies of it."""

from __future__ import annotations

import collections
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distcollect.shipping.generators import GeneratorWalk, OwnGenerators

Factory = Callable[[], Any]


def seeding_shared_generators(factories: Sequence[Factory], *, copies: int = 1) -> list[Factory]:
    """These factories, each bound for `copies` processes. One seeds the generators that another process gets too."""
    carried = {
        key: list(GeneratorWalk(each).generators) for key, each in {id(each): each for each in factories}.items()
    }
    holders = collections.Counter(generator for each in factories for generator in carried[id(each)] * copies)
    shared = [[place for place, each in enumerate(carried[id(factory)]) if holders[each] > 1] for factory in factories]
    return [_Seeding(factory, places) if places else factory for factory, places in zip(factories, shared, strict=True)]


@dataclass(frozen=True)
class _Seeding:
    """Seeds some of a factory's generators from the process's own seed, and then calls it."""

    factory: Factory
    #: Where those lie among all that it carries.
    places: list[int]

    def __call__(self) -> Any:
        carried = list(GeneratorWalk(self.factory).generators.values())
        seeded = OwnGenerators([carried[place] for place in self.places], seed=random.getrandbits(64))
        seeded.__enter__()  # for good: these are this process's own copies
        return self.factory()
