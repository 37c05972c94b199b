"""The file tools' work inside the sandbox, so that a part of a large file costs only that part.

The client sends this source to the runtime's python3, and never imports it. It takes a JSON request on stdin. A
refusal is exit status 3, with the reason on stderr.
"""

import codecs
import contextlib
import itertools
import json
import os
import stat
import sys
from collections.abc import Iterator
from typing import IO, Any

_REFUSED = 3
_PIECE = 1 << 16
_EDIT_MAX_BYTES = 16 << 20
_BOMS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_NOT_ENTERED = {".git", ".venv", "__pycache__", "node_modules", "venv"}


class Refused(Exception):
    pass


def _open(path: str) -> tuple[IO[bytes], bytes, str]:
    """The file after its BOM, that BOM, and its encoding."""
    if not stat.S_ISREG(mode := os.stat(path).st_mode):
        raise Refused("It is a folder. Use list_files." if stat.S_ISDIR(mode) else "It is not a regular file.")
    file = open(path, "rb")  # noqa: SIM115
    start = file.read(4096)
    bom = next((bom for bom in _BOMS if start.startswith(bom)), b"")
    if "\0" in start[len(bom) :].decode(encoding := _BOMS.get(bom, "utf-8"), "replace"):
        raise Refused(f"It is binary, with {os.path.getsize(path)} bytes. Use run_python on it.")
    file.seek(len(bom))
    return file, bom, encoding


