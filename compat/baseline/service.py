"""Observes a worker over plain HTTP, with no client of ours in between."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


def request(url: str, method: str, route: str, body: bytes | None = None, token: str = "") -> tuple[int, bytes]:
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"} if token else {}
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request(method, route, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def send(url: str, token: str, dispatch: str) -> str:
    """The exact text of the result."""
    status, answer = request(url, "POST", "/v1/sandbox/ops", dispatch.encode(), token)
    if status != 200:
        raise RuntimeError(f"the worker answered {status}: {answer.decode()}")
    return answer.decode()


def statuses(url: str, token: str, route: str) -> list[int]:
    """The answers to a GET, to a POST without a token, and to a POST of an empty object."""
    asked = (("GET", None, ""), ("POST", b"{}", ""), ("POST", b"{}", token))
    return [request(url, method, route, body, key)[0] for method, body, key in asked]


def health_fields(url: str) -> list[str]:
    return sorted(json.loads(request(url, "GET", "/health")[1]))


def metric_series(url: str) -> list[str]:
    """Each series with its type and labels. Which blockers stand depends on the host, so their names are left out."""
    found = set()
    for family in text_string_to_metric_families(request(url, "GET", "/metrics")[1].decode()):
        for sample in family.samples:
            labels = dict.fromkeys(sample.labels, "*") if sample.name == "hw_blocker" else sample.labels
            shown = [f"{name}={value}" for name, value in sorted(labels.items()) if name != "le"]
            found.add(" ".join([family.type, sample.name, *shown]))
    return sorted(found)
