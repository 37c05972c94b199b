"""Whether ADR-022, or its amendment, is cosigned. The supervisor and the cutover report both ask here.

This is the only module of the package that starts a process, so the worker imports `hw_spec.adr` instead.
"""

import contextlib
import ctypes
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from hw_spec import allowed_signers, ownership
from hw_spec.adr import MOST_SIGNERS, SHIPPED, SHIPPED_AMENDMENT, SIGNER, Adr, shipped_adr_hash
from hw_spec.config import DEFAULT_CONFIG, SupervisorConfig
from hw_spec.errors import InputError, refuse
from hw_spec.hashing import Digest
from hw_spec.text import quoted
from hw_spec.wire import FILE_MAX_BYTES, Version1, WireModel

__all__ = ["Cosign", "CosignFile", "CosignStatus", "Papers", "Places", "check", "shipped_adr_hash"]

BLOCKER = "adr_cosign_pending"
REMEDY = "have each signer run hw-cutover cosign, then install the cosign file and their keys in allowed_signers"
#: Keeps a signature that the same key made for git, or for anything else, from counting.
NAMESPACE = "humanwork-adr-022"

AMENDMENT_BLOCKER = "adr_amendment_pending"
AMENDMENT_REMEDY = (
    "have each signer run hw-cutover cosign --amendment, then install that cosign file; "
    "or use a manifest that does not need the amendment"
)
AMENDMENT_NAMESPACE = "humanwork-adr-022a"

NOT_SHIPPED_BLOCKER = "adr_not_shipped"
NOT_SHIPPED_REMEDY = (
    "take the keys adr and amendment out of the configuration, restart the supervisor, "
    "and install cosigns of the documents that this release ships"
)

_TIMEOUT_SECONDS = 30
_FINGERPRINT = re.compile(rb" key (SHA256:[A-Za-z0-9+/]{43})$")


class Cosign(WireModel):
    signer: Annotated[str, Field(pattern=f"^{SIGNER}$")]
    adr_hash: Digest
    #: What `ssh-keygen -Y sign` prints for the text of `adrHash`.
    signature: Annotated[str, Field(max_length=16384)]


class CosignFile(WireModel):
    cosign_version: Version1
    signatures: list[Cosign] = Field(max_length=4 * MOST_SIGNERS)


class CosignStatus(WireModel):
    """Who has signed a document, and what keeps it from counting as cosigned."""

    adr_hash: Digest | None
    #: Each signer that the ADR lists, with the fingerprint of the key that signed, or null.
    signers: dict[str, str | None]
    problems: list[str]

    @property
    def cosigned(self) -> bool:
        keys = set(self.signers.values())
        return bool(self.adr_hash and keys and not self.problems) and len(keys - {None}) == len(self.signers)

    @property
    def cause(self) -> str | None:
        return None if self.cosigned else "; ".join(self.problems) or "not every signer has signed with their own key"


@dataclass(frozen=True)
class Places:
    """The paths of a document, of its signatures and of the signers' keys, and the namespace of the signatures."""

    adr: Path
    cosign_file: Path
    allowed_signers: Path
    namespace: str = NAMESPACE
    #: What messages call the document.
    title: str = "the ADR"

    @classmethod
    def of(cls, config: SupervisorConfig) -> Self:
        return cls(
            Path(config.adr or SHIPPED),
            Path(config.cosign_file or DEFAULT_CONFIG.with_name("adr-022.cosign")),
            Path(config.allowed_signers or DEFAULT_CONFIG.with_name("allowed_signers")),
        )

    @classmethod
    def of_amendment(cls, config: SupervisorConfig) -> Self:
        return cls(
            Path(config.amendment or SHIPPED_AMENDMENT),
            Path(config.amendment_cosign_file or DEFAULT_CONFIG.with_name("adr-022a.cosign")),
            cls.of(config).allowed_signers,
            AMENDMENT_NAMESPACE,
            "the amendment",
        )


@dataclass(frozen=True)
class Papers:
    """The contents of the three files in `places`. A string in place of the bytes says why a file was not read.

    Each is read once, so that what is hashed is what is verified.
    """

    places: Places
    adr: bytes | str
    cosign_file: bytes | str
    allowed_signers: bytes | str

    @classmethod
    def read(cls, places: Places) -> Self:
        return cls(
            places,
            _read(places.title, places.adr),
            _read("the cosign file", places.cosign_file, root_only=True),
            _read("the list of allowed signers", places.allowed_signers, root_only=True),
        )


