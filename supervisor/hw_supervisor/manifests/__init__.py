"""The shipped manifests, and loading the one that the configuration names."""

import re
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_spec.errors import refuse
from hw_spec.manifest import LoadedManifest
from hw_spec.result import Mode
from hw_spec.wire import read_file

_HERE = Path(__file__).parent


def shipped(mode: Mode) -> bytes:
    """The base manifest. Development adds lasting folders, sessions, and the toolbox as its default runtime."""
    base = (_HERE / "base.toml").read_bytes()
    if mode != "development":
        return base
    added = b"".join((_HERE / name).read_bytes() for name in ("folders.toml", "sessions.toml", "toolbox.toml"))
    return base.replace(b'defaultRuntime = "python"', b'defaultRuntime = "toolbox"') + added


def toolbox_for_production() -> bytes:
    """The toolbox runtime, without the keys that need the amendment."""
    return re.sub(rb"(?ms)^# Production takes these.*?^\]\n", b"", (_HERE / "toolbox.toml").read_bytes())


def with_python_image(shipped_text: bytes, digest: str) -> bytes:
    """The image takes the place of the host's /usr, in a way that needs no amendment."""
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise refuse("--python-image", "give the digest that `hw-supervisor runtime python` printed")
    lines = f'image = "{digest}"\nbroadEtc = false\nstandardPlaces = false\n'.encode()
    return re.sub(rb"(\[runtimes\.(?:python|archives)\]\n)binds = .*\n", rb"\1" + lines, shipped_text)


def load(config: SupervisorConfig) -> LoadedManifest:
    if config.manifest:
        loaded = LoadedManifest.parse(read_file(Path(config.manifest)), config.manifest)
    else:
        loaded = LoadedManifest.parse(shipped(config.mode), "the shipped manifest")
    if config.manifest_overlay:
        return loaded.with_overlay(read_file(Path(config.manifest_overlay)), config.manifest_overlay)
    return loaded
