"""A test ADR and amendment, cosigned with throwaway keys. No API accepts them: its policy pins the shipped ones."""

import re
import subprocess
from pathlib import Path

from hw_spec import cosign
from hw_spec.hashing import digest

SIGNERS = ("signer-a", "signer-b", "signer-c")
TEXT = f"# A test ADR\n\nSigners: {', '.join(SIGNERS)}\n\nIt decides nothing.\n"
AMENDMENT_TEXT = f"# A test amendment\n\nSigners: {', '.join(SIGNERS)}\n\nIt changes nothing.\n"
AMENDMENT_HASH = digest(AMENDMENT_TEXT.encode())


def new_key(path: Path) -> str:
    """Writes a private key, and returns its public half."""
    subprocess.run([cosign.ssh_keygen(), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return path.with_name(f"{path.name}.pub").read_text().strip()


def sign(signer: str, key: Path, adr_hash: str, namespace: str = cosign.NAMESPACE) -> cosign.Cosign:
    argv = [cosign.ssh_keygen(), "-q", "-Y", "sign", "-n", namespace, "-f", str(key)]
    signature = subprocess.check_output(argv, input=adr_hash, text=True)
    return cosign.Cosign(signer=signer, adr_hash=adr_hash, signature=signature)


def unsigned(folder: Path) -> dict[str, str]:
    """Writes the ADR, allowed_signers, and a key named after each signer. Returns the supervisor's settings."""
    folder.mkdir(0o755, parents=True, exist_ok=True)
    adr, allowed = folder / "adr.md", folder / "allowed_signers"
    adr.write_text(TEXT)
    allowed.write_text("".join(f"{name} {new_key(folder / name)}\n" for name in SIGNERS))
    allowed.chmod(0o644)  # whatever the umask: the check refuses a file that others can change
    return {"adr": str(adr), "cosign_file": str(folder / "adr.cosign"), "allowed_signers": str(allowed)}


def cosigned(folder: Path) -> dict[str, str]:
    """The same, with every signature."""
    settings = unsigned(folder)
    _write_cosign(Path(settings["cosign_file"]), digest(TEXT.encode()), cosign.NAMESPACE)
    return settings


def amendment_unsigned(folder: Path) -> dict[str, str]:
    """Adds the amendment to a folder that `unsigned` or `cosigned` made. Returns the settings to add to theirs."""
    (folder / "amendment.md").write_text(AMENDMENT_TEXT)
    return {"amendment": str(folder / "amendment.md"), "amendment_cosign_file": str(folder / "amendment.cosign")}


def amendment_cosigned(folder: Path) -> dict[str, str]:
    """The same, with every signature."""
    settings = amendment_unsigned(folder)
    _write_cosign(Path(settings["amendment_cosign_file"]), AMENDMENT_HASH, cosign.AMENDMENT_NAMESPACE)
    return settings


def needing_the_amendment(manifest: bytes) -> bytes:
    """The same manifest, opted in."""
    return b"requireAmendment = true\n" + manifest


def not_needing_the_amendment(development_manifest: bytes) -> bytes:
    """The same manifest, without lasting folders and the toolbox's two keys that opt in."""
    opts_in = rb"# A working folder that lasts.*(?=# Everyday tools)|# Production takes these.*?\n]\n"
    return re.sub(opts_in, b"", development_manifest, flags=re.DOTALL)


def _write_cosign(path: Path, document_hash: str, namespace: str) -> None:
    """Signs with the keys that lie beside `path`. The file appears whole, since a supervisor may be watching it."""
    signatures = [sign(name, path.with_name(name), document_hash, namespace) for name in SIGNERS]
    draft = path.with_suffix(".draft")
    draft.write_bytes(cosign.CosignFile(cosign_version=1, signatures=signatures).to_json())
    draft.chmod(0o644)
    draft.replace(path)
