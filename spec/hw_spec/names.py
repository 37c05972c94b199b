"""Ids and paths. None of them can name anything outside the place it is meant for."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

PATH_MAX_BYTES = 1024
_NAME_MAX_BYTES = 255
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_NOT_IN_PATHS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def _check_id(value: str) -> str:
    if not _ID.fullmatch(value) or ".." in value:
        raise ValueError("use 1 to 128 letters, digits, '-', '_' and single dots, beginning with a letter or a digit")
    return value


def check_relative_path(path: str) -> str:
    """Accepts one spelling of a path below a folder, so that equal files have equal names."""
    if _NOT_IN_PATHS.search(path):
        raise ValueError("a path must be UTF-8 text without control characters")
    if len(path.encode()) > PATH_MAX_BYTES:
        raise ValueError(f"a path may have at most {PATH_MAX_BYTES} bytes")
    for name in path.split("/"):
        if name in ("", ".", ".."):
            raise ValueError("use a relative path such as 'data/in.csv', with no empty, '.' or '..' part")
        if len(name.encode()) > _NAME_MAX_BYTES:
            raise ValueError(f"each part of a path may have at most {_NAME_MAX_BYTES} bytes")
    return path


def _check_absolute_path(path: str) -> str:
    if not path.startswith("/") or (path != "/" and {"", ".", ".."} & set(path[1:].split("/"))):
        raise ValueError("use an absolute path with no '.' or '..' part and no '/' at the end")
    if path != "/":
        check_relative_path(path[1:])
    return path


def _check_program(name: str) -> str:
    return _check_absolute_path(name) if "/" in name else check_relative_path(name)


def _check_argument(text: str) -> str:
    if "\0" in text:
        raise ValueError("a program cannot be given a NUL character; send such data on stdin")
    return text


Id = Annotated[str, AfterValidator(_check_id)]
RelativePath = Annotated[str, AfterValidator(check_relative_path)]
AbsolutePath = Annotated[str, AfterValidator(_check_absolute_path)]
#: A bare name, found on the runtime's `path`, or an absolute path.
Program = Annotated[str, AfterValidator(_check_program)]
#: A length bound also makes pydantic refuse lone surrogates, which have no UTF-8 form.
Argument = Annotated[str, Field(max_length=1 << 20), AfterValidator(_check_argument)]
EnvName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]

#: A shell can be a runtime's helper, never one of its programs.
SHELLS = frozenset(
    {"ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "pwsh", "rbash", "sh", "tcsh", "zsh"}
)


def is_shell(program: str) -> bool:
    return program.rpartition("/")[2] in SHELLS
