"""A test ADR, cosigned with throwaway keys. It convinces no API, whose default policy pins the shipped ADR."""

import subprocess
from pathlib import Path

from hw_spec import cosign
from hw_spec.hashing import digest

SIGNERS = ("signer-a", "signer-b", "signer-c")
TEXT = f"# A test ADR\n\nSigners: {', '.join(SIGNERS)}\n\nIt decides nothing.\n"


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
    signatures = [sign(name, folder / name, digest(TEXT.encode())) for name in SIGNERS]
    Path(settings["cosign_file"]).write_bytes(cosign.CosignFile(cosign_version=1, signatures=signatures).to_json())
    Path(settings["cosign_file"]).chmod(0o644)
    return settings
