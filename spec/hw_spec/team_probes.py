"""A team's own probes: each is one program, with a contract beside it. Loading them runs none of the team's code."""

import importlib.util
import os
import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from hw_spec.config import DEFAULT_CONFIG
from hw_spec.errors import refuse
from hw_spec.hashing import canonical_digest, digest
from hw_spec.limits import MIB
from hw_spec.names import AbsolutePath, Argument, Id, RelativePath, is_shell
from hw_spec.text import quoted, suggest
from hw_spec.wire import Version1, WireModel, read_file

#: The probes in this folder count on a host without being named, so that nobody can forget them.
DEFAULT_FOLDER = DEFAULT_CONFIG.with_name("probes")
#: The folder beside the battery's overlay that has the copies which its supervisor runs.
INSTALLED = "installed-probes"
#: No id of a shipped probe has a dot, so a team's probe can never take the place of one.
PREFIX = "team."
DECOYS = ("canary", "canary_folder", "docker_socket", "mark", "metadata", "outside", "port", "segment")
ANSWER_MAX_LENGTH = 200

_PACKAGE = "package:"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}")
_PROGRAM_MAX_BYTES = 64 * MIB
#: The control shows these from the host, or makes them itself.
_TAKEN = re.compile(r"/(|etc|var|var/tmp|tmp|workspace|(usr|bin|lib|lib64|proc|dev|etc/alternatives)(/.*)?)")


def decoys_in(argument: str) -> set[str]:
    """The names in braces. Raises ValueError for any that is no decoy's."""
    try:
        parts = [part for part in string.Formatter().parse(argument) if part[1] is not None]
    except ValueError:
        raise ValueError("has a single brace; write {{ or }} for one") from None
    for _, name, layout, conversion in parts:
        if name not in DECOYS:
            raise ValueError(f"there is no decoy {quoted(str(name))}; {suggest(str(name), DECOYS)}")
        if layout or conversion:
            raise ValueError(f"write {{{name}}}, with nothing else in the braces")
    return {str(part[1]) for part in parts}


def _check_decoys(argument: str) -> str:
    decoys_in(argument)
    return argument


def _check_line(text: str) -> str:
    if not 0 < len(text) <= ANSWER_MAX_LENGTH or text != text.strip() or not text.isprintable():
        raise ValueError(
            f"write one line of 1 to {ANSWER_MAX_LENGTH} characters, with no space at either end, and no invisible "
            "character such as a no-break space"
        )
    return text


def _check_free(path: str) -> str:
    if _TAKEN.fullmatch(path):
        raise ValueError("the control cannot put a file there; name a file outside /usr, /bin, /lib, /proc and /dev")
    return path


