"""Every check. `./dev test` runs the default sessions in .venv; `./dev test -s NAME` runs one."""

import atexit
import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

from hw_probes.lab.systems import SYSTEMS
from nox_support import builds, failures, payload
from nox_support.background import Background
from nox_support.builds import scratch as _scratch
from nox_support.builds import wheel as _wheel

nox.options.default_venv_backend = "none"
nox.options.sessions = [
    *("guest", "lint", "workflow", "native", "gather", "tests", "battery", "other_user"),
    # These run while the lab's guest boots and is qualified, which leaves a core idle.
    *("boot", "trials", "deb", "packaging", "compat", "typescript", "mcp"),
    *("lab", "knockout", "report"),
]

ROOT = Path(__file__).parent
OUT = ROOT / "reports" / "out"
ZIG = (sys.executable, "-m", "ziglang")
IS_ROOT = os.geteuid() == 0
#: `./dev test` has loaded this profile where AppArmor restricts user namespaces.
HAS_PROFILE = Path("/etc/apparmor.d/humanwork-sandbox").exists()
AS_ROOT = () if IS_ROOT else ("sudo", *("aa-exec", "--profile", "humanwork-sandbox", "--") * HAS_PROFILE)
NO_WORKER = ("env", "-u", "SANDBOX_WORKER_URL", "PYTHONDONTWRITEBYTECODE=1")
LAB = (sys.executable, "-B", "-m", "hw_probes.lab")
LAB_BLOCKERS = ["lab_run", "adr_cosign_pending"]
ACTIONLINT = "1.7.12"
#: The versions of Node that are maintained.
NODE_VERSIONS = ("22", "24", "26")
#: The report's blockers that mean a fault of the build. The others only say that this machine is no production host.
BUILD_FAULTS = {
    "probe_escaped",
    "probe_broken",
    "probe_missing",
    "runtime_probe_escaped",
    "runtime_probe_broken",
    "runtime_not_probed",
    "control_did_not_fail",
    "fixtures_failed",
    "workload_failed",
}
#: Slow tests that `other_user` leaves out, because nothing in them depends on privilege.
SAME_FOR_EVERY_USER = (
    *("spec/tests/test_verifier.py", "supervisor/tests/fleet", "supervisor/tests/test_capacity.py"),
    *("supervisor/tests/test_fuzz.py", "worker/tests/test_client.py", "worker/tests/test_gate.py"),
    *("worker/tests/test_guide.py", "worker/tests/test_run.py", "worker/tests/test_written.py"),
    *("supervisor/tests/faults", "supervisor/tests/test_large_runs.py", "supervisor/tests/test_streamed.py"),
    *("supervisor/tests/test_advice.py", "supervisor/tests/folders/test_programs.py", "worker/tests/test_openapi.py"),
    *("supervisor/tests/folders/test_turns_and_crashes.py", "worker/tests/test_folder_client.py"),
    *("supervisor/tests/sessions/test_notebook.py", "supervisor/tests/sessions/test_python.py"),
    *("supervisor/tests/sessions/test_browser.py", "worker/tests/test_session_client.py"),
    *("worker/tests/test_call_socket.py", "supervisor/tests/runtimes/test_ordinary_programs.py"),
    *("supervisor/tests/runtimes/test_serving_images.py", "reports/tests/test_runtimes.py"),
    *("reports/tests/test_team_probes.py", "worker/tests/mcp_server/test_tools.py"),
    "worker/tests/mcp_server/test_connection.py",
)
#: What this run of nox has done. Files in reports/out may be an earlier run's.
_done: set[str] = set()
_started: dict[str, Background] = {}
_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)
failures.list_at_exit(OUT)


@nox.session
def guest(session: nox.Session) -> None:
    """Starts to build the lab's base system, with the time that the sessions before `lab` leave idle."""
    if platform.machine() != "x86_64":
        session.skip("the lab's guest is x86-64")
    _start(session, "guest", "nice", *LAB, "linux-6.1")


