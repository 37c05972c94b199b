"""The configuration, the manifest, the token and the keys. A file that is there already is left as it is."""

import os
import pwd
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tomlkit

from hw_host import release, units
from hw_host.changes import Changes, Step, delete
from hw_host.programs import ours, run
from hw_spec.config import DEFAULT_CONFIG, Config
from hw_spec.dsse import SigningKey
from hw_spec.errors import refuse
from hw_spec.hashing import digest
from hw_spec.wire import read_file
from hw_supervisor import manifests
from hw_supervisor.host import signing
from hw_supervisor.host.root import prepare_for_images

REPORT_KEY = DEFAULT_CONFIG.with_name("report-key.pem")
_PROXY = units.drop_in(units.LASTING, units.SUPERVISOR, "proxy")


def load() -> Config:
    """The host's configuration, or else the shipped one, which will become it."""
    return Config.load(_source())


def document() -> tomlkit.TOMLDocument:
    """The same with its comments, for editing."""
    return tomlkit.parse(read_file(_source()).decode("utf-8-sig"))


def steps(config: Config, toolbox: bool, proxy: bool) -> Iterator[Step]:
    if not DEFAULT_CONFIG.exists():
        yield Step(f"write {DEFAULT_CONFIG}, and pin this build of bwrap in it", partial(_write_config, config))
    root, manifest = Path(config.supervisor.root), config.supervisor.manifest
    if not (root / "layout-version").exists():
        yield Step(f"give {root} to the supervisor", partial(_claim_root, root))
    if is_new := bool(manifest and not os.path.lexists(manifest)):
        description = f"make an image of the system's Python, and write {manifest}"
        yield Step(description, partial(_write_manifest, Path(str(manifest)), root))
    if toolbox and (is_new or "toolbox" not in manifests.load(config.supervisor).manifest.runtimes):
        if not manifest:
            raise refuse("--toolbox", f"there is no file to add it to; set supervisor.manifest in {DEFAULT_CONFIG}")
        yield Step(f"add the toolbox runtime to {manifest}", partial(_add_toolbox, Path(manifest)))
    if (tokens := config.worker.token_file) and not os.path.lexists(tokens):
        yield Step(f"make the API's token, in {tokens}", partial(write_token, Path(tokens), config))
    if not os.path.lexists(key := signing.key_path(config.supervisor)):
        description = f"make the key that signs results, unless {key} has one"
        yield Step(description, partial(_write_key, key, units.SUPERVISOR))
    yield from report_key_steps()
    if proxy and not _PROXY.exists():
        yield Step(f"give the supervisor CAP_NET_ADMIN, in {_PROXY}", _enable_proxy)


def report_key_steps() -> Iterator[Step]:
    if not os.path.lexists(REPORT_KEY):
        yield Step(f"make the key that signs reports, in {REPORT_KEY}", partial(_write_key, REPORT_KEY, "root"))


def pin_steps(config: Config) -> Iterator[Step]:
    if config.supervisor.bwrap_hash != (installed := _bwrap_hash(config)):
        description = f"pin the installed bwrap, {installed}, in {DEFAULT_CONFIG}"
        yield Step(description, lambda changes: changes.edit(DEFAULT_CONFIG, _pinned(installed)))


def write_token(path: Path, config: Config, changes: Changes) -> str:
    token, (_, gid) = secrets.token_urlsafe(), config.worker.account() or pwd.getpwnam(units.WORKER)[2:4]
    changes.write(path, f"{token}\n".encode(), 0o640, gid=gid)
    return token


def _source() -> Path:
    return DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else release.SHARE / "config.toml"


def _bwrap_hash(config: Config) -> str:
    return digest(Path(config.supervisor.bwrap_path or "/usr/bin/bwrap").read_bytes())


def _pinned(bwrap_hash: str) -> bytes:
    edited = document()
    edited.setdefault("supervisor", {})["bwrapHash"] = bwrap_hash
    return edited.as_string().encode()


def _write_config(config: Config, changes: Changes) -> None:
    text = read_file(_source()).replace(b'#bwrapHash = "sha256:..."', f'bwrapHash = "{_bwrap_hash(config)}"'.encode())
    changes.write(DEFAULT_CONFIG, text)


def _claim_root(root: Path, changes: Changes) -> None:
    before, user = root.stat(), pwd.getpwnam(units.SUPERVISOR)
    changes.on_undo(lambda: os.chown(root, before.st_uid, before.st_gid))
    changes.on_undo(lambda: root.chmod(before.st_mode))
    changes.will_create(root / "layout-version")
    os.chown(root, user.pw_uid, user.pw_gid)
    prepare_for_images(root)


def _write_manifest(path: Path, root: Path, changes: Changes) -> None:
    images = root / "images"
    changes.will_create(images)
    earlier = set(images.glob("*"))

    def remove_new_images() -> None:
        for image in set(images.glob("*")) - earlier:
            delete(image)

    changes.on_undo(remove_new_images)
    image = run(*ours("hw_supervisor"), "runtime", "python", "--root", root).split()[-1]
    changes.write(path, manifests.with_python_image(manifests.shipped("production"), image))


def _add_toolbox(path: Path, changes: Changes) -> None:
    changes.edit(path, read_file(path).removesuffix(b"\n") + b"\n" + manifests.toolbox_for_production())


def _write_key(path: Path, owner: str, changes: Changes) -> None:
    if not os.path.lexists(path):  # the plan could not see a key on a disk that was not yet mounted
        changes.write(path, SigningKey().to_pem(), 0o600, *pwd.getpwnam(owner)[2:4])


def _enable_proxy(changes: Changes) -> None:
    with units.reloading(changes):
        changes.write(_PROXY, (release.SHARE / "proxy.conf").read_bytes())
