"""A credential that the egress proxy adds to a sandbox's requests, and the account of its use."""

import re
from string import Template
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from hw_spec.egress import HostRule
from hw_spec.names import AbsolutePath, EnvName, Id
from hw_spec.wire import WireModel

#: The proxy sets or removes these itself.
_OWN_HEADERS = re.compile(
    "accept-encoding|connection|content-length|expect|host|keep-alive|max-forwards|proxy-.*|te|trailer"
    "|transfer-encoding|upgrade|via",
    re.IGNORECASE,
)


def _check_header(name: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_-]{1,64}", name) or _OWN_HEADERS.fullmatch(name):
        raise ValueError("name a header that only the server reads, such as 'Authorization' or 'X-Api-Key'")
    return name


def _check_format(text: str) -> str:
    template = Template(text)
    if not (
        re.fullmatch("[!-~]([ -~]*[!-~])?", text) and template.is_valid() and template.get_identifiers() == ["secret"]
    ):
        raise ValueError(
            "write one line of ASCII with ${secret} in it, such as 'Bearer ${secret}'; $$ is a dollar sign"
        )
    return text


class Credential(HostRule):
    refused_names: ClassVar[dict[str, str]] = dict.fromkeys(
        ("secret", "token", "password"), "put it in a file of its own, and name that in secretFile"
    ) | dict.fromkeys(("user", "username"), "put it in format, as in 'Basic USER:${secret}'")

    #: Who may ask for it. An empty list allows nobody.
    orgs: list[Id]
    header: Annotated[str, AfterValidator(_check_header)] = "Authorization"
    #: In `Basic USER:${secret}`, the proxy encodes what follows the space.
    format: Annotated[str, Field(max_length=1024), AfterValidator(_check_format)] = "Bearer ${secret}"
    secret_file: AbsolutePath
    #: The variable in which a program finds a placeholder, for tools that refuse to start without one.
    env: EnvName | None = None


class CredentialUse(WireModel):
    name: Id
    host: Annotated[str, Field(pattern=r"^[!-~]{1,253}$")]
    #: How many requests were sent there with it, whatever the answer.
    requests: int = Field(ge=1, lt=2**53)