@nox.session
def gather(session: nox.Session) -> None:
    """Starts the two runs that `battery` judges. Probes mostly wait, so they run beside the sessions in between."""
    _start_gathering(session)
    run = (sys.executable, "-m", "hw_probes", "run", "--json", "--pool-size=0")
    _start(session, "no_pool", *NO_WORKER, "sh", "-c", 'exec "$@" >"$0"', str(OUT / "no-pool.json"), *run)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, mypy on the source, the import contracts, and zig fmt."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run(*ZIG, "fmt", "--check", "supervisor/native", "adversaries/src")


@nox.session
def workflow(session: nox.Session) -> None:
    """actionlint on the GitHub Actions workflow."""
    if not (programs := builds.from_conda_forge("actionlint", ACTIONLINT)):
        session.skip("actionlint comes from conda-forge: put micromamba on PATH")
    session.run(str(programs / "actionlint"))


@nox.session
def native(session: nox.Session) -> None:
    """The Zig unit tests, and a check that the programs compile for aarch64."""
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        for name in ("launcher", "sandbox_init", "capability_shell", "workspace_helper"):
            source = str(ROOT / "supervisor" / "native" / f"{name}.zig")
            session.run(*ZIG, "test", source)
            session.run(*ZIG, "build-exe", "-fno-emit-bin", "-target", "aarch64-linux", source)


@nox.session
def tests(session: nox.Session) -> None:
    """pytest, as the current user, but for the battery. Arguments after -- go to pytest."""
    session.run("pytest", "-q", "-n", "5", "-m", "not battery", _junit(session), *session.posargs)


@nox.session
def compat(session: nox.Session) -> None:
    """Holds today's code to what the released build offered and stored. Arguments after -- go to pytest."""
    # The first run compiles the released native programs, which can take a slow machine minutes.
    session.run("pytest", "-q", "-n", "2", "--timeout=600", "compat/tests", _junit(session), *session.posargs)


@nox.session
def compat_samples(session: nox.Session) -> None:
    """Makes the released build write compat/samples again."""
    session.run(sys.executable, "-m", "baseline", env={"PYTHONPATH": str(ROOT / "compat")})


@nox.session
def battery(session: nox.Session) -> None:
    """Makes this machine's cutover report, fails if a probe in it escaped, and runs the probes again with no pool."""
    _gather(session)
    allure = (f"--alluredir={OUT / 'allure'}", "--clean-alluredir")
    pytest = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "battery", _junit(session))
    records = [f"HUMANWORK_TEST_REPORT={OUT / 'cutover/report.dsse.json'}"]
    if "no_pool" in _started:
        _started["no_pool"].finish()
        records += [f"HUMANWORK_TEST_NO_POOL={OUT / 'no-pool.json'}"]
    _as_root(session, *records, *pytest, *allure, "probes/tests", *session.posargs)


@nox.session
def typescript(session: nox.Session) -> None:
    """Builds the TypeScript client and the example, and runs their tests. Arguments after -- go to pytest."""
    for folder in ("worker/typescript", "examples/typescript"):
        with session.chdir(ROOT / folder):
            session.run("npm", "ci", "--no-audit", "--no-fund", silent=True)
            session.run("npm", "run", "build", silent=True)
    nodes = [str(path / "node") for version in NODE_VERSIONS if (path := builds.from_conda_forge("nodejs", version))]
    if not nodes:
        session.warn("only the Node on PATH is tested; the others come from conda-forge, so put micromamba on PATH")
    tests = ("examples", "worker/typescript/tests", _junit(session), *session.posargs)
    session.run("pytest", "-q", *tests, env={"HUMANWORK_TEST_NODES": os.pathsep.join(nodes)})


@nox.session
def mcp(session: nox.Session) -> None:
    """Uses `hw-sandbox mcp` through the official TypeScript SDK. `tests` does so through the Python one."""
    with session.chdir(ROOT / "worker/mcp-client"):
        session.run("npm", "ci", "--no-audit", "--no-fund", "--ignore-scripts", silent=True)
        session.run("node", "--test", "client.test.js")


