"""Adds one signer's signature to a cosign file."""

import base64
import subprocess
from pathlib import Path

from hw_reports import files
from hw_spec import cosign
from hw_spec.adr import Adr
from hw_spec.cosign import Cosign, CosignFile
from hw_spec.errors import refuse
from hw_spec.text import quoted, suggest
from hw_spec.wire import read_file


def add(signer: str, key: Path, adr_path: Path, path: Path) -> str:
    """Replaces an earlier signature of the same signer, and keeps the rest. Returns what to tell the signer."""
    adr = Adr.parse(read_file(adr_path), str(adr_path))
    if signer not in adr.signers:
        raise refuse("--signer", f"the ADR does not list {quoted(signer)}; {suggest(signer, adr.signers)}")
    before = read_file(path) if path.exists() else b""
    others = CosignFile.from_json(before, str(path)).signatures if before.strip() else []
    others = [each for each in others if each.signer != signer]
    for name in {each.signer for each in others} - set(adr.signers):
        raise refuse("", f"{name} has signed here, and this ADR does not list that name; use a new file", str(path))
    # A passphrase, or a touch of a security key, is asked for on the terminal.
    argv = [cosign.ssh_keygen(), "-q", "-Y", "sign", "-n", cosign.NAMESPACE, "-f", str(key)]
    done = subprocess.run(argv, input=adr.hash, stdout=subprocess.PIPE, text=True)
    if done.returncode or not (public := _public_key(done.stdout)):
        raise refuse("--key", "ssh-keygen did not sign; name your private key, or its public half if an agent holds it")
    for other in others:
        if _public_key(other.signature) == public:
            raise refuse("--key", f"{other.signer} has signed with this key; each signer needs their own")
    signatures = [*others, Cosign(signer=signer, adr_hash=adr.hash, signature=done.stdout)]
    files.replace(path, CosignFile(cosign_version=1, signatures=signatures).model_dump_json(indent=2).encode() + b"\n")
    current = {each.signer for each in signatures if each.adr_hash == adr.hash}
    return (
        f"{signer} signed {adr_path} ({adr.hash}) in {path}.\n"
        f"Still to sign: {', '.join(name for name in adr.signers if name not in current) or 'nobody'}.\n"
        f"Give the operator this line for allowed_signers, by a way that proves it is yours:\n{signer} {public}"
    )


def _public_key(signature: str) -> str | None:
    """The key inside an armoured signature, as a .pub file spells it. See OpenSSH's PROTOCOL.sshsig."""

    def string(data: bytes) -> bytes:
        return data[4 : 4 + int.from_bytes(data[:4])]

    try:
        key = string(base64.b64decode("".join(signature.strip().splitlines()[1:-1]))[len("SSHSIG") + 4 :])
        return f"{string(key).decode()} {base64.b64encode(key).decode()}" if key else None
    except ValueError:
        return None
