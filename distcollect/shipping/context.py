"""What another process needs before it can run this one's factories."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import torch

from distcollect.process import devices
from distcollect.process.surroundings import SearchPath
from distcollect.shipping import sent_settings
from distcollect.shipping.module_settings import changed_settings
from distcollect.shipping.registrations import Registration, export_registrations, import_registrations
from distcollect.shipping.script import Script
from distcollect.shipping.settings import LoggingSettings, TorchSettings, WarningFilter


@dataclass(frozen=True, kw_only=True)
class Context:
    """The parts of a process's state that its factories and policies may rely on.

    The environment and the working folder are not among them. A launcher starts the process in those, so that whatever
    SLURM or a job's set-up then changes on the node wins.
    """

    path: SearchPath
    recursion_limit: int
    warning_filters: list[WarningFilter]
    logging: LoggingSettings
    settings: list[sent_settings.SentSetting]
    script: Script
    registrations: list[Registration]
    #: That of the worker whose process this is, for the processes of its envs.
    gpu: torch.device | None
    torch: TorchSettings

    @staticmethod
    def capture() -> Context:
        return Context(
            path=SearchPath.capture(),
            recursion_limit=sys.getrecursionlimit(),
            warning_filters=WarningFilter.capture_all(),
            logging=LoggingSettings.capture(),
            settings=changed_settings(),
            script=Script.capture(),
            registrations=export_registrations(),
            gpu=devices.own_gpu(),
            torch=TorchSettings.capture(),
        )

    def apply(self) -> None:
        devices.use_device(self.gpu)
        self.path.apply()
        sys.setrecursionlimit(max(self.recursion_limit, sys.getrecursionlimit()))
        for each in self.warning_filters:
            each.apply()
        self.logging.apply()
        sent_settings.receive(self.settings)
        self.script.apply()
        sent_settings.turn_switches()  # an error in those imports was only a warning, but that of a setting is not
        import_registrations(self.registrations)
        self.torch.apply()
