"""What a lasting folder adds to an operation."""

import statistics
import subprocess
from pathlib import Path

from hw_client.stack import DevelopmentStack
from hw_probes.bench.caller import Caller, daemons_mib
from hw_probes.bench.timing import Contender, report, take_turns, timed

_LASTING = {"schemaVersion": 2, "persistent": True}
_FEW, _SOME, _MANY = 10, 3000, 30_000
_FILL = """
import os
for n in range({count}):
    os.makedirs(f"package-{{n // 100}}/lib-{{n // 10 % 10}}", exist_ok=True)
    open(f"package-{{n // 100}}/lib-{{n // 10 % 10}}/file-{{n}}.js", "w").write("x" * 2000)
"""


def _filled(stack: DevelopmentStack, count: int) -> tuple[Contender, Path]:
    """Running `true` beside that many files, and where they lie."""
    caller = Caller.of(stack)
    caller("python3", "-c", _FILL.format(count=count), limits={"timeoutMs": 300_000}, **_LASTING)
    caller(**_LASTING)
    return lambda: caller(**_LASTING), stack.root / "folders" / caller.org_id / caller.run_id / "run"


def lasting() -> None:
    with DevelopmentStack() as stack:
        few, some = _filled(stack, _FEW)[0], _filled(stack, _SOME)[0]
        memory_before = daemons_mib(stack)
        many, top = _filled(stack, _MANY)
        find = timed(lambda: subprocess.run(["find", top, "-printf", "%s"], stdout=subprocess.DEVNULL, check=True))
        plain = Caller.of(stack)
        small = take_turns(200, {"plain": lambda: plain(schemaVersion=2), "few": few})
        large = take_turns(30, {"some": some, "many": many, "find": find})
        memory = f"daemons {memory_before:.0f} MiB, then {daemons_mib(stack):.0f}"
    ms = {name: statistics.median(times) for name, times in (small | large).items()}
    for what, ours, other, more, target in (
        (f"`true` beside {_FEW} lasting files, against a plain one", "few", "plain", "", "2x"),
        (f"`true` beside {_MANY}, against find's stat of them", "many", "find", "", "3x"),
        (f"`true` beside {_MANY}, against beside {_SOME}", "many", "some", f"; {memory}", "12x, flat"),
    ):
        report(what, f"{ms[ours] / ms[other]:.2f}x ({ms[ours]:.1f} ms against {ms[other]:.1f}){more}", target)