def read(path: str, line: int, column: int, max_lines: int, max_bytes: int) -> dict[str, Any]:
    """Whole lines, unless the first alone is too long. `next` is where the rest begins."""
    file, bom, encoding = _open(path)
    text = open(file.fileno(), encoding=encoding, errors="backslashreplace", newline="\n", closefd=False)  # noqa: SIM115
    os.lseek(file.fileno(), len(bom), os.SEEK_SET)
    number, room = 1, max_bytes
    kept: list[str] = []
    while number < line and (piece := text.readline(_PIECE)):
        number += piece.endswith("\n")
    skip = column - 1
    while skip and (piece := text.readline(min(skip, _PIECE))):
        skip -= len(piece)
        if piece.endswith("\n"):
            raise Refused(f"Line {line} ends before column {column}. Leave start_column out.")
    rest = None
    while piece := text.readline(max_bytes + 1):
        if len(kept) == max_lines or (kept and _cost(piece) > room):
            rest = [line + len(kept), 1]
            break
        if _cost(piece) > room:
            while _cost(piece) > room:
                piece = piece[: len(piece) * 3 // 4]
            kept, rest = [piece], [line, column + len(piece)]
            break
        kept.append(piece)
        room -= _cost(piece)
    if not kept and (line, column) != (1, 1):
        raise Refused(f"The file ends before that, by line {number}. Give a lower start_line.")
    traits = [f"{encoding} with a BOM"] * bool(bom) + ["CRLF"] * any(each.endswith("\r\n") for each in kept)
    return {"text": "".join(kept), "lines": len(kept), "next": rest, "size": os.path.getsize(path), "traits": traits}


def _cost(text: str) -> int:
    """Its bytes in an answer, where a character that cannot be printed becomes an escape."""
    return len(text.encode()) + 3 * sum(not each.isprintable() and each not in "\t\n" for each in text)


def edit(path: str, old: str, new: str, replace_all: bool) -> dict[str, Any]:
    """Every other byte stays. A line end matches either kind, and new ones follow the place where they land."""
    import re
    import tempfile

    file, bom, encoding = _open(path)
    if len(data := file.read(_EDIT_MAX_BYTES + 1)) > _EDIT_MAX_BYTES:
        raise Refused(f"It is larger than {_EDIT_MAX_BYTES >> 20} MiB. Edit it with run_python.")
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    text = data.decode(encoding, errors)
    pattern = re.compile(r"\r?\n".join(map(re.escape, re.split(r"\r?\n", old))))
    if not (first := pattern.search(text)):
        raise Refused("old_text is not in it. Use read_file, and copy the text exactly, with its indentation.")
    if (count := sum(1 for _ in pattern.finditer(text))) > 1 and not replace_all:
        raise Refused(f"old_text is in it {count} times. Add the lines around one of them, or set replace_all.")
    has_crlf = "\r\n" in text

    def replacement(match: "re.Match[str]") -> str:
        if not (has_crlf and "\n" in new):
            return new
        end = text.find("\n", match.start())
        end = end if end >= 0 else text.rfind("\n")
        return re.sub(r"\r?\n", "\r\n" if text[end - 1 : end] == "\r" else "\n", new)

    real = os.path.realpath(path)
    fd, draft = tempfile.mkstemp(prefix=".hw-", dir=os.path.dirname(real))
    try:
        with open(fd, "wb") as out:
            out.write(bom + pattern.sub(replacement, text).encode(encoding, errors))
        os.chmod(draft, stat.S_IMODE(os.stat(real).st_mode))
        os.rename(draft, real)
    except BaseException:
        os.unlink(draft)
        raise
    return {"count": count, "line": text.count("\n", 0, first.start()) + 1}


def listing(path: str, depth: int, skip: int, max_entries: int, max_bytes: int) -> dict[str, Any]:
    """Each entry is its path and what to say beside it."""
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise Refused("It is not a folder. Use read_file.")
    entries: list[tuple[str, str]] = []
    for entry in itertools.islice(_walk(path, depth), skip, None):
        max_bytes -= len(json.dumps(entry))
        if entries and (len(entries) == max_entries or max_bytes < 0):
            return {"entries": entries, "more": True}
        entries.append(entry)
    return {"entries": entries, "more": False}


def _walk(top: str, depth: int) -> Iterator[tuple[str, str]]:
    """Level by level, so that one large subfolder cannot push the top out of the answer."""
    level = [top]
    for _ in range(depth):
        folders, level = level, []
        for folder in folders:
            with contextlib.suppress(*[OSError] * (folder != top)):
                for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                    path = os.path.normpath(entry.path).encode(errors="surrogateescape").decode(errors="replace")
                    if entry.is_dir(follow_symlinks=False):
                        level += [entry.path] * (entry.name not in _NOT_ENTERED)
                        yield f"{path}/", ""
                    else:
                        yield path, "link" if entry.is_symlink() else str(entry.stat().st_size)


def pack(paths: list[str], max_bytes: int) -> None:
    """Prints a tar of those paths that exist, with no folder's content. Each path's folders must be before it."""
    import tarfile

    folders = {""}
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", encoding="utf-8") as tar:
        for path in paths:
            if os.path.dirname(path) in folders and os.path.lexists(path):
                status = os.lstat(path)
                if (max_bytes := max_bytes - status.st_size * stat.S_ISREG(status.st_mode)) < 0:
                    raise Refused("They are too large for one call.")
                vars(tar)["inodes"].clear()  # or a second hard link would have no content
                tar.add(path, recursive=False)
                folders |= {path} if stat.S_ISDIR(status.st_mode) else set()


def main() -> None:
    actions: dict[str, Any] = {"read": read, "edit": edit, "list": listing, "pack": pack, "nothing": dict}
    try:
        answer = actions[sys.argv[1]](**json.load(sys.stdin.buffer))
    except FileNotFoundError:
        why = "It does not exist. Use list_files to see what does."
    except OSError as error:
        why = f"{error.strerror}. Check the path with list_files, and its mode with run_program."
    except UnicodeError:
        why = "It is not valid text in the encoding that its BOM names. Use run_python on it."
    except Refused as refusal:
        why = str(refusal)
    else:
        sys.stdout.write("" if answer is None else json.dumps(answer))
        return
    print(why, file=sys.stderr)
    sys.exit(_REFUSED)


if __name__ == "__main__":
    main()
