"""Lays out a run's status for a terminal."""

from __future__ import annotations

import collections
import statistics
import time
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from distcollect.cli.status_reader import BusySeconds, NodeRow, Reading, ServerRow, TaskCounts
from distcollect.util.errors import printable

_EVENTS_SHOWN = 5
_FEW_NODES = 8
#: A screen of so many columns has room for each node's busy seconds.
_WIDE = 100
_LONGEST_EVENT = 200
#: The learner is the bottleneck if it waits for less than the first share, and the nodes from the second on.
_SELDOM_WAITS, _MOSTLY_WAITS = 0.1, 0.5
_LONG_WITHOUT_BATCH_SECONDS = 10
_COLOURS = {
    **dict.fromkeys(["alive", "finished", "running"], "green"),
    **dict.fromkeys(["silent", "pending", "starting", "building", "warning"], "yellow"),
    **dict.fromkeys(["failed", "lost", "loss"], "red"),
}


def render(reading: Reading, *, width: int, most_nodes: int | None = None) -> RenderableType:
    parts = [_overview(reading), "", *_nodes(reading, most_nodes, is_wide=width >= _WIDE)]
    return Group(*parts, "", _events(reading)) if reading.status.events else Group(*parts)


def render_to_fit(reading: Reading, console: Console) -> RenderableType:
    """With as many nodes as the screen has room for, since what scrolls off it cannot be redrawn."""
    most_nodes = min(len(reading.figures.nodes), console.height)
    while True:
        page = render(reading, width=console.width, most_nodes=most_nodes)
        excess = len(console.render_lines(page)) - console.height
        if excess <= 0 or most_nodes <= 1:
            return page
        most_nodes = max(1, most_nodes - max(1, excess // 2))


def _text(text: str, style: str = "") -> Text:
    """Every string goes through this. rich would read markup in a bare one, and pass escape sequences on."""
    return Text(printable(text), style=style, overflow="fold")


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _overview(reading: Reading) -> Table:
    status, figures = reading.status, reading.figures
    frames = f"{figures.frames:,}"
    if status.total_frames:
        frames += f" of {status.total_frames:,} ({100 * figures.frames // status.total_frames}%)"
    states = collections.Counter(node.state for node in figures.nodes)
    rows = {
        "run": _text(reading.run_dir.name),
        "state": _text(reading.state, f"bold {_COLOURS.get(reading.state, '')}") + _text(_story(reading), "not bold"),
        **_learners(reading),
        **({"tasks": _text(_tasks(figures.tasks))} if figures.tasks else {}),
        "frames": _text(frames),
        "rate": _text(_rate(reading)),
        "lag": _text(f"{figures.policy_lag} version{'' if figures.policy_lag == 1 else 's'} in the latest batch"),
        "returns": _text(_returns(figures.episode_returns)),
        "bottleneck": _text(_bottleneck(reading)),
        "workers": _text(_busy_with([node.busy_seconds for node in figures.nodes])),
        "nodes": _text(", ".join(f"{count} {state}" for state, count in states.most_common())),
    }
    if figures.tasks:  # a recording has one version, and its learner does nothing but wait
        del rows["lag"], rows["bottleneck"]
    if figures.servers:
        rows["servers"] = Text("\n").join(map(_text, _servers(figures.servers)))
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, text in rows.items():
        table.add_row(name, text)
    return table


def _learners(reading: Reading) -> dict[str, Text]:
    if not reading.ranks:
        return {"learner": _text(_process(reading))}
    ranks = list(enumerate(reading.ranks))
    shown = dict(sorted(ranks, key=lambda item: item[1] is not None and item[1].state == "alive")[:_FEW_NODES])
    lines = [
        _text(f"{rank}: its folder cannot be read", "yellow")
        if each is None
        else _text(f"{rank}: ") + _text(each.state, _COLOURS.get(each.state, "")) + _text(f", {_process(each)}")
        for rank, each in sorted(shown.items())
    ]
    more = [_text(f"and {len(ranks) - len(shown)} more")] if len(shown) < len(ranks) else []
    return {"ranks": Text("\n").join(lines + more)}


def _process(reading: Reading) -> str:
    return f"process {reading.status.pid} on {reading.status.host}"


def _tasks(tasks: TaskCounts) -> str:
    text = f"{tasks.finished:,} of {tasks.total:,} finished ({100 * tasks.finished // max(tasks.total, 1)}%)"
    others = {"more in files that are still open": tasks.unsaved, "failed": tasks.failed}
    return ", ".join([text, *(f"{count:,} {what}" for what, count in others.items() if count)])


def _story(reading: Reading) -> str:
    """What follows the name of the state."""
    status, ago = reading.status, _duration(reading.seconds_since_written)
    length = _duration(max(0.0, status.written_at - status.started_at))
    match reading.state:
        case "alive":
            return f" for {length}, as of {ago} ago"
        case "silent":
            return (
                f" for {ago}: the learner was killed, is paused, or cannot write in its folder. "
                "What follows is what it wrote last."
            )
        case "failed":
            return f" {ago} ago, after {length}: {' '.join((status.failure or '').split())}"
        case "stopped":
            early = " before total_frames, and its own output may say why" if status.total_frames else ""
            return f" {ago} ago, after {length}: the script ended the run{early}"
    return f" {ago} ago, after {length}"


def _rate(reading: Reading) -> str:
    if (recent := reading.status.recent) is None:
        return "no batch yet"
    rate = f"{_number(recent.frames_per_second)} frames/s lately, {_number(reading.figures.frames_per_second)} overall"
    if recent.seconds_since_batch >= _LONG_WITHOUT_BATCH_SECONDS:
        rate += f"; no batch for {_duration(recent.seconds_since_batch)}"
    return rate


def _returns(returns: list[float | None]) -> str:
    if not returns:
        return "no episode has ended yet"
    finite = [each for each in returns if each is not None]
    parts = []
    if finite:
        mean, lowest, highest = (_number(each) for each in (statistics.mean(finite), min(finite), max(finite)))
        parts.append(f"mean {mean}, from {lowest} to {highest}")
    if len(finite) < len(returns):
        parts.append(f"{len(returns) - len(finite)} NaN or infinite")
    return f"{', and '.join(parts)}, in the last {len(returns)} episode{'' if len(returns) == 1 else 's'}"


def _bottleneck(reading: Reading) -> str:
    if not reading.status.has_started:
        return "the learner: it has not asked for a batch"
    if (recent := reading.status.recent) is None:
        return "the nodes: they have not delivered the first batch"
    waits = f"waits for batches {recent.wait_share:.0%} of the time"
    if recent.wait_share < _SELDOM_WAITS:
        return f"the learner: it {waits}"
    slow = [server for server in reading.figures.servers or () if server.is_bottleneck]
    servers = f"the policy server on {_place(slow[0])}" if len(slow) == 1 else f"{len(slow)} policy servers"
    if recent.wait_share >= _MOSTLY_WAITS:
        return f"{servers if slow else 'the nodes'}: the learner {waits}"
    return f"{f'the learner and {servers}' if slow else 'both'}: the learner {waits}"


def _place(server: ServerRow) -> str:
    return ("" if server.rank is None else f"rank {server.rank}, ") + f"node {server.node}, {server.device}"


def _servers(servers: list[ServerRow]) -> list[str]:
    """A line for each, or for the lost and the busiest if there are many."""
    shown = sorted(servers, key=lambda server: (server.state == "running", -server.busy_share))[:_FEW_NODES]
    lines = [
        f"{_place(server)}: {server.state}, busy {server.busy_share:.0%}, {_number(server.mean_rows)} rows a call"
        + (f", {server.restarts} restart{'' if server.restarts == 1 else 's'}" if server.restarts else "")
        for server in servers
        if server in shown
    ]
    return lines if len(shown) == len(servers) else [*lines, f"and {len(servers) - len(shown)} that are less busy"]


def _busy_with(nodes: list[BusySeconds]) -> str:
    env, policy, packing = (sum(getattr(each, name) for each in nodes) for name in ("env", "policy", "packing"))
    if (total := env + policy + packing) <= 0:
        return "no batch yet"
    return f"busy {env / total:.0%} with envs, {policy / total:.0%} with the policy, {packing / total:.0%} with packing"


def _busy_seconds(busy: BusySeconds) -> str:
    return "/".join(_duration(each) for each in (busy.env, busy.policy, busy.packing))


def _nodes(reading: Reading, most_nodes: int | None, *, is_wide: bool) -> list[RenderableType]:
    nodes, recent = reading.figures.nodes, reading.status.recent
    rates = dict(enumerate(recent.node_frames_per_second if recent else []))
    troubled_first = sorted(enumerate(nodes), key=lambda item: (item[1].state == "running", -item[1].restarts))
    shown = dict(sorted(troubled_first[:most_nodes]))
    folders = [each.run_dir for each in reading.ranks if each] or [reading.run_dir]
    domains = {node.host.partition(".")[2] for node in nodes if node.host}
    domain = f".{domains.pop()}" if len(domains) == 1 else ""
    log_pattern = _log_pattern(nodes, folders)
    has_reasons = any(node.queue_reason for node in shown.values())

    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for name in ("rank", "node") if reading.ranks else ("node",):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("state", no_wrap=True)
    table.add_column("host (queue reason)" if has_reasons else "host", overflow="fold")
    table.add_column("job", overflow="fold")
    for name in ("left", "frames/s", "restarts"):
        table.add_column(name, justify="right", no_wrap=True)
    if is_wide:
        table.add_column("env/policy/packing", justify="right", no_wrap=True)
    if log_pattern is None:
        table.add_column("log", overflow="fold")
    for place, node in shown.items():
        cells = [
            f"({node.queue_reason})" if node.queue_reason else (node.host or "-").removesuffix(domain),
            node.job_id or "-",
            "-" if node.seconds_left is None else _duration(node.seconds_left),
            _number(rates[place]) if place in rates else "-",
            str(node.restarts),
        ]
        if is_wide:
            cells.append(_busy_seconds(node.busy_seconds))
        if log_pattern is None:
            cells.append(_log_name(node.log, folders) if node.log else "-")
        numbers = (node.rank, node.node) if reading.ranks else (node.node,)
        table.add_row(*map(str, numbers), _text(node.state, _COLOURS.get(node.state, "")), *map(_text, cells))

    notes = [f"{len(nodes) - len(shown)} more nodes are listed without --watch."] if len(shown) < len(nodes) else []
    owners = {f"Logs of rank {rank}": each.run_dir for rank, each in enumerate(reading.ranks) if each}
    for logs, folder in list((owners or {"Logs": reading.run_dir}).items())[:_FEW_NODES]:
        folder = _short_path(folder)
        notes.append(f"{logs} are in {folder}" if log_pattern is None else f"{logs} are {folder / log_pattern}")
    return [table, *(_text(note, "dim") for note in notes)]


def _log_name(log: str, folders: list[Path]) -> str:
    """The learner's host may know the run's folder by another path, so only the folder's name is compared."""
    return min((log.rpartition(f"/{folder.name}/")[2] for folder in folders), key=len)


def _log_pattern(nodes: list[NodeRow], folders: list[Path]) -> str | None:
    """One name for all logs, if they have one form. That leaves the table's width to the hosts."""
    patterns: set[str | None] = set()
    for node in nodes:
        if node.log is None:
            continue
        name = _log_name(node.log, folders)
        if node.job_id and name.startswith(node.job_id):
            patterns.add(f"<job>{name.removeprefix(node.job_id)}")
        else:
            patterns.add(name.replace(str(node.node), "<node>", 1) if len(nodes) > _FEW_NODES else None)
    return patterns.pop() if len(patterns) == 1 else None


def _short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path


def _events(reading: Reading) -> Table:
    events = reading.status.events[-_EVENTS_SHOWN:]
    times = [time.localtime(event.time) for event in events]
    is_today = all(each[:3] == time.localtime()[:3] for each in times)
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for event, when in zip(events, times, strict=True):
        text = " ".join(event.text.split())
        text = text if len(text) <= _LONGEST_EVENT else f"{text[:_LONGEST_EVENT]}..."
        table.add_row(
            time.strftime("%H:%M:%S" if is_today else "%b %d %H:%M", when), _text(text, _COLOURS.get(event.kind, ""))
        )
    return table