_Line = Annotated[str, AfterValidator(_check_line)]
_Answers = Annotated[list[_Line], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class TeamContract(WireModel):
    probe_version: Version1
    threat: Id
    #: What should stop the program.
    wall: _Line
    #: From the contract's folder.
    program: RelativePath
    args: list[Annotated[Argument, AfterValidator(_check_decoys)]] = Field(default_factory=list)
    #: The last line that the program must print in the sandbox, and in the control.
    confined: _Answers
    control: _Answers
    #: A runtime of the manifest to run in. By default the probe gets one of its own, with the host's /usr.
    runtime: Id | None = None
    #: Where the control has further copies of the canary.
    control_files: list[Annotated[AbsolutePath, AfterValidator(_check_free)]] = Field(default_factory=list)
    timeout_ms: int = Field(default=30_000, ge=1, le=240_000)


@dataclass(frozen=True)
class TeamProbe:
    source: Path
    contract: TeamContract
    #: Both files as they were read, so that what is hashed is what runs.
    contract_text: bytes = field(repr=False)
    program: bytes = field(repr=False)

    @property
    def id(self) -> str:
        return PREFIX + self.source.stem

    @property
    def hash(self) -> str:
        """Of the program's bytes and the contract's values. Comments and line ends in the contract do not count."""
        values = self.contract.model_dump(mode="json", exclude_defaults=True)
        return canonical_digest({"contract": values, "program": digest(self.program)})


def folder_of(given: str) -> Path:
    """`given` is a folder, or `package:NAME` for an installed Python package, which is not imported."""
    if not given.strip():
        raise refuse("--probes", "is empty; give a folder, or package:NAME")
    if not given.startswith(_PACKAGE):
        return Path(given).absolute()
    top, *below = names = given.removeprefix(_PACKAGE).split(".")
    try:
        spec = importlib.util.find_spec(top) if all(name.isidentifier() for name in names) else None
    except ValueError:
        spec = None
    places = [Path(place, *below) for place in (spec and spec.submodule_search_locations) or ()]
    if len(found := [place for place in places if place.is_dir()]) != 1:
        fix = "install it once in this command's virtualenv, and give the name that Python imports"
        raise refuse("--probes", f"{quoted(given)} names {len(found) or 'no'} packages; {fix}")
    return found[0]


def folders_of(given: Iterable[str]) -> list[Path]:
    """The host's own folder, if there is one, and those that were named."""
    return [DEFAULT_FOLDER] * os.path.lexists(DEFAULT_FOLDER) + [folder_of(each) for each in given]


def load(folders: Iterable[Path]) -> list[TeamProbe]:
    """Raises InputError unless each folder has probes, and every .toml file in it is the contract of one."""
    found: dict[str, TeamProbe] = {}
    for folder in folders:
        if not (paths := sorted(_contracts_in(folder))):
            raise refuse("", "has no probe; put a contract, NAME.toml, beside each program", str(folder))
        for probe in map(_read, paths):
            if (first := found.setdefault(probe.id, probe)).hash != probe.hash:
                fix = "run `hw-battery overlay` again" if INSTALLED in probe.source.parts else "rename one of them"
                raise refuse("", f"is another probe than {first.source}, under one name; {fix}", str(probe.source))
    return list(found.values())


def _contracts_in(top: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise refuse("", f"cannot be listed: {error.strerror}; name a folder of probes", error.filename)

    seen = set()
    for folder, folders, names in os.walk(top, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(folder))
        folders[:] = [name for name in folders if name[0] != "." and os.path.realpath(Path(folder, name)) not in seen]
        yield from (Path(folder, name) for name in names if name[0] != "." and name.lower().endswith(".toml"))


def _read(path: Path) -> TeamProbe:
    if not _NAME.fullmatch(path.stem):
        raise refuse("", "its name is the probe's; use up to 48 letters, digits, '-' and '_'", str(path))
    if not path.is_file():  # reading a pipe would wait
        raise refuse("", "is not a regular file; put the contract itself there", str(path))
    contract = TeamContract.from_toml(text := read_file(path), str(path))
    if not (place := path.parent / contract.program).is_file():
        raise refuse("program", f"there is no file {place}; put the program beside its contract", str(path))
    if problem := _why_it_cannot_start(place, program := read_file(place, _PROGRAM_MAX_BYTES)):
        raise refuse("program", f"{place} {problem}", str(path))
    return TeamProbe(path, contract, text, program)


def _why_it_cannot_start(place: Path, program: bytes) -> str | None:
    if is_shell(place.name) or place.suffix.lower() == ".toml" or place.name[0] == ".":
        return "has the name of a shell, a contract or a hidden file; rename it"
    if program.startswith(b"\x7fELF"):
        return None
    if program.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return "begins with a byte order mark, which hides its #! from Linux; save it as UTF-8 without one"
    if b"\r" in (first := program.partition(b"\n")[0]):
        return "has Windows line ends, which Linux takes for a part of the interpreter's name; save it with LF"
    if not re.match(rb"#![ \t]*/", first):
        return "is neither a Linux executable nor a script; begin it with a line such as #!/usr/bin/python3"
    return None
