"""Adds one signer's signature to a cosign file."""

import base64
import subprocess
from pathlib import Path
from typing import NamedTuple

from hw_reports import files
from hw_spec import cosign
from hw_spec.adr import Adr, shipped_adr_hash, shipped_amendment_hash
from hw_spec.cosign import Cosign, CosignFile, Places
from hw_spec.errors import refuse
from hw_spec.text import quoted, suggest
from hw_spec.wire import read_file

#: By namespace: the document that is signed in it, and how to sign that one.
_HOW_TO_SIGN = {
    cosign.NAMESPACE: ("ADR-022", "leave out --amendment"),
    cosign.AMENDMENT_NAMESPACE: ("the amendment", "add --amendment"),
}


class _Header(NamedTuple):
    """What a signature says of itself. Nothing here is verified."""

    #: As a .pub file spells it.
    public_key: str
    namespace: str


def add(signer: str, key: Path, places: Places) -> str:
    """Replaces an earlier signature of the same signer, and keeps the rest. Returns what to tell the signer."""
    adr, path = _read_document(places), places.cosign_file
    if signer not in adr.signers:
        raise refuse("--signer", f"{places.title} does not list {quoted(signer)}; {suggest(signer, adr.signers)}")
    others = [each for each in _read_signatures(places) if each.signer != signer]
    for name in {each.signer for each in others} - set(adr.signers):
        raise refuse(
            "", f"{name} has signed here, and {places.title} does not list that name; use a new file", str(path)
        )
    # A passphrase, or a touch of a security key, is asked for on the terminal.
    argv = [cosign.ssh_keygen(), "-q", "-Y", "sign", "-n", places.namespace, "-f", str(key)]
    done = subprocess.run(argv, input=adr.hash, stdout=subprocess.PIPE, text=True)
    if done.returncode or not (public := _header(done.stdout).public_key):
        raise refuse("--key", "ssh-keygen did not sign; name your private key, or its public half if an agent holds it")
    for other in others:
        if _header(other.signature).public_key == public:
            raise refuse("--key", f"{other.signer} has signed with this key; each signer needs their own")
    signatures = [*others, Cosign(signer=signer, adr_hash=adr.hash, signature=done.stdout)]
    files.replace(path, CosignFile(cosign_version=1, signatures=signatures).model_dump_json(indent=2).encode() + b"\n")
    current = {each.signer for each in signatures if each.adr_hash == adr.hash}
    return (
        f"{signer} signed {places.adr} ({adr.hash}) in {path}.\n"
        f"Still to sign: {', '.join(name for name in adr.signers if name not in current) or 'nobody'}.\n"
        f"Give the operator this line for allowed_signers, by a way that proves it is yours:\n{signer} {public}"
    )


def _read_document(places: Places) -> Adr:
    """Refuses the other shipped document, because its signature would be in the wrong namespace and never count."""
    adr = Adr.parse(read_file(places.adr), str(places.adr))
    namespaces = {shipped_adr_hash(): cosign.NAMESPACE, shipped_amendment_hash(): cosign.AMENDMENT_NAMESPACE}
    if (namespace := namespaces.get(adr.hash, places.namespace)) != places.namespace:
        document, fix = _HOW_TO_SIGN[namespace]
        raise refuse("--adr", f"this is {document}; to sign it, {fix}")
    return adr


def _read_signatures(places: Places) -> list[Cosign]:
    """Refuses the other document's cosign file, where the new signature would replace one that is needed."""
    path = places.cosign_file
    data = read_file(path) if path.exists() else b""
    signatures = CosignFile.from_json(data, str(path)).signatures if data.strip() else []
    for namespace in {_header(each.signature).namespace for each in signatures} & _HOW_TO_SIGN.keys():
        if namespace != places.namespace:
            document, fix = _HOW_TO_SIGN[namespace]
            raise refuse("", f"holds signatures over {document}; name another --file, or {fix}", str(path))
    return signatures


def _header(signature: str) -> _Header:
    """Reads an armoured signature, as OpenSSH's PROTOCOL.sshsig lays it out. A malformed one gives empty strings."""

    def split_string(data: bytes) -> tuple[bytes, bytes]:
        end = 4 + int.from_bytes(data[:4])
        return data[4:end], data[end:]

    try:
        after_version = base64.b64decode("".join(signature.strip().splitlines()[1:-1]))[len("SSHSIG") + 4 :]
        key, rest = split_string(after_version)
        key_type, namespace = split_string(key)[0].decode(), split_string(rest)[0].decode()
    except ValueError:
        return _Header("", "")
    return _Header(f"{key_type} {base64.b64encode(key).decode()}" if key else "", namespace)