def check(papers: Papers) -> CosignStatus:
    """Verifies each signer's signature with ssh-keygen. It does not raise: every failure is listed in `problems`."""
    adr, keys, problems = None, dict[str, str | None](), []
    try:
        adr = Adr.parse(_require(papers.adr), str(papers.places.adr))
        keys = dict.fromkeys(adr.signers)
        signatures = CosignFile.from_json(_require(papers.cosign_file), str(papers.places.cosign_file)).signatures
        allowed = _require(papers.allowed_signers).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        for name in sorted({each.signer for each in signatures} - set(adr.signers)):
            problems.append(f"{name} has signed, and {papers.places.title} does not list that name")
        for name in adr.signers:
            try:
                theirs = [each for each in signatures if each.signer == name]
                keys[name] = _key_of(name, theirs, adr, allowed, papers.places)
            except InputError as error:
                problems.append(str(error))
    except InputError as error:
        problems.append(str(error))
    except (OSError, subprocess.SubprocessError) as error:
        problems.append(f"ssh-keygen did not run: {error}")
    # ssh-keygen would accept one key under every name.
    for key in sorted(set(filter(None, keys.values()))):
        if len(names := [name for name in keys if keys[name] == key]) > 1:
            problems.append(f"{' and '.join(names)} signed with the same key, {key}")
    return CosignStatus(adr_hash=adr.hash if adr else None, signers=keys, problems=problems)


def ssh_keygen() -> str:
    """The path of ssh-keygen. PATH is not searched, since it could lead to a program that accepts every signature."""
    if program := shutil.which("ssh-keygen", path="/usr/bin:/bin"):
        return program
    raise FileNotFoundError("it is not in /usr/bin; install openssh-client")


def _key_of(name: str, signatures: list[Cosign], adr: Adr, allowed: bytes, places: Places) -> str:
    """The fingerprint of the key with which `name` signed."""
    if len(signatures) != 1:
        raise refuse("", f"{name} has {'more than one signature' if signatures else 'not signed'}")
    (cosign,) = signatures
    if cosign.adr_hash != adr.hash:
        change = f"{cosign.adr_hash[:19]} is now {adr.hash[:19]}"
        raise refuse("", f"{places.title} was edited since {name} signed it ({change})")
    with _in_memory(cosign.signature.encode(errors="replace")) as signature, _in_memory(allowed) as signers:

        def ask(*question: str) -> str | None:
            argv = [ssh_keygen(), "-Y", *question, "-n", places.namespace, "-s", f"/proc/self/fd/{signature}"]
            done = subprocess.run(
                argv,
                input=adr.hash.encode(),
                capture_output=True,
                env={},
                pass_fds=(signature, signers),
                timeout=_TIMEOUT_SECONDS,
            )
            match = _FINGERPRINT.search(done.stdout.strip())
            return match[1].decode() if match and done.returncode == 0 else None

        if key := ask("verify", "-f", f"/proc/self/fd/{signers}", "-I", name):
            return key
        if key := ask("check-novalidate"):
            raise refuse("", allowed_signers.why_refused(name, key, allowed))
    wanted = f"{places.title}'s digest in the namespace {quoted(places.namespace)}"
    raise refuse("", f"the signature of {name} is not one over {wanted}")


@contextlib.contextmanager
def _in_memory(data: bytes) -> Iterator[int]:
    """The descriptor of an in-memory file that holds `data`, since the supervisor's unit has no writable /tmp."""
    # Some builds of Python lack os.memfd_create.
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"cosign", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        yield descriptor


def _read(what: str, path: Path, root_only: bool = False) -> bytes | str:
    try:
        # Waiting on a FIFO would freeze the last answer, which may be GO.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return f"{what} {path} is not a regular file"
            if root_only and (opening := _opening(path, status)):
                return f"only root may change {what} {path}, but {opening}"
            data = file.read(FILE_MAX_BYTES + 1)
    except FileNotFoundError:
        return f"{what} {path} is absent"
    except OSError as error:
        return f"{what} {path} cannot be read: {error.strerror}"
    if len(data) > FILE_MAX_BYTES:
        return f"{what} {path} is larger than {FILE_MAX_BYTES} bytes"
    return data if data.strip() else f"{what} {path} is empty"


def _opening(path: Path, status: os.stat_result) -> str | None:
    """Judges the way to `path`, and the file that was really opened. Whoever runs the check trusts their own files."""
    uid = os.geteuid()
    on_the_way = ownership.opening(path, trusted_uid=uid, allow_sticky=True)
    return on_the_way or ownership.opening_of(path, status, trusted_uid=uid)


def _require(content: bytes | str) -> bytes:
    """The bytes of a file in `Papers`. Raises InputError with the cause if it was not read."""
    if isinstance(content, str):
        raise refuse("", content)
    return content
