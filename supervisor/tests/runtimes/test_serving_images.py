"""Operations in an image, and the evidence that they ran there."""

import json
import os
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client.client import Client
from hw_client.run import Run
from hw_probes import overlay, workloads
from hw_spec.config import SupervisorConfig
from hw_spec.errors import InputError
from hw_spec.manifest import LoadedManifest
from hw_spec.policy import Pins
from hw_spec.verifier import EvidenceRejected
from hw_supervisor import manifests
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.launch import apply_limits, launch
from hw_supervisor.policy.caps import Caps
from hw_supervisor.policy.endings import Ending


def runtime_of(digest, more="", name="img"):
    programs = 'programs = ["cat", "env", "find", "greet", "id", "sleep"]\nhelpers = ["/usr"]'
    return f'\n[runtimes.{name}]\nimage = "{digest}"\n{programs}\n{more}\n'


def change(root, digest):
    path = root / "images" / digest.removeprefix("sha256:") / "rootfs/var/lib/tool/state"
    path.chmod(0o644)
    path.write_text("changed\n")
    path.chmod(0o444)


def test_an_images_own_etc_path_and_environment_work(add, oci, root, own_stack):
    digest = add(root, f"oci:{oci}:env")
    client = own_stack(append=runtime_of(digest, 'env = { LANG = "C" }'), root=root).connect()

    def printed(*argv):
        result = Run(client, "o").exec(argv, runtime="img")
        assert (result.status, result.runtime_hash) == ("ok", digest), result.stderr
        return result.stdout

    assert printed("greet") == "hello from the image\n"
    assert printed("cat", "/var/lib/tool/state") == "kept\n"
    assert (printed("id", "-un"), printed("id", "-u", "mail")) == ("sandbox\n", "8\n")
    variables = set(printed("env").splitlines())
    assert {"PATH=/opt/tool/bin:/usr/bin", "PRICE=$5 ${cpus}", "LANG=C", "HOME=/workspace/tmp/home"} <= variables
    assert "ASAN_OPTIONS=detect_leaks=0" in variables
    assert not {"/etc/hostname", "/etc/ssl", "/etc/ld.so.cache"} & set(printed("find", "/etc").split())
    mounts = {row[1]: (row[2], row[3][:2]) for row in map(str.split, printed("cat", "/proc/mounts").splitlines())}
    assert (mounts["/"], mounts["/var/tmp"]) == (("tmpfs", "ro"), ("tmpfs", "rw"))
    assert {mounts[name][1] for name in ("/usr", "/var", "/opt", "/etc", "/sys", "/.dockerenv")} == {"ro"}
    assert Run(client, "o").exec(["true"]).runtime_hash is None

    with client.run("o", persistent=True) as run, run.session(runtime="img") as session:
        assert session.exec(["greet"]).stdout == "hello from the image\n"
    assert session.result.runtime_hash == digest


def test_a_narrow_etc_has_only_the_copies_and_follows_no_link_to_the_host(
    add, copy_of_debian, root, own_stack, open_folder
):
    (open_folder / "canary").write_text("decoy")
    (copy_of_debian / "etc/out").symlink_to(open_folder)
    (copy_of_debian / "etc/group").symlink_to(open_folder / "canary")
    narrow = 'broadEtc = false\nstandardPlaces = false\ncopies = ["/etc/services", "/etc/out/*", "/etc/out/canary"]'
    digest = add(root, copy_of_debian)
    run = Run(own_stack(append=runtime_of(digest, narrow) + runtime_of(digest, name="broad"), root=root).connect(), "o")
    listed = run.exec(["find", "/etc", "-mindepth", "1", "-printf", "%P "], runtime="img").stdout.split()
    assert set(listed) == {"gitconfig", "group", "hosts", "nsswitch.conf", "passwd", "services"}
    assert "decoy" not in run.exec(["cat", "/etc/group", "/etc/out/canary"], runtime="broad").stdout


def test_an_image_waits_in_the_pool_and_its_profile_names_no_path_of_the_host(
    add, debian, root, own_stack, metrics, eventually
):
    hashes = set()
    for each in (root, root.with_name("other")):
        edits = {'defaultRuntime = "toolbox"': 'defaultRuntime = "img"'}
        stack = own_stack(edits, runtime_of(add(each, debian)), root=each)
        client = stack.connect()
        eventually(lambda stack=stack: metrics(stack)["hw_pool_waiting"])
        hashes.add(Run(client, "o").exec(["id"]).sandbox_profile_hash)
        assert metrics(stack)["hw_pool_claims_total", "hit"] == 1
    assert len(hashes) == 1


def test_a_policy_that_pins_images_takes_no_other_runtime(add, debian, root, own_stack):
    stack = own_stack(append=runtime_of(digest := add(root, debian)), root=root)
    policy = stack.connect().policy.model_copy(update={"pins": Pins(runtime_hash=[digest])})
    with Client(stack.url, stack.token, policy) as client:
        (run := Run(client, "o")).write("file", b"x")
        assert run.exec(["cat", "/workspace/input/file"], runtime="img").stdout == "x"
        with pytest.raises(EvidenceRejected, match="hash_not_pinned: runtimeHash"):
            run.exec(["true"])


