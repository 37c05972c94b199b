"""The bwrap profile, and the mounts that it refuses."""

import os
import socket

import pytest

from hw_client.run import Run
from hw_spec.errors import InputError
from hw_spec.manifest import Runtime
from hw_supervisor.policy import profile
from hw_supervisor.policy.profile import Bind, RuntimeRoot
from hw_supervisor.runtimes.binds import MountPolicy
from hw_supervisor.runtimes.etc import write_etc

ROOT = "/var/lib/humanwork-sandbox"


def binds(*paths, key="binds"):
    return MountPolicy(ROOT).binds("r", Runtime.from_wire({"programs": ["x"], key: list(map(str, paths))}), "m.toml")


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/home", "/home/someone/project", "/root", "/root/.ssh", "/srv/.ssh", "/srv/x/.aws/credentials"),
        *("/run", "/var/run", "/var/run/docker.sock", "/var", "/etc", "/etc/ssl", "/etc/shadow", "/etc/passwd"),
        *(
            "/proc",
            "/sys/fs/cgroup",
            "/dev",
            "/tmp",
            "/workspace/x",
            "/runtime",
            ROOT,
            f"{ROOT}/runs/other",
            "/var/lib",
        ),
    ],
)
def test_a_forbidden_mount_is_refused(path):
    with pytest.raises(InputError, match=r"m.toml: runtimes.r.binds: .*(would expose|makes itself)"):
        binds(path)


@pytest.mark.parametrize("target", ["/", "/home", "/etc", "/run", "/var/run"])
@pytest.mark.parametrize("key", ["binds", "optionalBinds"])
def test_also_through_a_symlink(open_folder, target, key):
    (open_folder / "innocent").symlink_to(target)
    with pytest.raises(InputError, match="would expose"):
        binds(open_folder / "innocent", key=key)


@pytest.mark.parametrize("inside", [".git", "a/b/c/.ssh", "a/.aws", "a/docker.sock", "a/id_rsa", "id_ed25519"])
def test_also_through_a_parent_folder(open_folder, inside):
    (open_folder / inside).mkdir(parents=True)
    with pytest.raises(InputError, match=f"would expose .*{inside}"):
        binds(open_folder)


def test_a_dotenv_file_is_refused_and_a_virtualenv_of_that_name_is_not(open_folder):
    (open_folder / ".env").mkdir()
    assert Bind(str(open_folder), str(open_folder)) in binds(open_folder)
    (secrets := open_folder / ".env/.env").touch()
    for path in (open_folder, secrets):
        with pytest.raises(InputError, match="an application's secrets"):
            binds(path)


def test_a_socket_is_refused_under_any_name(open_folder):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(open_folder / "control"))
        for path in (open_folder, open_folder / "control"):
            with pytest.raises(InputError, match="a socket"):
                binds(path)


def test_the_path_that_was_checked_is_the_one_that_is_bound(open_folder):
    (open_folder / "v1").mkdir()
    (open_folder / "current").symlink_to("v1")
    assert Bind(f"{open_folder}/current", f"{open_folder}/v1") in binds(open_folder / "current")


def test_only_an_optional_bind_may_be_missing():
    assert binds("/opt/no-such-folder", key="optionalBinds") == binds()
    with pytest.raises(InputError, match="does not exist"):
        binds("/opt/no-such-folder")


def test_a_copy_obeys_the_mount_policy_and_takes_only_what_everyone_may_read(open_folder):
    with pytest.raises(InputError, match=r"runtimes.r.copies: .*would expose"):
        MountPolicy(ROOT).copies("r", Runtime.from_wire({"programs": ["x"], "copies": ["/etc/shad*"]}), "m.toml")
    (source := open_folder / "source").mkdir()
    for name, mode in (("public", 0o644), ("private", 0o600)):
        (source / name).touch()
        (source / name).chmod(mode)
    (source / "link").symlink_to("private")
    write_etc(open_folder / "etc", RuntimeRoot("r", copies=(Bind("/etc/app", str(source)),)))
    assert {path.name: path.is_symlink() for path in (open_folder / "etc/app").iterdir()} == {
        "public": False,
        "link": True,
    }


