"""What all the connections of one operation share."""

from collections import Counter
from typing import Any

from hw_egress.access import Access
from hw_egress.dial_line import Dial
from hw_egress.rules import ProxyRules, Refused, is_listed
from hw_egress.tls import Contexts

_WILDCARD_HOSTS_MAX = 100


class Service:
    def __init__(self, rules: ProxyRules, access: Access, tls: Contexts, dial: Dial) -> None:
        self.rules = rules
        self.access = access
        self.tls = tls
        self.dial = dial
        self.bytes_left = rules.max_bytes
        self._uses: Counter[tuple[str, str]] = Counter()

    def charge(self, size: int) -> None:
        if size > self.bytes_left:
            self.bytes_left = 0
            raise Refused("byte_limit")
        self.bytes_left -= size

    def count_use(self, credential: str, host: str) -> None:
        """Once the list is long, a new host is counted under the pattern that covers it. No use goes uncounted."""
        if (credential, host) not in self._uses and len(self._uses) >= _WILDCARD_HOSTS_MAX:
            host = max(each for each in self.access.patterns(credential) if is_listed(host, {each}))
        self._uses[credential, host] += 1

    def uses(self) -> list[dict[str, Any]]:
        """The result's `credentials` field, in its wire form."""
        return [{"name": name, "host": host, "requests": n} for (name, host), n in sorted(self._uses.items())]