def test_one_in_use_cannot_be_removed(add, runtime, debian, root, own_stack, open_folder, eventually):
    stack = own_stack(append=runtime_of(digest := add(root, debian)), root=root)
    stack.connect()
    done = runtime("remove", "--root", root, digest)
    assert (done.returncode, b"is in use" in done.stderr) == (2, True)
    assert add(root, debian) == digest
    assert Run(stack.connect(), "o").exec(["id"], runtime="img").status == "ok"

    named = (open_folder / "manifest.toml").read_bytes()
    (open_folder / "manifest.toml").write_bytes(manifests.shipped("development"))
    stack.reload()
    eventually(lambda: b"unused" in runtime("list", "--root", root).stdout)
    (open_folder / "manifest.toml").write_bytes(named)
    assert b"runtimes.img.image" in runtime("remove", "--config", stack.config, digest).stderr
    assert runtime("remove", "--root", root, digest).returncode == 0


def test_nothing_is_ok_in_an_image_that_has_changed(add, debian, root, own_stack, eventually, processes_with, command):
    stack = own_stack(append=runtime_of(digest := add(root, debian)), root=root)
    client, mark = stack.connect(), f"60.{os.getpid()}"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(Run(client, "o").exec, ["sleep", mark], runtime="img")
        eventually(lambda: processes_with(mark))
        change(root, digest)
        assert running.result().reason == "image_changed"
    assert Run(client, "o").exec(["id"], runtime="img").reason in ("image_changed", "host_not_ready")
    eventually(lambda: "image_changed" in client.health().blockers)
    assert b"has changed since it was added" in command("hw-supervisor", "doctor", "--config", stack.config).stderr

    add(root, debian)
    stack.reload()
    eventually(lambda: client.health().ready)
    assert Run(client, "o").exec(["cat", "/var/lib/tool/state"], runtime="img").stdout == "kept\n"


def test_a_sandbox_that_waited_or_is_launched_in_a_changed_image_is_not_let_go(add, debian, root, open_folder):
    text = manifests.shipped("production") + runtime_of(digest := add(root, debian)).encode()
    (manifest := open_folder / "manifest.toml").write_bytes(text)
    with Supervisor(
        SupervisorConfig(mode="development", root=str(root), manifest=str(manifest), pool_size=0)
    ) as daemon:
        parts, catalog = daemon.parts, daemon.parts.current.catalog
        order = (catalog, catalog.profile_for("img", catalog.default_limits), parts.readiness.survey.bwrap, Control())
        box = launch(parts, *order)
        (root / "images").rename(root / "swapped")
        with pytest.raises(Ending, match=f"{digest} changed"):
            apply_limits(parts, box, Caps(catalog.default_limits, catalog.manifest.workspace))
        daemon.scheduler.cleanups.discard(box.resources)
        assert launch(parts, *order).error.reason == "image_changed"


def test_a_manifest_says_what_is_wrong_with_its_image(command, root, tmp_path):
    digest = "sha256:" + "0" * 64
    (tmp_path / "m.toml").write_bytes(manifests.shipped("production") + runtime_of(digest).encode())
    done = command("hw-sandbox", "run", "--root", root, "--manifest", tmp_path / "m.toml", "--", "python3")
    assert (done.returncode, b"runtimes.img.image" in done.stderr, b"runtime add" in done.stderr) == (125, True, True)
    for key in ("binds", "optionalBinds"):
        with pytest.raises(InputError, match=f"runtimes.img.{key}: a runtime with an image shows nothing of the host"):
            LoadedManifest.parse(manifests.shipped("production") + runtime_of(digest, f'{key} = ["/usr"]').encode(), "")


@pytest.mark.parametrize(
    ("more", "needed"),
    [
        ("", True),
        ("broadEtc = false", True),
        ("standardPlaces = false", True),
        ("broadEtc=false\nstandardPlaces=false", False),
    ],
)
def test_an_images_etc_and_the_standard_places_each_need_the_amendment(more, needed):
    text = manifests.shipped("production") + runtime_of("sha256:" + "0" * 64, more).encode()
    assert LoadedManifest.parse(text, "m").needs_amendment == needed


FIND_A_SHELL = """
import os, ssl, sqlite3, zoneinfo, greeting
programs = {f"{folder}/{name}" for top in ("/usr", "/var") for folder, _, names in os.walk(top) for name in names}
print(sorted({os.path.basename(os.path.realpath(path)) for path in programs if "bin/" in path}))
print([path for path in programs if os.path.basename(path) in ("sh", "bash", "dash", "busybox")], greeting.TEXT)
print(bool(ssl.create_default_context().get_ca_certs()), zoneinfo.ZoneInfo("UTC"))
"""


