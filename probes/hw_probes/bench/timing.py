"""Taking turns, so that contenders share the machine's moods."""

import statistics
import time
from collections.abc import Callable, Mapping

#: Does the thing once, and returns the seconds that count.
Contender = Callable[[], float]
PAUSE_SECONDS = 0.03


def timed(job: Callable[[], object]) -> Contender:
    def contender() -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    return contender


def take_turns(
    rounds: int, contenders: Mapping[str, Contender], seldom: Mapping[str, Contender] | None = None
) -> dict[str, list[float]]:
    """The milliseconds of each turn. One starts every 30 ms; the `seldom` ones are slow, and join every 20th round."""
    times: dict[str, list[float]] = {name: [] for name in (*contenders, *(seldom or ()))}
    for number in range(rounds):
        turn = list(contenders.items())
        shift = number % len(turn)
        for name, contender in (*turn[shift:], *turn[:shift]):
            start = time.monotonic()
            times[name].append(contender() * 1000)
            time.sleep(max(PAUSE_SECONDS / 3, start + PAUSE_SECONDS - time.monotonic()))
        for name, contender in seldom.items() if seldom and number % 20 == 0 else ():
            times[name].append(contender() * 1000)
            time.sleep(10 * PAUSE_SECONDS)
    return times


def medians(rounds: int, *jobs: Callable[[], object]) -> list[float]:
    times = take_turns(rounds, {str(number): timed(job) for number, job in enumerate(jobs)})
    return [statistics.median(each) for each in times.values()]


def p95(times: list[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[94]


def p99(times: list[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[98]


def report(what: str, figure: str, target: str = "") -> None:
    print(f"{what:58} {figure}{f'   (target: {target})' if target else ''}", flush=True)
