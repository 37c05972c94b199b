"""Identifies this host and the installed build, from the machine and the files themselves."""

import contextlib
import importlib.metadata
import importlib.util
import json
import lzma
import os
import platform
import zipfile
import zlib
from collections.abc import Iterator
from functools import cache
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote, urlsplit

from hw_reports.evidence import Host, Wheel
from hw_spec.errors import InputError
from hw_spec.hashing import canonical_digest, digest
from hw_spec.text import inert
from hw_spec.wire import read_file

_PACKAGES = (
    "hw_adversaries",
    "hw_client",
    "hw_egress",
    "hw_guest",
    "hw_helpers",
    "hw_host",
    "hw_images",
    "hw_probes",
    "hw_reports",
    "hw_spec",
    "hw_supervisor",
    "hw_worker",
)
_WHEEL_MAX_BYTES = 64 << 20
_DISTRIBUTION = "humanwork-sandbox"
_SHARE = f"share/{_DISTRIBUTION}/"
#: What pip and uv add to .dist-info.
_INSTALLERS_OWN = ("INSTALLER", "REQUESTED", "direct_url.json", "uv_build.json", "uv_cache.json")


def host() -> Host:
    machine_id = b""
    with contextlib.suppress(OSError):
        machine_id = Path("/etc/machine-id").read_bytes().strip()
    return Host(
        # Hosts that were cloned from one image often share their machine id.
        id=digest(b"humanwork-sandbox %b %b" % (machine_id, os.fsencode(platform.node()))),
        name=platform.node(),
        kernel=platform.release(),
        machine=platform.machine(),
        lab="humanwork.lab" in Path("/proc/cmdline").read_text().split(),
    )


@cache
def _installed() -> dict[str, str]:
    """The digest of each file, under its name in the wheel. No package is imported."""
    files: dict[str, str] = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        for top in (spec and spec.submodule_search_locations) or ():
            files |= {f"{package}/{name}": digest(path.read_bytes()) for name, path in _walk(Path(top))}
    return files


def _walk(top: Path) -> Iterator[tuple[str, Path]]:
    for folder, folders, names in os.walk(top, followlinks=True):
        folders[:] = set(folders) - {"__pycache__"}
        for path in (Path(folder, name) for name in names):
            yield str(path.relative_to(top)), path


def _beside_the_packages() -> dict[str, Path | None]:
    """Where each file of the wheel's .dist-info and .data is now. None for one that cannot be compared."""
    distribution = importlib.metadata.distribution(_DISTRIBUTION)
    stem = f"{_DISTRIBUTION.replace('-', '_')}-{distribution.version}"
    info: dict[str, Path | None] = {}
    shared = {}
    for file in distribution.files or ():
        if file.parts[0] == f"{stem}.dist-info" and file.name not in _INSTALLERS_OWN:
            info[str(file)] = Path(file.locate())
        elif _SHARE in str(file) and "__pycache__" not in file.parts:
            shared[str(file).partition(_SHARE)[2]] = Path(file.locate())
    rewritten = ["RECORD"]
    if checkout := _installed_from(editable=True):
        # An editable install's copies fall behind the checkout, which is what runs.
        shared = dict(_walk(checkout / "supervisor/deploy"))
        rewritten += ["METADATA", "WHEEL"]
    info |= {f"{stem}.dist-info/{name}": None for name in rewritten}
    return info | {f"{stem}.data/data/{_SHARE}{name}": path for name, path in shared.items()}


def build() -> str:
    return canonical_digest(_installed())


def wheel(path: Path | None) -> Wheel | str:
    """The wheel at `path`, or else the one that pip installed, if it holds exactly the installed files."""
    if not (path := path or _installed_from()):
        return "this is no install from a wheel file"
    shown = inert(str(path))
    try:
        data = read_file(path, _WHEEL_MAX_BYTES)
        with zipfile.ZipFile(BytesIO(data)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > _WHEEL_MAX_BYTES:
                return f"{shown} unpacks to more than {_WHEEL_MAX_BYTES} bytes"
            packed = {entry.filename: digest(archive.read(entry)) for entry in entries}
    except InputError as error:
        return inert(str(error))
    except (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, ValueError, OSError, RuntimeError) as error:
        return f"{shown} is not a wheel: {error}"
    if len(packed) != len(entries):
        return f"{shown} holds two files of one name"
    installed = dict(_installed())
    for name, place in _beside_the_packages().items():
        if place is None:
            packed.pop(name, None)
        else:
            installed[name] = digest(place.read_bytes()) if place.is_file() else "removed"
    if differing := sorted({name for name, _ in packed.items() ^ installed.items()}):
        return f"{shown} is not what is installed: {len(differing)} files differ, such as {inert(differing[0])}"
    return Wheel(name=inert(path.name), hash=digest(data))


def _installed_from(editable: bool = False) -> Path | None:
    """The wheel file, or the checkout of an editable install."""
    direct = json.loads(importlib.metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "{}")
    url = urlsplit(direct.get("url", ""))
    is_wanted = direct.get("dir_info", {}).get("editable") if editable else url.path.endswith(".whl")
    return Path(unquote(url.path)) if url.scheme == "file" and is_wanted else None
