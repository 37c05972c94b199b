"""Turns each kind of source into a folder of files, and the environment that the image asks for."""

import json
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hw_images import budget
from hw_images.budget import Budget
from hw_images.copying import Copy
from hw_images.jail import INSIDE, Jail
from hw_spec.errors import refuse
from hw_spec.text import quoted

_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())
_TRANSPORTS = re.compile(r"(oci|oci-archive|docker-archive):([^:]+)(:.+)?")
#: As Docker has it, a registry on this host may speak plain HTTP.
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?/")
#: Without docker://, a reference needs a tag or a digest, so that a mistyped path is never looked up anywhere.
_REFERENCE = re.compile(r"[a-z0-9\[][\w.:/\[\]-]*(:\w[\w.-]*|@sha256:[0-9a-f]{64})")
#: A line of `tar --list --verbose`: the mode, the owner, the size, the date, the time and the name.
_LISTED = re.compile(rb"\S+ \S+ +([0-9]+)(?:, *[0-9]+)? +\S+ +\S+ +(?:\./)?(.*)")
_JSON_MAX_BYTES = 4 << 20
#: Lets a user who is not root read, and later delete, whatever was unpacked.
_OPEN_UP = ("chmod", "-R", "u+rwX", "rootfs")


@dataclass(frozen=True)
class Unpacked:
    folder: Path
    env: dict[str, str] = field(default_factory=dict)


def unpack(source: str, jail: Jail, auth_file: Path | None) -> Unpacked:
    named = _TRANSPORTS.fullmatch(source)
    path, tag = (Path(named[2]), named[3] or "") if named else (Path(source), "")
    if (path / "oci-layout").is_file() and (path / "index.json").is_file():
        Copy("reading the layout", jail.folder / "source", jail.max_bytes).tree(path.resolve())
        jail.give(jail.folder / "source")
        return _from_image(f"oci:source{tag}", jail)
    if path.is_dir() and not named:
        return Unpacked(path.resolve())
    if path.is_file():
        return _from_archive(path, named[1] if named else None, tag, jail)
    if named or not (source.startswith("docker://") or _REFERENCE.fullmatch(source)):
        advice = "name a folder, a tar, an OCI layout, or an image in a registry, as in docker://python:3.12-slim"
        raise refuse("", f"there is no such file or image as {quoted(str(path))}; {advice}")
    reference, options = source.removeprefix("docker://"), []
    if _LOOPBACK.match(reference):
        options.append("--src-tls-verify=false")
    if auth_file:
        Copy("reading the registry's login", jail.folder, jail.max_bytes).file(auth_file, "/auth.json")
        options += ["--src-authfile", "auth.json"]
    return _from_image(f"docker://{reference}", jail, options, online=True)


def _from_archive(path: Path, transport: str | None, tag: str, jail: Jail) -> Unpacked:
    Copy("reading the archive", jail.folder, jail.max_bytes).file(path, "/source")
    names = _measure("source", jail, size := Budget(jail.max_bytes))
    is_docker_save = b"manifest.json" in names and not names & {b"usr/", b"bin/", b"bin"}
    if transport := transport or ("docker-archive" if is_docker_save else "oci-archive" * (b"oci-layout" in names)):
        if transport == "docker-archive":
            return _from_image(f"docker-archive:source{tag}", jail)
        # skopeo would unpack it too, but tries to give the files their owners.
        _extract("layout", jail)
        return _from_image(f"oci:layout{tag}", jail)
    budget.require_room(jail.folder.parent, 2 * size.size_bytes)
    _extract("rootfs", jail)
    jail.run("opening the files", _OPEN_UP)
    return Unpacked(jail.folder / "rootfs")


def _extract(folder: str, jail: Jail) -> None:
    """No user but root can make a device, and tar would fail on one."""
    (jail.folder / folder).mkdir()
    jail.give(jail.folder / folder)
    options = ["--no-same-owner", "--same-permissions", "--delay-directory-restore", "--warning=no-timestamp"]
    options += ["--anchored", "--no-wildcards", "--exclude-from=devices"]
    jail.run("unpacking", ["tar", "--extract", "--file=source", f"--directory={folder}", *options])


def _measure(archive: str, jail: Jail, size: Budget) -> set[bytes]:
    """Refuses a bomb by its headers, before it is unpacked. Returns the names at its top, and lists its devices."""
    names: set[bytes] = set()
    devices: list[bytes] = []

    def count(line: bytes) -> None:
        if not (listed := _LISTED.fullmatch(line)):
            return
        size.take(int(listed[1]) if line[:1] not in b"bc" else 0)
        if line[:1] in b"bc":
            devices.extend((listed[2], b"./" + listed[2]))
        elif b"/" not in (name := listed[2].partition(b" -> ")[0])[:-1]:
            names.add(name)

    jail.run("measuring", ["tar", "--list", "--verbose", "--numeric-owner", f"--file={archive}"], on_line=count)
    if archive == "source":
        with open(jail.folder / "devices", "xb") as file:
            file.write(b"".join(name + b"\n" for name in devices))
    return names


def _from_image(reference: str, jail: Jail, options: list[str] | None = None, online: bool = False) -> Unpacked:
    """skopeo checks each blob against its digest. Layers become gzip, since umoci reads no zstd."""
    copy = ["skopeo", "--insecure-policy", "copy", "--remove-signatures", "--dest-compress-format=gzip"]
    jail.run("fetching the image", [*copy, *(options or ()), reference, "oci:image:it"], online)
    manifest, config = (_inspect(jail, *how) for how in (["--raw"], ["--raw", "--config"]))
    try:
        layers = [re.sub("^sha256:", "image/blobs/sha256/", layer["digest"]) for layer in manifest["layers"]]
        env = dict(each.partition("=")[::2] for each in (config.get("config") or {}).get("Env") or ())
        platform_is = config.get("os") or "linux", config.get("architecture") or _ARCHITECTURE
    except (AttributeError, KeyError, TypeError):
        raise refuse("", "its manifest or its configuration is not that of a container image") from None
    if platform_is != ("linux", _ARCHITECTURE):
        its = quoted("/".join(map(str, platform_is)))
        raise refuse("", f"the image is for {its}; use one that was built for linux/{_ARCHITECTURE}")
    size = Budget(jail.max_bytes)
    for layer in layers:
        _measure(layer, jail, size)
    budget.require_room(jail.folder.parent, 2 * size.size_bytes)
    jail.run("unpacking", ["umoci", "raw", "unpack", "--rootless", "--image", "image:it", f"{INSIDE}/rootfs"])
    jail.run("opening the files", _OPEN_UP)
    return Unpacked(jail.folder / "rootfs", env)


def _inspect(jail: Jail, *options: str) -> Any:
    """We never open what the tools wrote by its name, since it could be a link to a file of the host."""
    jail.run("inspecting", ["sh", "-c", 'skopeo inspect "$@" oci:image:it >inspected', "sh", *options])
    with open(os.open(jail.folder / "inspected", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        try:
            return json.loads(file.read(_JSON_MAX_BYTES))
        except (ValueError, RecursionError):
            raise refuse("", "its manifest or its configuration is not JSON of at most 4 MiB") from None