def test_a_copy_replaces_nothing_and_writes_through_no_link(open_folder):
    for name in ("first", "second/folder", "decoy"):
        (open_folder / name).mkdir(parents=True)
    for name in ("second/file", "second/folder/planted"):
        (open_folder / name).write_text("second")
    (open_folder / "decoy/file").write_text("decoy")
    (open_folder / "first/folder").symlink_to(open_folder / "decoy")
    (open_folder / "first/file").symlink_to(open_folder / "decoy/file")
    copies = tuple(Bind("/etc/app", str(open_folder / name)) for name in ("first", "second"))
    write_etc(open_folder / "etc", RuntimeRoot("r", copies=copies))
    assert {path.name: path.read_text() for path in (open_folder / "decoy").iterdir()} == {"file": "decoy"}


def test_the_profile_hash_follows_the_shape():
    usr = RuntimeRoot("a", (Bind("/usr", "/usr"),))

    def make(root, size):
        return profile.build.__wrapped__(root, None, size, None)

    assert make(usr, 1 << 20) == make(usr, 1 << 20)
    assert len({make(usr, 1 << 20).hash, make(usr, 1 << 21).hash, make(RuntimeRoot(), 1 << 20).hash}) == 3


def test_the_profile_hash_covers_the_names_bytes_and_links_of_copies(open_folder):
    (source := open_folder / "source").mkdir()
    root, hashes = RuntimeRoot("r", copies=(Bind("/etc/app", str(source)),)), []
    changes = [
        lambda: None,
        lambda: (source / "a").write_text("one"),
        lambda: (source / "a").write_text("two"),
        lambda: (source / "a").rename(source / os.fsdecode(b"\xff")),
        lambda: (source / "link").symlink_to("a"),
        lambda: ((source / "link").unlink(), (source / "link").symlink_to("b")),
        lambda: (source / "folder").mkdir(),
        lambda: None,
    ]
    for number, change in enumerate(changes):
        change()
        hashes.append(profile.build(root, write_etc(open_folder / str(number), root), 1 << 20, None).hash)
    assert (len(set(hashes)), hashes[-1]) == (len(changes) - 1, hashes[-2])


def test_the_root_is_synthetic(python):
    result = python("import os; print(*os.listdir('/')); print(*os.listdir('/etc')); print(open('/etc/passwd').read())")
    top, etc, *users = result.stdout.strip().splitlines()
    assert set(top.split()) - {"bin", "lib", "lib32", "lib64", "sbin", "sys", "var"} == {
        *("dev", "etc", "proc", "runtime", "tmp", "usr", "workspace")
    }
    assert {"passwd", "group", "nsswitch.conf"} <= set(etc.split())
    assert not {"shadow", "ssh", "hostname", "resolv.conf", "machine-id"} & set(etc.split())
    assert [user.split(":")[0] for user in users] == ["sandbox", "root", "nobody"]


def test_only_the_workspace_and_the_temporary_folders_are_mounted_writable(python):
    rows = [line.split() for line in python("print(open('/proc/mounts').read())").stdout.strip().splitlines()]
    writable = {point for _, point, kind, options, *_ in rows if options.startswith("rw")}
    devices = {point for point in writable if os.path.dirname(point) == "/dev" and point != "/dev/shm"}
    temporary = {"/tmp", "/dev/shm", "/workspace/tmp"}
    assert writable - devices - {"/var/tmp"} == {"/proc", *temporary, "/workspace/output", "/workspace/logs"}
    assert devices == {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts")}


def test_an_operator_can_add_a_runtime(own_stack, open_folder):
    (open_folder / "lib").mkdir()
    (open_folder / "lib/answer.py").write_text("print(42)")
    added = f'[runtimes.mine]\nbinds = ["/usr", "{open_folder}/lib"]\nprograms = ["python3"]\n'
    added += f'env = {{ PYTHONPATH = "{open_folder}/lib" }}\nlimits = {{ timeoutMs = 12345 }}\n'
    result = Run(own_stack(append=added).connect(), "o").exec(["python3", "-m", "answer"], runtime="mine")
    assert (result.stdout, result.limits.timeout_ms) == ("42\n", 12345)