@nox.session
def quick(session: nox.Session) -> None:
    """For daily work: lint, native, tests and battery."""
    for name in ("lint", "native", "gather", "tests", "battery"):
        session.notify(name)


@nox.session
def packaging(session: nox.Session) -> None:
    """pip installs the wheel, and the last commit by its git URL, into clean virtualenvs outside the checkout."""

    def install_and_run(source: str) -> bytes:
        with _scratch() as folder:
            subprocess.run([sys.executable, "-m", "venv", "venv"], cwd=folder, check=True)
            subprocess.run(["venv/bin/pip", "install", "--quiet", source], cwd=folder, check=True)
            job = ["venv/bin/hw-sandbox", "run", "--", "python3", "-c", "print(6 * 7)"]
            return subprocess.check_output(job, cwd=folder, stdin=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})

    sources = (str(_wheel()), f"git+{ROOT.as_uri()}")
    with ThreadPoolExecutor() as pool:
        for source, printed in zip(sources, pool.map(install_and_run, sources), strict=True):
            if printed != b"42\n":
                session.error(f"the install from {source} printed {printed!r}")
            session.log(f"{source} installs and runs")


@nox.session
def deb(session: nox.Session) -> None:
    """Builds the Debian package into dist/, and fails if lintian finds an error in it."""
    session.run("lintian", "--allow-root", "--fail-on=error", "--display-level=>=error", str(builds.package()))
    session.log(f"built {builds.package()}")


@nox.session
def other_user(session: nox.Session) -> None:
    """The tests again, on the installed wheel: as an ordinary user if we are root, and as root if we are not."""
    with _scratch() as folder:
        python = str(folder / "venv" / "bin" / "python")
        session.run("uv", "venv", "--quiet", "--python", sys.executable, str(folder / "venv"))
        wanted = [f"{_wheel()}[battery,postgres]", "hypothesis", "pytest-timeout", "-c", payload.pins(folder)]
        options = ["--quiet", "--compile-bytecode", "--link-mode=copy", "--python", python]
        session.run("uv", "pip", "install", *options, *wanted, env={"UV_SYSTEM_CERTS": "1"})
        # Root may run what lies here, so no umask may leave it open to others.
        (folder / "tests").mkdir(mode=0o755)
        payload.copy_tests(folder / "tests")
        become = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups") if IS_ROOT else AS_ROOT
        environment = ("env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8", "PYTHONDONTWRITEBYTECODE=1")
        if IS_ROOT:
            os.chown(folder / "tests", 65534, 65534)
        with session.chdir(folder / "tests"):
            pytest = [python, "-m", "pytest", "-q", "-n", "4", "-p", "no:cacheprovider", *session.posargs]
            pytest += ["--junitxml=junit.xml"]
            pytest += [f"--ignore={path}" for path in SAME_FOR_EVERY_USER]
            try:
                session.run(*become, *environment, *pytest)
            finally:
                if Path("junit.xml").exists():
                    shutil.copyfile("junit.xml", _junit(session).removeprefix("--junitxml="))
                session.run(*become, "rm", "-rf", ".hypothesis")


@nox.session
def boot(session: nox.Session) -> None:
    """Starts `lab` in the background. That session then waits for it."""
    _start_lab(session, "lab", "linux-6.1", "deploy", _add_package)


@nox.session
def lab(session: nox.Session) -> None:
    """Deploys the wheel in a QEMU guest, and runs the host-gated tests there. Arguments after -- go to pytest."""
    if not session.posargs:
        _done.add("lab")
    _run_lab(session, "linux-6.1", "deploy", _add_package)


@nox.session
def lab_upgrade(session: nox.Session) -> None:
    """In the lab: `hw-host` refused and interrupted, an upgrade from 0.1.0, a rollback, and removing the package."""
    _run_lab(session, "linux-6.1", "upgrade", _add_package, payload.add_released)


