"""The exceptions that distcollect adds to Python's own."""


class WorkerError(RuntimeError):
    """User code raised in a worker, or a node was lost more often than `max_restarts` allows."""


class LaunchError(RuntimeError):
    """A node could not be started, or never reached the learner."""


def summary(error: Exception) -> str:
    """An error in at most two lines: what happened, without a traceback, and where the log is."""
    text, found, rest = str(error).partition("\nLog: ")
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__]
    head, traceback, _ = lines[0].partition("Traceback (most recent call last):")
    what = f"{head}{lines[-1]}" if traceback else " ".join(lines)
    return f"{what}\nLog: {rest.splitlines()[0]}" if found else what
