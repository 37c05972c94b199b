"""Gathers an image from the system's Python: the interpreter, its library and what those load. It has no shell."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from hw_images.copying import Copy
from hw_images.jail import INSIDE, Jail
from hw_images.progress import Step
from hw_images.sources import Unpacked
from hw_spec.errors import refuse
from hw_spec.names import is_shell
from hw_spec.wire import read_file

PYTHON = "/usr/bin/python3"
_ASK = """
import json, site, ssl, sysconfig
roots = ssl.get_default_verify_paths()
print(json.dumps([sysconfig.get_path("stdlib"), site.getsitepackages()[0], roots.openssl_cafile, roots.openssl_capath]))
"""
_NOT_OF_THE_LIBRARY = shutil.ignore_patterns("config-*", "test", "idlelib", "site-packages", "sitecustomize.*")
_TLS_ROOTS = "/etc/ssl/certs/ca-certificates.crt"
_DATA = (
    *(_TLS_ROOTS, "/etc/mime.types", "/etc/os-release", "/etc/protocols", "/etc/services"),
    *("/usr/lib/locale/C.utf8", "/usr/share/zoneinfo"),
)
#: What a manylinux wheel may expect of the system, and the names that glibc loads by itself.
_FOR_WHEELS = (
    *("libanl.so.1", "libdl.so.2", "libgcc_s.so.1", "libm.so.6", "libmvec.so.1", "libnsl.so.1", "libpthread.so.0"),
    *("libresolv.so.2", "librt.so.1", "libstdc++.so.6", "libutil.so.1", "libz.so.1"),
)


def gather(jail: Jail, requirements: Path | None, wheels: Path | None) -> Unpacked:
    if not os.path.exists(PYTHON):
        raise refuse("", f"the image is made of {PYTHON}; install it, as with apt-get install python3")
    library, packages, roots_file, roots_folder = json.loads(subprocess.check_output([PYTHON, "-I", "-c", _ASK]))
    tree = jail.folder.with_name("gathered")  # where no tool can write
    if requirements:
        _install(jail, requirements, wheels)
        Copy("taking the packages", tree, jail.max_bytes, re.compile(f"{packages}/bin")).tree(
            jail.folder / "site", packages
        )
    Step(f"gathering {PYTHON}")
    shutil.copytree(library, f"{tree}{library}", symlinks=True, ignore=_NOT_OF_THE_LIBRARY, dirs_exist_ok=True)
    interpreter = os.path.realpath(PYTHON)
    loaded = set(_libraries([interpreter, *map(str, Path(library).glob("lib-dynload/*.so"))]))
    beside_libc = next(os.path.dirname(path) for path in loaded if "/libc.so" in path)
    for path in {interpreter, *loaded, *(f"{beside_libc}/{name}" for name in _FOR_WHEELS), *_DATA}:
        _bring(path, tree)
    links = {
        PYTHON: interpreter,
        "/usr/bin/python": interpreter,
        roots_file: _TLS_ROOTS,
        roots_folder: "/etc/ssl/certs",
    }
    for place, target in links.items():
        if not os.path.lexists(link := _place(place, tree)):
            link.symlink_to(target)
    for file in tree.rglob("*"):
        if is_shell(file.name) and not file.is_symlink() and file.is_file() and file.stat().st_mode & 0o111:
            raise refuse("--requirements", f"a package brings the shell /{file.relative_to(tree)}; leave it out")
    return Unpacked(tree)


def _install(jail: Jail, requirements: Path, wheels: Path | None) -> None:
    """Only wheels, so that no package's code runs. pip reads a file with a BOM or CRLF by itself."""
    (jail.folder / "requirements.txt").write_bytes(read_file(requirements))
    options = ["--only-binary=:all:", "--no-input", "--no-cache-dir", "--disable-pip-version-check", "--target=site"]
    if wheels:
        Copy("reading the wheels", jail.folder / "wheels", jail.max_bytes).tree(wheels.resolve())
        options += ["--no-index", "--find-links=wheels"]
    (jail.folder / "site").mkdir()
    jail.give(jail.folder)
    jail.run("preparing pip", [PYTHON, "-m", "venv", "venv"])
    pip = [f"{INSIDE}/venv/bin/pip", "install", *options, "--requirement=requirements.txt"]
    jail.run("installing the requirements", pip, online=not wheels)


def _libraries(programs: Iterable[str]) -> Iterator[str]:
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True, env={"PATH": os.defpath}).stdout
    yield from re.findall(r"(/\S+) \(0x", listed)


def _bring(path: str, tree: Path) -> None:
    if os.path.isdir(path):
        shutil.copytree(path, _place(path, tree), symlinks=True, ignore=shutil.ignore_patterns("posix", "right"))
    elif os.path.isfile(path):
        shutil.copy2(path, _place(path, tree))


def _place(path: str, tree: Path) -> Path:
    """Its place in the image. Where the host's /lib is a link into /usr, so is the image's."""
    top = "/" + path.split("/")[1]
    if os.path.islink(top):
        tree.mkdir(exist_ok=True)
        if not os.path.lexists(f"{tree}{top}"):
            os.symlink(os.readlink(top), f"{tree}{top}")
        path = os.path.realpath(top) + path.removeprefix(top)
    (place := Path(f"{tree}{path}")).parent.mkdir(parents=True, exist_ok=True)
    return place
