"""The `hw-supervisor runtime` commands."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from hw_images import python, sources
from hw_images.budget import DEFAULT_MAX_MIB
from hw_images.jail import Jail
from hw_images.progress import say
from hw_images.store import Store
from hw_spec.config import DEFAULT_CONFIG, Config, SupervisorConfig
from hw_spec.errors import refuse
from hw_spec.limits import MIB
from hw_spec.text import inert
from hw_supervisor import manifests

app = App(
    name="runtime",
    help="Add, list, verify and remove the images that runtimes are made of.",
    default_parameter=Parameter(negative=()),
)

RootOption = Annotated[
    Path | None, Parameter(help="The sandbox root. By default HUMANWORK_SANDBOX_ROOT, or the configuration's.")
]
ConfigOption = Annotated[
    Path | None, Parameter(help="The configuration file. By default /etc/humanwork-sandbox/config.toml, if it exists.")
]
MaxOption = Annotated[int, Parameter(help="The most that the image may hold.", validator=validators.Number(gte=1))]


def _settings(config: Path | None) -> SupervisorConfig | None:
    return Config.load(config or DEFAULT_CONFIG).supervisor if config or DEFAULT_CONFIG.exists() else None


@contextlib.contextmanager
def _store(root: Path | None, config: Path | None) -> Iterator[Store]:
    named = root or os.environ.get("HUMANWORK_SANDBOX_ROOT") or ((settings := _settings(config)) and settings.root)
    if not named:
        raise refuse("--root", "this host has no configuration; name the sandbox root")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the drafts are removed
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield Store(Path(named))
    except BrokenPipeError:
        raise
    except OSError as error:
        advice = "run this as root, or as the root's owner" if isinstance(error, PermissionError) else "nothing changed"
        raise refuse("", f"{error.filename or named}: {error.strerror or error}; {advice}") from None


def _add(store: Store, source: str, unpack: Callable[[Jail], sources.Unpacked], max_mib: int) -> int:
    digest = store.add(source, unpack, max_mib * MIB)
    say(f'To use it, give a runtime in the manifest the line: image = "{digest}"')
    print(digest)
    return 0


@app.command
def add(
    source: str,
    /,
    *,
    root: RootOption = None,
    config: ConfigOption = None,
    auth_file: Path | None = None,
    max_mib: MaxOption = DEFAULT_MAX_MIB,
) -> int:
    """Add an image, and print its digest.

    Args:
        source: A folder or a tar of a root file system, an OCI layout, a `docker save` archive, or docker://IMAGE.
        auth_file: The login for a private registry, such as ~/.docker/config.json.
    """
    with _store(root, config) as store:
        return _add(store, source, partial(sources.unpack, source, auth_file=auth_file), max_mib)


@app.command(name="python")
def add_python(
    *,
    root: RootOption = None,
    config: ConfigOption = None,
    requirements: Path | None = None,
    wheels: Path | None = None,
    max_mib: MaxOption = DEFAULT_MAX_MIB,
) -> int:
    """Add an image of the system's Python that has no shell and no other program, and print its digest.

    Args:
        requirements: A pip requirements file. Each package must have a wheel.
        wheels: Take the wheels from this folder, and use no network.
    """
    if wheels and not requirements:
        raise refuse("--wheels", "says only where packages come from; name them with --requirements")
    with _store(root, config) as store:
        source = python.PYTHON + (f" with {requirements}" if requirements else "")
        return _add(store, source, partial(python.gather, requirements=requirements, wheels=wheels), max_mib)


@app.command(name="list")
def list_images(
    *, root: RootOption = None, config: ConfigOption = None, as_json: Annotated[bool, Parameter("--json")] = False
) -> int:
    """List the images.

    Args:
        as_json: Print JSON.
    """
    with _store(root, config) as store:
        found = [(digest, store.is_in_use(digest), store.note(digest)) for digest in store.digests()]
    if as_json:
        rows = [{"digest": digest, "inUse": used, **(note.to_wire() if note else {})} for digest, used, note in found]
        print(json.dumps(rows, indent=2))
    for digest, used, note in () if as_json else found:
        about = f"{note.size_bytes / MIB:8.1f} MiB  {note.added_at}  {note.source}" if note else ""
        print(inert(f"{digest}  {'in use' if used else 'unused'}  {about}").replace("\n", "\\n"))
    return 0


@app.command
def verify(*digests: str, root: RootOption = None, config: ConfigOption = None) -> int:
    """Hash images again. Exit 1 if one has changed.

    Args:
        digests: Those to hash, or how their digests begin. By default all.
    """
    with _store(root, config) as store:
        has_changed = False
        for digest in list(map(store.find, digests)) or store.digests():
            has_changed |= not (is_intact := store.is_intact(digest))
            print(f"{digest}  {'intact' if is_intact else 'CHANGED: find out why, and add its source again'}")
    return int(has_changed)


@app.command
def remove(digest: str, /, *, root: RootOption = None, config: ConfigOption = None) -> int:
    """Remove an image that no supervisor uses, and that the configured manifest does not name.

    Args:
        digest: Its digest, or how that begins.
    """
    with _store(root, config) as store:
        digest, settings = store.find(digest), _settings(config)
        if settings and Path(settings.root).resolve() == store.root:
            loaded = manifests.load(settings)
            for name in (name for name, runtime in loaded.manifest.runtimes.items() if runtime.image == digest):
                raise refuse(f"runtimes.{name}.image", "this image is in use; take it out first", loaded.source)
        store.remove(digest)
    say(f"removed {digest}")
    return 0