@nox.session
def lab_kernel(session: nox.Session) -> None:
    """`lab` on Debian's Linux 6.12, where the AppArmor profile is tried too."""
    _run_lab(session, "linux-6.12", "deploy", _add_package, lambda folder: payload.add_apparmor_4(folder, AS_ROOT))


@nox.session
def lab_aarch64(session: nox.Session) -> None:
    """Qualifies an aarch64 guest from the wheel: the workloads, the battery and its control."""
    session.run(str(ROOT / "dev"), "setup", "qemu-system-arm", "qemu-user-static")
    session.posargs[:] = session.posargs or ["-k", "test_the_build_qualifies"]
    _run_lab(session, "aarch64", "deploy")


@nox.session
def lab_kubernetes(session: nox.Session) -> None:
    """Builds the image, and runs the shipped DaemonSet on a real cluster of one node, in the lab."""
    session.run(str(ROOT / "dev"), "setup", "buildah", "catatonit")
    _run_lab(session, "kubernetes", "kubernetes", lambda folder: payload.add_kubernetes(folder, AS_ROOT))


def _add_package(folder: Path) -> None:
    shutil.copy(builds.package(), folder)


def _run_lab(session: nox.Session, system: str, scenario: str, *additions: Callable[[Path], None]) -> None:
    if session.name not in _started:
        _start_lab(session, session.name, system, scenario, *additions)
    if _started[session.name].finish():
        session.error(f"see {OUT / session.name / 'console.log'}")


def _start_lab(session: nox.Session, name: str, system: str, scenario: str, *additions: Callable[[Path], None]) -> None:
    """The results land in reports/out, under that name."""
    if platform.machine() != "x86_64":
        session.skip("NO_GO: the lab needs an x86-64 host")
    results, machine = OUT / name, SYSTEMS[system].processor.machine
    shutil.rmtree(results, ignore_errors=True)
    results.mkdir(parents=True)
    folder = _until_exit.enter_context(_scratch()) / "payload"
    wheel = _wheel() if machine == platform.machine() else builds.wheel_for(machine)
    payload.make(folder, scenario, machine, wheel, session.posargs)
    for add in additions:
        add(folder)
    _start(session, name, *LAB, system, str(folder), str(results))


@nox.session
def trials(session: nox.Session) -> None:
    """Takes each wall of this machine away in turn, and records what the probes notice, for `knockout`."""
    _try_walls(session)


@nox.session
def knockout(session: nox.Session) -> None:
    """Fails if no probe notices that some wall is gone. The lab's last results add its rows."""
    _try_walls(session)
    lab_ran = ["--lab-ran"] * ("lab" in _done)
    _matrix(session, OUT / "knockout.jsonl", "judge", str(OUT / "trials.jsonl"), str(OUT / "lab"), *lab_ran)


def _try_walls(session: nox.Session) -> None:
    if "trials" not in _done:
        _matrix(session, OUT / "trials.jsonl", "try")
        _done.add("trials")


def _matrix(session: nox.Session, output: Path, *arguments: str) -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    python = ("env", f"PYTHONPATH={ROOT / 'probes'}", "PYTHONDONTWRITEBYTECODE=1", sys.executable)
    with output.open("w") as records:
        session.run(*AS_ROOT, *python, "-m", "knockout.matrix", *arguments, stdout=records, stderr=None)


@nox.session
def report(session: nox.Session) -> None:
    """The Allure report, and the cutover pages of this machine and of the lab. Fails on an unexpected blocker."""
    _gather(session)
    attached = _allure(session)
    if (OUT / "knockout.jsonl").exists():
        attached += ["--knockout", str(OUT / "knockout.jsonl")]
    here = _check(session, OUT / "cutover", attached)
    faults = sorted(BUILD_FAULTS.intersection(here))
    if "lab" in _done or (OUT / "lab/cutover").exists():
        trusted = ["--trusted-key", str(OUT / "lab/cutover/trusted-key")]
        in_lab = _check(session, OUT / "lab/cutover", [*attached, *trusted])
        if "lab" in _done and in_lab != LAB_BLOCKERS:
            faults.append(f"the lab's blockers are {in_lab}")
    if faults:
        session.error(f"this NO_GO is not the expected one: {', '.join(faults)}")


