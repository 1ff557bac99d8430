"""Says where the main thread is, in the words that help a user most."""

from __future__ import annotations

import sys
import sysconfig
import threading
import traceback
from types import FrameType

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


def main_stack() -> list[FrameType]:
    """The main thread's frames, from our outermost one inwards. Any thread may ask."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
    return frames[next((place for place, frame in enumerate(frames) if is_ours(frame)), 0) :]


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("distcollect.")


def describe(stack: list[FrameType]) -> str:
    """Such as "at env.py:7 in step (inside subprocess.py:12 in wait)": the user's last line, and the very last."""
    chosen, innermost = max(reversed(stack), key=_interest), stack[-1]
    return f"at {_line(chosen)}" + ("" if chosen is innermost else f" (inside {_line(innermost)})")


def _interest(frame: FrameType) -> int:
    """The user's own code comes before an installed library's, and that before Python's or ours."""
    path = frame.f_code.co_filename
    if is_ours(frame):
        return 0
    if "/site-packages/" in path or "/dist-packages/" in path:
        return 1
    return 0 if path.startswith(_STANDARD_LIBRARY) else 2


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
