"""SLURM's commands as shell scripts that print what the manuals say, for what the test cluster cannot show."""

import shlex


class FakeSlurm:
    """Each command records its arguments and prints nothing, until it is told otherwise."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for program in ("sbatch", "srun", "squeue", "sinfo", "scancel", "scontrol"):
            self.runs(program, "")

    def runs(self, program, shell):
        """Make `program` run these lines of shell."""
        path, calls = self.folder / program, shlex.quote(str(self.folder / f"{program}.calls"))
        draft = path.with_suffix(".draft")
        keep = f'for last; do :; done; /bin/cp "$last" {shlex.quote(str(self.folder))}\n' if program == "sbatch" else ""
        draft.write_text(f"#!/bin/sh\nprintf '%s\\n' \"$*\" >>{calls}\n{keep}{shell}\n")
        draft.chmod(0o755)
        draft.replace(path)

    def prints(self, program, text):
        self.runs(program, f"printf '%s\\n' {shlex.quote(text)}")

    def fails(self, program, text):
        self.runs(program, f"printf '%s\\n' {shlex.quote(text)} >&2; exit 1")

    def numbers_jobs(self, suffix=""):
        """Make sbatch print 1, 2, 3 and so on, as with --parsable."""
        calls = shlex.quote(str(self.folder / "sbatch.calls"))
        self.runs("sbatch", f'n=0; while read -r _; do n=$((n + 1)); done <{calls}; echo "$n{suffix}"')

    def calls(self, program):
        """The words of each call so far."""
        path = self.folder / f"{program}.calls"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def scripts(self):
        """A copy of the script of each call of sbatch."""
        return [self.folder / call[-1].rpartition("/")[2] for call in self.calls("sbatch")]


def queue_line(id, state, reason="None", *, host="n/a", left="1:00:00", partitions="main", qos="normal", nodes=1):
    return f"{id}|{state}|{host}|{left}|{nodes}|{partitions}|{qos}|{reason}"
