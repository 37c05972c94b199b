"""Project quotas, on both filesystems."""

import signal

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


@pytest.mark.parametrize("kind", ["xfs", "ext4"])
def test_a_lasting_folder_has_its_own_quota_until_its_run_is_closed(rig, eventually, kind):
    text = (
        rig.prepare(kind, amended=True)
        .manifest.read_text()
        .replace("maxBytes = 4_294_967_296", f"maxBytes = {4 * MIB}")
    )
    rig.manifest.write_text(text.replace("maxEntries = 300_000", "maxEntries = 50"))
    run = rig.serve().run("lab", persistent=True)
    before = run.write("kept", b"x").tree_hash_after
    top = rig.root / "folders/lab" / run.run_id / "run"
    for script in ("mkdir d; head -c 64M /dev/zero >d/f; true", "mkdir d; cd d; touch $(seq 500); true"):
        result = shell(run, script)
        assert (result.reason, result.unenforced, result.cleanup.complete) == ("folder_full", [], True), script
        assert (result.folder_limits.max_bytes, result.folder_limits.max_entries) == (4 * MIB, 50)
        files = list((top / "d").iterdir())
        assert (len(files) < 70, sum(file.stat().st_size for file in files) < 6 * MIB) == (True, True)
        assert (run.read("kept"), run.remove("d").tree_hash_after) == (b"x", before)
    assert shell(run, "exec 3>f; rm f; head -c 64M /dev/zero >&3; sleep 60").reason == "folder_full"

    project = int(rig.sh(f"lsattr -p {top}/kept").split()[0])
    rig.stop(signal.SIGKILL)
    rig.serve()
    assert (project in rig.limited_projects(), run.read("kept"), rig.leftovers()) == (True, b"x", [])
    run.close()
    assert not top.exists()
    rig.stop()
    rig.serve()
    eventually(lambda: project not in rig.limited_projects())
