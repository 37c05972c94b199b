"""Decides which programs an operation may launch. The client's gate and the supervisor both use it."""

from collections.abc import Sequence
from dataclasses import dataclass

from hw_spec.errors import refuse
from hw_spec.manifest import Runtime
from hw_spec.names import is_shell
from hw_spec.text import quoted, suggest
from hw_spec.tree import FOLDER_PATH


@dataclass(frozen=True)
class Allowlist:
    """The programs that one operation may launch."""

    #: None for an operation that launches no program.
    runtime: Runtime | None
    #: The names, as the manifest or the dispatch spells them.
    programs: list[str]
    #: Every absolute path that one of those names may stand for.
    paths: frozenset[str]
    #: Whether any file in the run's lasting folder may be launched too.
    has_whole_folder: bool = False

    def require(self, program: str) -> None:
        """Raises InputError on the field `args.argv` unless `program` may be launched."""
        if self.paths & _paths(self.runtime, [program]) or (self.has_whole_folder and is_in_folder(program)):
            return
        if is_shell(program) or " " in program:
            advice = 'there is no raw shell, so send each word on its own, as in ["python3", "-c", "print(42)"]'
        elif self.has_whole_folder:
            advice = f"name a file in {FOLDER_PATH} with a slash, as in './a.out', or {suggest('', self.programs)}"
        elif program.startswith("/workspace/") or program.find("/") > 0:
            advice = (
                "a run's own file can be launched only with persistent=True, in a runtime with workspacePrograms, and "
                f"if executableAllowlist does not leave it out; otherwise {suggest('', self.programs)}"
            )
        else:
            advice = suggest("", self.programs)
        raise refuse("args.argv", f"{quoted(program)} is not on the executable allowlist; {advice}")


def narrow(runtime: Runtime | None, narrowed: Sequence[str] | None, persistent: bool | None = False) -> Allowlist:
    """Returns the runtime's programs, cut down to those that the dispatch names in `executableAllowlist`, if any.

    Raises InputError on that field if it names a program that the runtime does not offer.
    """
    offered = runtime.programs if runtime else []
    offers_folder = bool(persistent and runtime and runtime.workspace_programs)
    offered_paths = _paths(runtime, offered) | {name for name in narrowed or () if offers_folder and is_in_folder(name)}
    for name in narrowed or ():
        if not _paths(runtime, [name]) & offered_paths:
            message = f"it can only narrow the manifest's list, which lacks {quoted(name)}; {suggest(name, offered)}"
            raise refuse("executableAllowlist", message)
    programs = list(offered if narrowed is None else narrowed)
    return Allowlist(runtime, programs, _paths(runtime, programs) & offered_paths, offers_folder and narrowed is None)


def is_in_folder(program: str) -> bool:
    """Whether this normalised path names a program in a lasting folder. A shell is never one."""
    return program.startswith(f"{FOLDER_PATH}/") and not is_shell(program)


def _paths(runtime: Runtime | None, programs: list[str]) -> frozenset[str]:
    return frozenset(runtime.places(programs) if runtime else ())
