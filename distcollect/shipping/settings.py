"""Settings of a process that travel to its workers: torch's numeric ones, logging, and the filters of warnings."""

from __future__ import annotations

import contextlib
import functools
import logging
import pkgutil
import sys
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch

#: Under `torch.backends`. The switches that torch 2.9 added come last, since the older ones set them too.
_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
)


@dataclass(frozen=True, kw_only=True)
class TorchSettings:
    """What changes the numbers that torch computes. Thread counts and the default device belong to each host."""

    default_dtype: torch.dtype
    #: Whether algorithms must be deterministic: 0 is no, 1 is only to warn, and 2 is yes.
    deterministic_mode: int
    matmul_precision: str | None
    backend_flags: dict[str, Any]

    @staticmethod
    def capture() -> TorchSettings:
        precision, flags = None, {}
        # torch refuses to read an older switch once a newer one contradicts it.
        with contextlib.suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
        for path in _BACKEND_FLAGS:
            with contextlib.suppress(AttributeError, RuntimeError):
                flags[path] = getattr(*_flag(path))
        return TorchSettings(
            default_dtype=torch.get_default_dtype(),
            deterministic_mode=torch.get_deterministic_debug_mode(),
            matmul_precision=precision,
            backend_flags=flags,
        )

    def apply(self) -> None:
        own = TorchSettings.capture()
        torch.set_default_dtype(self.default_dtype)
        torch.set_deterministic_debug_mode(self.deterministic_mode)
        if self.matmul_precision is not None and self.matmul_precision != own.matmul_precision:
            torch.set_float32_matmul_precision(self.matmul_precision)
        for path, value in self.backend_flags.items():
            if own.backend_flags.get(path, value) != value:
                setattr(*_flag(path), value)


def _flag(path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, torch.backends), name


@dataclass(frozen=True, kw_only=True)
class LoggingSettings:
    """Which records a process logs. Its handlers stay behind, and the other process writes to its own stderr."""

    #: By logger. The root's name is empty.
    levels: dict[str, int]
    disabled_up_to: int
    #: The lowest level among the root's handlers, or None if it has none.
    handler_level: int | None
    formatter: logging.Formatter | None

    @staticmethod
    def capture() -> LoggingSettings:
        root = logging.getLogger()
        loggers = {"": root} | root.manager.loggerDict
        return LoggingSettings(
            levels={
                name: logger.level
                for name, logger in loggers.items()
                if isinstance(logger, logging.Logger) and (logger.level or logger is root)
            },
            disabled_up_to=root.manager.disable,
            handler_level=min((handler.level for handler in root.handlers), default=None),
            formatter=next((each.formatter for each in root.handlers if _can_travel(each.formatter)), None),
        )

    def apply(self) -> None:
        for name, level in self.levels.items():
            if (logger := logging.getLogger(name)).level != level:
                logger.setLevel(level)
        logging.disable(self.disabled_up_to)
        if self.handler_level is not None:
            handler = logging.StreamHandler()
            handler.setLevel(self.handler_level)
            handler.setFormatter(self.formatter)
            logging.basicConfig(handlers=[handler])
        elif logging.lastResort is not None:  # for a logger whose own handler stayed behind
            logging.lastResort.setLevel(logging.NOTSET)


def _can_travel(formatter: logging.Formatter | None) -> bool:
    """Whether it is a plain one, which needs no field that only a filter of the script's would add."""
    if type(formatter) is not logging.Formatter or vars(formatter).keys() != vars(logging.Formatter()).keys():
        return False
    try:
        formatter.format(logging.LogRecord("", logging.INFO, "", 0, "", None, None))
    except ValueError:
        return False
    return True


@dataclass(frozen=True, kw_only=True)
class WarningFilter:
    """An entry of `warnings.filters`. One that makes a warning an error only shows it in the other process."""

    ignores: bool
    message: str
    category_module: str
    category_name: str
    module: str
    lineno: int

    @staticmethod
    def capture_all() -> list[WarningFilter]:
        return [
            WarningFilter(
                ignores=action == "ignore",
                message=getattr(message, "pattern", ""),
                category_module=category.__module__,
                category_name=category.__qualname__,
                module=module if isinstance(module, str) else getattr(module, "pattern", ""),
                lineno=lineno,
            )
            for action, message, category, module, lineno in reversed(warnings.filters)
            if isinstance(category, type)
        ]

    def apply(self) -> None:
        if self.category_module in sys.modules:  # no library is imported just for its warnings
            with contextlib.suppress(AttributeError, ValueError):  # a class of the script's own
                category = pkgutil.resolve_name(f"{self.category_module}:{self.category_name}")
                action: Literal["ignore", "default"] = "ignore" if self.ignores else "default"
                warnings.filterwarnings(action, self.message, category, self.module, self.lineno)
