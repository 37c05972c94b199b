"""Project quotas, on both filesystems."""

import pytest

from hw_spec.limits import MIB

pytestmark = pytest.mark.lab


def shell(run, script, **limits):
    recipe = f"all: ; @{script.replace('$', '$$')}"
    return run.exec(["make", "--eval", recipe], limits={"cpuMax": "100000 100000", "timeoutMs": 120_000} | limits)


@pytest.mark.parametrize("kind", ["xfs", "ext4"])
def test_each_cap_is_named_even_if_the_program_exits_0_and_is_released(rig, kind):
    rig.prepare(kind).manifest.write_text(rig.manifest.read_text().replace("maxEntries = 20_000", "maxEntries = 50"))
    assert rig.serve().health().blockers == ["adr_cosign_pending"]
    run, cap = rig.run(), {"workspaceOutputMaxBytes": 4 * MIB, "workspaceLogsMaxBytes": 4 * MIB}
    cases = {
        "head -c 64M /dev/zero >f; true": "workspace_output_limit",
        "head -c 64M /dev/zero >../logs/f; true": "workspace_logs_limit",
        "exec 3>f; rm f; head -c 64M /dev/zero >&3; sleep 60": "workspace_output_limit",
        "touch $(seq 500); true": "workspace_too_many_files",
        "for d in . ../logs /tmp; do head -c 3M /dev/zero >$d/f; done": "workspace_limit",
    }
    for script, reason in cases.items():
        result = shell(run, script, workspaceMaxBytes=8 * MIB, **cap)
        assert (result.reason, result.cleanup.complete) == (reason, True), script
    # XFS refuses all of it, and ext4 what lies past the hard limit.
    refused = shell(run, "fallocate -l 64M f", **cap)
    assert refused.reason == {"xfs": "exit_nonzero", "ext4": "workspace_output_limit"}[kind]
    assert rig.leftovers() == []


@pytest.mark.parametrize("kind", ["xfs", "ext4"])
def test_a_growing_file_under_its_cap_is_left_alone(rig, kind):
    """XFS would allocate ahead of it, and charge that to the quota."""
    rig.prepare(kind).serve()
    script = "exec 3>f; for i in $(seq 19); do head -c 1M /dev/zero >&3; done; sleep 1"
    result = shell(rig.run(), script, workspaceOutputMaxBytes=20 * MIB)
    assert (result.reason, result.outputs[0].size_bytes) == (None, 19 * MIB)


@pytest.mark.parametrize("kind", ["xfs", "ext4"])
def test_a_runs_store_has_a_quota_until_it_expires(rig, eventually, kind):
    text = rig.prepare(kind).manifest.read_text().replace("maxBytes = 1_073_741_824", "maxBytes = 1_048_576")
    text = text.replace("maxEntries = 100_000", "maxEntries = 10")
    rig.manifest.write_text(text)
    rig.serve()
    run = rig.run()
    run.write("d/kept", b"x")
    (project,) = rig.limited_projects()
    (blob,) = rig.root.glob("stores/lab/*/files/blobs/*")
    assert rig.sh(f"lsattr -p {blob}").split()[0] == str(project)
    assert shell(run, "head -c 8M /dev/zero >big").reason == "run_store_full"
    assert run.read("d/kept") == b"x"

    rig.stop()
    rig.manifest.write_text(text.replace("ttlSeconds = 86_400", "ttlSeconds = 1"))
    rig.serve()
    eventually(lambda: rig.limited_projects() == [])
    assert not blob.exists()
