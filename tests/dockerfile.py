"""The Dockerfile's stages, resolved as a builder resolves them."""

import json
import re
import shlex
from dataclasses import dataclass, field, replace

from tests.support import ROOT


@dataclass(frozen=True)
class Step:
    command: str  # of a RUN, with the variables that the Dockerfile sets filled in
    env: dict[str, str]  # ENV and ARG, as it sees them


@dataclass
class Stage:
    image: str  # the one that its first ancestor starts from
    env: dict[str, str] = field(default_factory=dict)
    runs: list[Step] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)  # ENTRYPOINT, VOLUME, ...

    def argv(self, instruction):
        """Fails on the shell form, whose shell would take the signals."""
        return json.loads(self.settings[instruction].rpartition("CMD ")[2])

    def steps(self, text):
        return [step for step in self.runs if text in step.command]


def instructions():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    text = "\n".join(line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    return [line.split(maxsplit=1) for line in text.replace("\\\n", " ").splitlines()]


def stages():
    found, stage = {}, None
    arguments = outer_arguments = {}
    for instruction, text in instructions():
        variables = arguments | (stage.env if stage else {})
        if instruction == "FROM":
            parent, _, name = _expand(text, outer_arguments).split()
            stage = found.get(parent, Stage(parent))
            stage = replace(
                stage, env={**stage.env}, runs=[*stage.runs], settings={**stage.settings}
            )
            found[name], arguments = stage, {}
        elif instruction in ("ARG", "ENV"):
            pairs = (word.split("=", 1) for word in shlex.split(_expand(text, variables)))
            (arguments if instruction == "ARG" else stage.env).update(pairs)
        elif instruction == "RUN":
            stage.runs.append(Step(_expand(text, variables), variables))
        else:
            stage.settings[instruction] = text
    return found


def context():
    """The files and folders that .dockerignore lets into a build."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in lines
    return [line[1:] for line in lines if line.startswith("!")]


def _expand(text, variables):
    return re.sub(r"\$(?:(\w+)|\{(\w+)\})", lambda m: variables.get(m[1] or m[2], m[0]), text)
