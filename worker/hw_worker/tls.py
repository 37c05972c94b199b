"""The worker's certificate, which can be replaced while it serves."""

import ssl

from hw_spec.config import WorkerConfig
from hw_spec.errors import refuse


def load(config: WorkerConfig) -> ssl.SSLContext | None:
    if not config.tls_certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(config.tls_certificate, config.tls_key, password=b"")
    except OSError as error:
        cause = "they are not a pair in PEM form without a passphrase" if isinstance(error, ssl.SSLError) else error
        message = f"cannot use {config.tls_certificate} with {config.tls_key}: {cause}; correct them"
        raise refuse("worker.tlsCertificate", message) from None
    return context


def replace(serving: ssl.SSLContext, new: ssl.SSLContext) -> None:
    """A listener keeps its context, so each handshake is switched to the new one."""

    def switch(connection: ssl.SSLObject | ssl.SSLSocket, name: object, context: object) -> None:
        connection.context = new

    serving.sni_callback = switch