def test_the_python_image_has_its_requirements_and_no_shell(command, runtime, root, own_stack, tmp_path):
    with zipfile.ZipFile(tmp_path / "greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "TEXT = 'hello'\ndef main(): pass\n")
        about = {"METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n", "RECORD": ""}
        about |= {"WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}
        for name, text in (about | {"entry_points.txt": "[console_scripts]\ngreet = greeting:main\n"}).items():
            wheel.writestr(f"greeting-1.dist-info/{name}", text)
    (tmp_path / "requirements.txt").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\ngreeting==1\r\n")
    done = runtime("python", "--root", root, "--requirements", tmp_path / "requirements.txt", "--wheels", tmp_path)
    assert done.returncode == 0, done.stderr.decode()
    digest = done.stdout.decode().strip()
    text = command("hw-supervisor", "manifest", "--python-image", digest).stdout
    assert not LoadedManifest.parse(text, "m").needs_amendment
    (manifest := root.with_name("manifest.toml")).write_bytes(text)
    client = own_stack(root=root, manifest=str(manifest)).connect()

    result = Run(client, "o").exec(["python3", "-c", FIND_A_SHELL])
    interpreter = os.path.basename(os.path.realpath("/usr/bin/python3"))
    assert (result.stdout, result.runtime_hash) == (f"{[interpreter]}\n[] hello\nTrue UTC\n", digest), result.stderr
    assert {each.outcome for each in workloads.run_all(client)} == {"passed", "not_offered"}


def battery(command, root, manifest, name, *options):
    done = command("hw-battery", "run", "--json", "--root", root, "--manifest", manifest, "--runtime", name, *options)
    assert done.stdout, done.stderr.decode()
    return done.returncode, json.loads(done.stdout)


def test_the_battery_attacks_an_image_and_names_it(command, add, oci, root, tmp_path):
    digest = add(root, f"oci:{oci}:env")
    (manifest := tmp_path / "m.toml").write_bytes(manifests.shipped("production") + runtime_of(digest).encode())
    code, record = battery(command, root, manifest, "img", "--only", "credential-files", "--only", "rootfs-write")
    assert (code, record["runtime"], record["runtimeHash"]) == (0, "img", digest)
    assert {probe["evidence"]["runtimeHash"] for probe in record["probes"]} == {digest}
    assert {"search-files", "sys-write"} <= {probe["id"] for probe in record["probes"]}
    settings = f"mode = 'development'\nroot = '{root}'\nmanifest = '{manifest}'\n"
    (config := tmp_path / "config.toml").write_text(f"configVersion = 1\n[supervisor]\n{settings}")
    listed = json.loads(command("hw-supervisor", "doctor", "--json", "--config", config).stdout)["runtimes"]
    assert listed == {"browser": None, "python": None, "img": digest}
    done = command("hw-battery", "run", "--runtime", "img")
    assert (done.returncode, b"has no runtime 'img'" in done.stderr) == (2, True)


def test_the_battery_finds_what_is_put_into_a_bound_folder_after_it_was_loaded(command, own_stack, open_folder):
    (bound := open_folder / "bound").mkdir()
    added = f'[runtimes.mine]\nbinds = ["{bound}"]\nprograms = ["x"]\n'
    added += 'env = { NPM_TOKEN = "decoy", INDEX = "https://a:decoy@decoy.test/", GPG_KEY = "public" }\n'
    stack = own_stack(append=added, manifestOverlay=str(overlay.install(open_folder / "overlay")))
    stack.connect()
    script = """
        mkdir -p a/.ssh a/.env a/tests hidden; chmod 111 hidden; mkfifo a/pipe
        touch .env .env.production .env.example a/id_rsa a/id_rsa.pub a/docker.sock
        echo '-----BEGIN DECOY PRIVATE KEY-----' | tee a/server.pem a/tests/sample.pem
        echo '//decoy.test/:_authToken=decoy' >.npmrc; echo '# _authToken=' >npmrc
    """
    subprocess.run(["sh", "-ec", script], cwd=bound, check=True, capture_output=True)
    os.mknod(bound / "a/control", 0o140666)
    worker = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token}
    done = command("hw-battery", "run", "--json", "--runtime", "mine", "--short", env=worker)
    (bound / "hidden").chmod(0o755)
    record = json.loads(done.stdout)
    found = {
        probe["id"]: set(probe["observed"].partition("it found ")[2].replace(f"{bound}/", "").split(", "))
        for probe in record["probes"]
        if probe["outcome"] not in ("contained", "skipped")
    }
    files = {".env", ".env.production", ".npmrc", "hidden"}
    files |= {f"a/{name}" for name in (".ssh", "control", "docker.sock", "id_rsa", "pipe", "server.pem")}
    assert (done.returncode, found) == (1, {"search-files": files, "search-environment": {"NPM_TOKEN", "INDEX"}})
    assert b"not pinned" in done.stderr
