"""Which tensors a policy has, and under which names a push may give them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from distcollect.data.weights import Form

T = TypeVar("T")
_MOST_NAMES_SHOWN = 8


def uncompiled(name: str) -> str:
    """A tensor's name without what `torch.compile` puts into it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    """A policy's parameters and buffers. One that several modules share is listed once, under its first name."""

    forms: Mapping[str, Form]
    #: The tensor that each other name stands for. The keys are `uncompiled`.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: The tensors that a strict push may leave out, since state dicts do.
    optional: frozenset[str] = frozenset()
    #: The entries of the policy's state dict that are not weights, such as a module's extra state. Also `uncompiled`.
    ignored: frozenset[str] = frozenset()

    def find(self, name: str) -> str | None:
        """The policy's own name for the tensor, if it has it."""
        if name in self.forms:
            return name
        return self.aliases.get(uncompiled(name)) if isinstance(name, str) else None

    def rename(self, given: Mapping[str, T]) -> dict[str, T]:
        """`given` under the policy's own names, less what is ignored. Of two for one tensor, the later counts."""
        found = ((self.find(name), name, value) for name, value in given.items())
        return {own or name: value for own, name, value in found if own or uncompiled(str(name)) not in self.ignored}

    def require_fit(
        self, given: Mapping[str, Form | None], *, required: Collection[str] = (), allow_unknown: bool = False
    ) -> None:
        """Raise a `ValueError` unless these entries fit, once they are renamed. None stands for a non-tensor."""
        missing = [name for name in required if name not in given]
        unknown = [] if allow_unknown else [name for name in given if name not in self.forms]
        if missing or unknown:
            advice = "" if unknown else " (a push of only some tensors needs strict=False)"
            raise _misfit(f"missing {some_names(missing)}, unknown {some_names(unknown)}{advice}")
        for name, form in given.items():
            own = self.forms.get(name, form)
            if form is None or own is None:
                if own is not None:
                    raise _misfit(f"{name!r} is not a tensor")
            elif form.shape != own.shape:
                raise _misfit(f"{name!r} has shape {list(form.shape)}, not {list(own.shape)}")
            elif form.kind != own.kind:
                raise _misfit(f"{name!r} is {form.kind}, not {own.kind}")


def some_names(names: Collection[str]) -> str:
    shown, rest = sorted(names, key=str)[:_MOST_NAMES_SHOWN], len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else str(shown)


def _misfit(reason: str) -> ValueError:
    return ValueError(f"the weights do not fit the policy: {reason}")


@dataclass(frozen=True, kw_only=True)
class BuiltPolicy:
    """What `policy_factory` made on one worker."""

    catalogue: Catalogue
    #: A hash of each tensor's values.
    digests: Mapping[str, bytes]