@nox.session
def scorecard(session: nox.Session) -> None:
    """The same adversaries under each peer that is installed."""
    session.run(*AS_ROOT, "env", f"PATH={os.environ['PATH']}", sys.executable, "-B", "-m", "hw_probes.scorecard")


@nox.session
def bench(session: nox.Session) -> None:
    """Measures the figures in docs/performance.md. Arguments after -- go to the benchmark."""
    session.run(sys.executable, "-m", "hw_probes.bench", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Keeps a stack under load, and looks for leaks. Arguments after -- go to the soak test."""
    session.run(*AS_ROOT, sys.executable, "-B", "-m", "hw_probes.soak", *session.posargs)


@nox.session
def fixtures(session: nox.Session) -> None:
    """Writes the version 2 cases in evidence-fixtures/ again. The version 1 cases are released, and never change."""
    session.run(sys.executable, "-m", "hw_probes.fixtures", "evidence-fixtures")


def _as_root(session: nox.Session, *argv: str) -> None:
    """Only root can probe the proxy. What it writes in reports/out is handed back."""
    try:
        session.run(*AS_ROOT, *NO_WORKER, *argv)
    finally:
        _hand_back(session)


def _hand_back(session: nox.Session) -> None:
    session.run(*AS_ROOT, "chown", "-R", f"{os.getuid()}:{os.getgid()}", str(OUT), log=False)


def _start(session: nox.Session, name: str, *argv: str) -> None:
    session.run(*AS_ROOT, "true", log=False)  # sudo asks for its password now, and not in the background
    _started[name] = Background([*AS_ROOT, *argv])


def _junit(session: nox.Session) -> str:
    (OUT / "junit").mkdir(parents=True, exist_ok=True)
    return f"--junitxml={OUT / 'junit' / session.name}.xml"


def _start_gathering(session: nox.Session) -> None:
    shutil.rmtree(OUT / "cutover", ignore_errors=True)
    OUT.mkdir(parents=True, exist_ok=True)
    command = (sys.executable, "-m", "hw_reports", "report", "--out", str(OUT / "cutover"), "--wheel", str(_wheel()))
    _start(session, "gather", *NO_WORKER, *command)


def _gather(session: nox.Session) -> None:
    """Makes this machine's cutover report, once for all the sessions of a run."""
    if "gather" not in _done:
        if "gather" not in _started:
            _start_gathering(session)
        status = _started["gather"].finish()
        _hand_back(session)
        if status not in (0, 1):
            session.error(f"hw-cutover report ended with the status {status}")
        _done.add("gather")


def _allure(session: nox.Session) -> list[str]:
    """Makes allure.html from the results that there are, and returns the options that link to it."""
    if not (results := [str(path) for path in (OUT / "allure", OUT / "lab/allure") if path.exists()]):
        return []
    with _scratch() as folder, session.chdir(shutil.copytree(ROOT / "reports/allure", folder / "tool")):
        session.run("npm", "ci", "--ignore-scripts", silent=True)
        options = ["--single-file", "--name", "Humanwork sandbox", "--output", "out"]
        session.run("node_modules/.bin/allure", "generate", *options, *results, env={"ALLURE_NO_ANALYTICS": "true"})
        shutil.copy("out/index.html", OUT / "allure.html")
    return ["--allure", str(OUT / "allure.html")]


def _check(session: nox.Session, folder: Path, options: list[str]) -> list[str]:
    """Verifies the report in `folder`, writes its page, and returns its blockers."""
    command = ("hw-cutover", "check", str(folder / "report.dsse.json"), "--json", "--page", str(folder / "index.html"))
    printed = session.run(*command, *options, silent=True, stderr=None, success_codes=(0, 1))
    summary = json.loads(str(printed))
    session.log(f"{summary['verdict']} ({', '.join(summary['blockers'])}): {summary['page']}")
    return list(summary["blockers"])
