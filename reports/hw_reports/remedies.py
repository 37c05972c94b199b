"""What clears each blocker, and who can do it. A missing primitive comes with doctor's own fix."""

import re

from hw_spec import cosign
from hw_spec.doctor import DoctorRecord
from hw_spec.wire import WireModel

OPERATOR = "the host's operator"
_SECURITY = "the security team"
_DEVELOPERS = "the sandbox's developers"
_RELEASE = "the release manager"
_SIGNERS = "the ADR's signers"
_AGAIN = "qualify the host again, with `hw-host qualify`"

REMEDIES = {
    "probe_escaped": (_SECURITY, "do not release this build; run hw-battery run --only PROBE, and repair the wall"),
    "probe_broken": (_SECURITY, "run hw-battery run --only PROBE, and find out why it got an unexpected answer"),
    "probe_skipped": (OPERATOR, f"give the host what the probe needs, and {_AGAIN}"),
    "probe_missing": (OPERATOR, _AGAIN),
    "runtime_probe_escaped": (
        _SECURITY,
        "do not serve this runtime; run hw-battery run --runtime NAME --only PROBE, and repair the wall",
    ),
    "runtime_probe_broken": (
        _SECURITY,
        "run hw-battery run --runtime NAME --only PROBE, and find out why it got an unexpected answer",
    ),
    "runtime_exposes_secrets": (
        OPERATOR,
        f"give the runtime an image, binds and variables that leave out what was found, and {_AGAIN}",
    ),
    "runtime_not_probed": (OPERATOR, _AGAIN),
    "control_did_not_fail": (
        _SECURITY,
        "run hw-battery run --target wide-open; a probe that cannot fail proves nothing",
    ),
    "fixtures_failed": (_DEVELOPERS, "repair the verifier, or reinstall the wheel if its fixtures are damaged"),
    "workload_failed": (_DEVELOPERS, "run hw-battery run --workloads, and repair the runtime that refuses the program"),
    "development_mode": (OPERATOR, "deploy the build as deploy.md says, and report on that host"),
    "supervisor_unavailable": (OPERATOR, "start both units; see journalctl -u hw-supervisor -u hw-worker"),
    "primitive_unchecked": (OPERATOR, "run hw-supervisor doctor as root, and clear what it names first"),
    "evidence_from_another_build": (_RELEASE, f"restart both units from the release that is installed, and {_AGAIN}"),
    "evidence_from_another_manifest": (_RELEASE, f"restart the supervisor with the manifest to serve, and {_AGAIN}"),
    "evidence_from_another_host": (_RELEASE, f"on the host in question, {_AGAIN}"),
    "evidence_stale": (_RELEASE, f"check the clock, and {_AGAIN}"),
    "wheel_unknown": (_RELEASE, "install from a wheel, and name it with --wheel if it has moved since"),
    "signing_key_missing": (_RELEASE, "make a key with hw-cutover key, or name yours with --key"),
    cosign.BLOCKER: (_SIGNERS, cosign.REMEDY),
    cosign.AMENDMENT_BLOCKER: (_SIGNERS, cosign.AMENDMENT_REMEDY),
    cosign.NOT_SHIPPED_BLOCKER: (OPERATOR, cosign.NOT_SHIPPED_REMEDY),
    "lab_run": (_RELEASE, "qualify the host that is to take the traffic, and check that host's report"),
    "host_not_expected": (_RELEASE, "check the report of the host that you mean"),
    "wheel_not_expected": (_RELEASE, f"install the wheel that you mean, and {_AGAIN}"),
    "signer_not_expected": (_SECURITY, "ask each signer for their fingerprint, and find out whose keys signed"),
}
_UNKNOWN = (OPERATOR, "see blockers.md, and journalctl -u hw-supervisor")

#: Reports of earlier releases hold advice that could harm a host, in doctor's fixes and in causes. It is not repeated.
_WITHDRAWN_FIX = re.compile(r"chown root:|chmod o\+x|sudo chmod|swapoff|sysctl --system")
_WITHDRAWN_ASIDE = re.compile(r" \((chown it to root|chmod go-w)\)")


class Blocker(WireModel):
    name: str
    causes: list[str]
    remedy: str
    #: Who can clear it.
    owner: str


def blocker(name: str, causes: list[str], doctor: DoctorRecord) -> Blocker:
    fixes = {check.name: (OPERATOR, check.fix) for check in doctor.checks if check.fix}
    owner, remedy = (fixes | REMEDIES).get(name, _UNKNOWN)
    if _WITHDRAWN_FIX.search(remedy):
        remedy = "run this release's hw-supervisor doctor on that host, and follow its fix"
    causes = list(dict.fromkeys(_WITHDRAWN_ASIDE.sub("", cause) for cause in causes))
    return Blocker(name=name, causes=causes, remedy=remedy, owner=owner)
