"""The supervisor's Prometheus metrics. No label holds an id, so they may be served without a token."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client import disable_created_metrics as _disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hw_spec.calls import CALL_ARGS
from hw_spec.reasons import Reason, Status
from hw_spec.service import Health
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.values import Attested, Request
from hw_supervisor.policy.syscalls import DENIED_CALLS
from hw_supervisor.scheduling.scheduler import HostScheduler

_STEPS = ("admit", "queue", "hold", "bind", "run", "attest")
_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300)


class Metrics(Collector):
    def __init__(
        self, parts: Parts, scheduler: HostScheduler, health: Callable[[], Health], sessions: Callable[[], int]
    ) -> None:
        _disable_created_metrics()  # type: ignore[no-untyped-call]
        self._parts = parts
        self._scheduler = scheduler
        self._health = health
        self._sessions = sessions
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, label: str, *values: object) -> Counter:
            """Each series exists from the start, or an alert would miss its first increase."""
            made = Counter(name, text, [label], registry=registry)
            for value in values:
                made.labels(value)
            return made

        ended = Counter("hw_operations", "Operations that ended.", ["status", "reason"], registry=registry)
        self._ended: dict[Reason | None, Counter] = {reason: ended.labels(reason.status, reason) for reason in Reason}
        self._ended[None] = ended.labels("ok", "")
        steps = Histogram("hw_step_seconds", "Time in each step.", ["step"], buckets=_BUCKETS, registry=registry)
        self._steps = {step: steps.labels(step) for step in _STEPS}
        calls = Counter("hw_calls", "Calls of sessions that were answered.", ["call", "status"], registry=registry)
        self._calls = {(call, status): calls.labels(call, status) for call in CALL_ARGS for status in get_args(Status)}
        self.refusals = counter("hw_refusals", "Requests that got no result.", "code", 400, 409, 429, 503)
        self.reloads = counter("hw_reloads", "Manifests offered by SIGHUP.", "outcome", "loaded", "refused")
        self._denials = counter("hw_denials", "Refused system calls, of ended operations.", "syscall", *DENIED_CALLS)
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, request: Request, attested: Attested) -> None:
        self._ended[attested.reason].inc()
        for call, count in (attested.denials or {}).items():
            self._denials.labels(call).inc(count)
        before = request.received_at
        for step, ended in request.control.phases.items():
            self._steps[step].observe(ended - before)
            before = ended

    def observe_call(self, call: str, reason: Reason | None) -> None:
        self._calls[call, reason.status if reason else "ok"].inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        health, parts, capacity = self._health(), self._parts, self._scheduler.capacity
        gauges = {
            "ready": ("1 while operations are taken.", health.ready),
            "cutover_go": ("1 while nothing stands between this host and production.", health.cutover == "GO"),
            "operations_running": ("Operations that have a place.", capacity.running),
            "sessions_open": ("Those of them that are sessions.", self._sessions()),
            "operations_capacity": ("maxOperations.", parts.config.max_operations),
            "queue_length": ("Operations that wait for a place.", capacity.queued),
            "queue_capacity": ("maxQueued.", parts.config.max_queued),
            "memory_promised_bytes": ("The memoryMaxBytes of the running operations.", capacity.promised_bytes),
            "memory_capacity_bytes": ("The most that is promised.", capacity.memory_bytes or float("inf")),
            "pool_waiting": ("Sandboxes that wait at the gate.", self._scheduler.pool.waiting),
            "stores_bytes": ("All runs' files and kept results.", parts.stores.budget.used_bytes),
            "stores_capacity_bytes": ("storesMaxBytes.", parts.stores.budget.max_bytes),
            "cleanups_pending": ("Failed cleanups that are being retried.", health.cleanups_pending),
        }
        for name, (text, value) in gauges.items():
            yield GaugeMetricFamily(f"hw_{name}", text, float(value))
        leases = GaugeMetricFamily("hw_leases", "What sandboxes and the proxy hold.", labels=["kind"])
        leases.add_metric(["uid"], parts.uids.leased)
        leases.add_metric(["proxy_block"], parts.network.leases.leased)
        blockers = GaugeMetricFamily("hw_blocker", "1 for each blocker that stands.", labels=["name"])
        for name in health.blockers:
            blockers.add_metric([name], 1)
        claims = CounterMetricFamily("hw_pool_claims", "Whether a sandbox was waiting.", labels=["outcome"])
        for outcome, count in self._scheduler.pool.takes.items():
            claims.add_metric([outcome], count)
        failures = self._scheduler.cleanups.failures
        yield CounterMetricFamily("hw_cleanup_failures", "Cleanups that failed at first.", failures)
        yield from (leases, blockers, claims)
