"""What the benchmark's two agents do, with a piece of what each turn must show."""

from typing import NamedTuple


class Edit(NamedTuple):
    path: str
    content: str


class Command(NamedTuple):
    argv: list[str]
    prints: str = ""


class Cell(NamedTuple):
    code: str
    shows: str = ""


Turn = Edit | Command

_GIT = ["git", "-c", "user.name=Agent", "-c", "user.email=agent@example", "-c", "gc.auto=0"]
#: Forty small C files, and 30,000 files of 2 KB that are kept in git beside them.
_SOURCES = """
import os
os.mkdir("src")
for n in range(40):
    open(f"src/part{n}.c", "w").write(f"int part{n}(int x) {{ return x + {n}; }}\\n")
for n in range(30_000):
    os.makedirs(folder := f"vendor/package-{n // 100}/lib-{n // 10 % 10}", exist_ok=True)
    open(f"{folder}/file-{n}.js", "w").write(f"export const value{n} = {n};\\n" * 70)
"""
_MAKEFILE = "app: $(patsubst %.c,%.o,$(wildcard src/*.c))\n\t$(CC) -o $@ $^\n"
_MAIN = """#include <stdio.h>
#include <stdlib.h>
int total(int);
int main(int count, char **words) { printf("%d\\n", total(atoi(words[1]))); }
"""
_TESTS = """import subprocess, unittest
class Total(unittest.TestCase):
    def test_total(self):
        for number in range(20):
            self.assertEqual(int(subprocess.check_output(["./app", str(number)])), number * (number + 1) // 2)
print(unittest.main(exit=False, testRunner=unittest.TextTestRunner(open("/dev/null", "w"))).result.wasSuccessful())
"""


def _total(comparison: str, number: int) -> Edit:
    body = f"int sum = 0; for (int i = 0; i {comparison} n; i++) sum += i; return sum;"
    return Edit("src/total.c", f"/* revision {number} */\nint total(int n) {{ {body} }}\n")


PROJECT: list[Turn] = [
    Command(["python3", "-c", _SOURCES]),
    *(Edit("Makefile", _MAKEFILE), Edit("src/main.c", _MAIN), _total("<=", -1), Edit("tests.py", _TESTS)),
    Edit(".gitignore", "*.o\napp\n"),
    *(Command(argv) for argv in (["make"], ["git", "init", "-q", "-b", "main"], ["git", "add", "."])),
    Command([*_GIT, "commit", "-qm", "Begin"]),
    Command(["git", "gc", "-q"]),
]


def coding(number: int) -> list[Turn]:
    """It looks around, breaks a function, sees the tests fail, mends it, and commits."""
    return [
        Command(["git", "status"], "working tree clean"),
        Command(["grep", "-rnI", "total", "src"], "src/total.c"),
        Command(["cat", "src/total.c"], "int total"),
        _total("<", number),
        Command(["make"], "-o app"),
        Command(["python3", "tests.py"], "False"),
        _total("<=", number),
        Command(["make"], "-o app"),
        Command(["python3", "tests.py"], "True"),
        Command(["git", "diff"], f"revision {number}"),
        Command([*_GIT, "commit", "-am", "Revise the total"], "1 file changed"),
        Command(["git", "log", "--oneline", "-3"], "Revise the total"),
    ]


DATA = [
    Cell("import os, numpy as np, pandas as pd, matplotlib.pyplot as plt"),
    Cell(
        "chance, rows = np.random.default_rng(0), 200_000\n"
        "columns = {'region': chance.choice(list('NESW'), rows), 'day': chance.integers(365, size=rows)}\n"
        "path = os.path.expanduser('~/sales.csv')\n"
        "pd.DataFrame(columns | {'amount': chance.gamma(2, 50, rows)}).to_csv(path, index=False)"
    ),
    Cell("sales = pd.read_csv(path); sales.shape", "(200000, 3)"),
    Cell("sales.head()", "<table"),
    Cell("sales.revenue.sum()", "AttributeError"),
    Cell("sales.describe()", "std"),
    Cell("sales['month'] = pd.to_datetime(sales.day, unit='D').dt.month"),
    Cell("monthly = sales.pivot_table('amount', 'month', 'region', 'sum'); monthly", "<table"),
    Cell("monthly.plot();", "image/png"),
    Cell("print(sales.merge(sales.groupby('region').amount.mean().rename('mean'), on='region').shape)", "(200000, 5)"),
    Cell("sales.amount.plot.hist(bins=50);", "image/png"),
    Cell("sales.nlargest(3, 'amount')", "<table"),
]
