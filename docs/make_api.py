"""Writes docs/api.md from the public signatures, their docstrings and the command's parser: `make docs`."""

import argparse
import inspect
from pathlib import Path

import griffe

import distcollect as dc
from distcollect import cli

PAGE = Path(__file__).with_name("api.md")
COLLECTORS = [
    dc.SyncDataCollector,
    dc.MultiSyncDataCollector,
    dc.MultiaSyncDataCollector,
    dc.DistributedDataCollector,
    dc.DistributedSyncDataCollector,
    dc.RPCDataCollector,
]
#: Which arguments the classes share, from those of the most classes to those of the fewest.
SHARED = {
    "Arguments of every collector": COLLECTORS,
    "Arguments of every collector but `SyncDataCollector`": COLLECTORS[1:],
    "Arguments of the three collectors with nodes": COLLECTORS[3:],
}
INTRODUCTION = """\
# API reference

Everything here is imported from `distcollect`, whose submodules are private. This page is made from the signatures and
docstrings by `make docs`, and `help()` shows the same, with an example for each name. [Concepts](concepts.md) defines
the words.
"""


def one_line(text):
    return " ".join(text.split())


def sections(thing):
    return griffe.Docstring(inspect.getdoc(thing) or "").parse("google", warnings=False)


def prose(thing):
    """The paragraphs of a docstring that come before its sections."""
    return next((each.value for each in sections(thing)[:1] if each.kind.value == "text"), "")


def section(thing, kind):
    """The entries of a docstring's "parameters", "attributes" or "returns", by name."""
    entries = [entry for each in sections(thing) if each.kind.value == kind for entry in each.value]
    return {entry.name.lstrip("*"): one_line(entry.description) for entry in entries}


def table(header, rows):
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def parameters(thing):
    return {name: each for name, each in inspect.signature(thing).parameters.items() if name != "self"}


def default(parameter):
    for name in ("DEFAULT_SLURM_CONF", "DEFAULT_SLURM_CONF_MAIN"):
        if parameter.default is getattr(dc, name):
            return name
    return getattr(parameter.default, "name", None) or repr(parameter.default).replace("'", '"')


def call(name, thing):
    """A signature without its types."""
    words = []
    for each in parameters(thing).values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + ("" if each.default is each.empty else f"={default(each)}"))
    return f"{name}({', '.join(words)})"


def arguments(thing, names):
    descriptions, rows = section(thing, "parameters"), []
    for name in names:
        each = parameters(thing)[name]
        is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        shown = "required" if is_required else "" if each.default is each.empty else f"`{default(each)}`"
        rows.append([f"`{name}`", shown, descriptions[name]])
    return table(["Argument", "Default", "Meaning"], rows)


def members(cls, leave_out=()):
    """A paragraph for each public method and property that has a docstring."""
    for name, member in vars(cls).items():
        if name.startswith("_") or name in leave_out or not getattr(member, "__doc__", None):
            continue
        if isinstance(member, property):
            yield f"**`{name}`** {prose(member)}"
        elif inspect.isfunction(member):
            yield f"**`{call(name, member)}`** {prose(member)}"
            yield "\n".join(f"- `{key}`: {text}" for key, text in section(member, "parameters").items())
            yield table(["Key", "Meaning"], [[f"`{key}`", text] for key, text in section(member, "returns").items()])


def collectors():
    yield "## Collectors"
    yield "Each is made as `Class(create_env_fn, policy=None, *, ...)`, with `frames_per_batch` or `trajs_per_batch`."
    shared = {"create_env_fn"}
    groups = {}
    for title, classes in SHARED.items():
        names = [name for name in parameters(classes[0]) if all(name in parameters(cls) for cls in classes)]
        groups[title] = [name for name in names if name not in shared]
        shared.update(names)
    for cls in COLLECTORS:
        [alias] = [name for name in dc.__all__ if getattr(dc, name) is cls and name != cls.__name__]
        yield f"### {cls.__name__}"
        yield f"{prose(cls)} It is also called `{alias}`."
        yield arguments(cls, [name for name in parameters(cls) if name == "create_env_fn" or name not in shared])
    for title, names in groups.items():
        yield f"### {title}"
        yield arguments(SHARED[title][0], names)
    base = dc.SyncDataCollector.__base__
    yield "### Members of every collector"
    yield f"{prose(base)}\n`len(collector)` is the number of batches in the run, and a `TypeError` if that is unknown."
    yield table(["Attribute", "Meaning"], [[f"`{name}`", text] for name, text in section(base, "attributes").items()])
    yield from members(base)


def described(things):
    for thing in things:
        yield f"### {thing.__name__}"
        yield f"```python\n{call(thing.__name__, thing)}\n```"
        yield prose(thing)
        yield arguments(thing, parameters(thing))
        if thing in (dc.EnvBase, dc.TensorSpec, dc.EpisodeDataset, dc.get_worker_info):
            attributes = section(thing, "attributes") or section(thing, "returns")
            yield table(["Attribute", "Meaning"], [[f"`{name}`", text] for name, text in attributes.items()])
        if thing in (dc.EnvBase, dc.TensorSpec, dc.Evaluator, dc.RunningNorm, dc.RewardScaler):
            yield from members(thing)


def others():
    things = [thing for name in dc.__all__ if callable(thing := getattr(dc, name)) and thing not in COLLECTORS]
    for title, base in (("Envs", dc.EnvBase), ("Specs", dc.TensorSpec), ("Errors", RuntimeError)):
        chosen = [thing for thing in things if isinstance(thing, type) and issubclass(thing, base)]
        things = [thing for thing in things if thing not in chosen]
        yield f"## {title}"
        if base is RuntimeError:
            yield "Both are `RuntimeError`s. Each argument is also an attribute, so that nobody has to parse a message."
        yield from described(sorted(chosen, key=lambda thing: thing is not base))
    yield "## Other names"
    yield from described(things)
    yield "### Default job parameters"
    yield (
        f"`DEFAULT_SLURM_CONF` is `{dc.DEFAULT_SLURM_CONF}`, for the nodes' jobs, and `DEFAULT_SLURM_CONF_MAIN` is\n"
        f"`{dc.DEFAULT_SLURM_CONF_MAIN}`, for the delayed launcher's main job. You may edit either in place."
    )


def commands():
    yield "## The command"
    [subparsers] = [action for action in cli.make_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for name, parser in subparsers.choices.items():
        rows = []
        for action in parser._actions[1:]:
            value = "" if action.nargs == 0 else action.metavar or ("|".join(action.choices) if action.choices else "")
            usage = " ".join([*action.option_strings[:1], value]).strip()
            rows.append([f"`{usage}`", one_line((action.help or "") % vars(action))])
        yield f"### distcollect {name}"
        yield one_line(parser.description)
        yield table(["Argument", "Meaning"], rows)


def render():
    return "\n\n".join(part.strip() for part in (INTRODUCTION, *collectors(), *others(), *commands()) if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
