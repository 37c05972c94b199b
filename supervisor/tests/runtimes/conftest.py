"""Small images, made of the files of this host's Debian packages."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def remove(folder):
    subprocess.run(["chmod", "-R", "u+rwX", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def shelf():
    """Like `open_folder`, for what the tests share."""
    (folder := Path(tempfile.mkdtemp(prefix="hw-test-", dir="/var/tmp"))).chmod(0o755)
    yield folder
    remove(folder)


@pytest.fixture
def root(shelf):
    """A sandbox root that does not exist yet."""
    (parent := Path(tempfile.mkdtemp(dir=shelf))).chmod(0o755)
    return parent / "root"


@pytest.fixture(scope="session")
def debian(shelf):
    """A root file system laid out like the official images: tools in /usr/local, and a user with the uid 1000."""
    tree = shelf / "debian"
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in ("cat", "dash", "env", "find", "id", "sleep")]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    for path in {*programs, *libraries}:
        (place := tree / "usr" / path.removeprefix("/usr").lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, place)
    for name in os.listdir(tree / "usr"):
        (tree / name).symlink_to(f"usr/{name}")
    (tree / "usr/bin/sh").symlink_to("dash")
    files = {
        "etc/passwd": "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\nmail:x:8:8::/:/bin/sh\n",
        "etc/greeting.conf": "hello from the image\n",
        "etc/hostname": "builder\n",
        "etc/services": "echo 7/tcp\n",
        "opt/tool/bin/greet": "#!/usr/bin/env sh\ncat /etc/greeting.conf\n",
        "var/lib/tool/state": "kept\n",
        ".dockerenv": "",
    }
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)
    (tree / "opt/tool/bin/greet").chmod(0o700)
    for name in ("home", "proc", "tmp"):
        (tree / name).mkdir()
    return tree


@pytest.fixture
def copy_of_debian(debian, tmp_path):
    return shutil.copytree(debian, tmp_path / "copy", symlinks=True)


@pytest.fixture(scope="session")
def runtime(command):
    return lambda *arguments, **options: command("hw-supervisor", "runtime", *arguments, **options)


@pytest.fixture(scope="session")
def add(runtime):
    def added(root, *arguments):
        done = runtime("add", "--root", root, *arguments)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().splitlines()[-1]

    return added


@pytest.fixture(scope="session")
def oci(debian, shelf):
    """`debian` as an OCI layout with two layers, of which the second deletes a file. The tag `env` has variables."""
    if not (shutil.which("umoci") and shutil.which("skopeo")):
        pytest.skip("needs skopeo and umoci")
    script = f"""
        umoci init --layout oci && umoci new --image oci:plain
        echo gone >deleted && tar -cf one.tar deleted -C {debian} . && umoci raw add-layer --image oci:plain one.tar
        : >.wh.deleted && tar -cf two.tar .wh.deleted && umoci raw add-layer --image oci:plain two.tar
        umoci config --image oci:plain --tag env --config.env PATH=/opt/tool/bin:/usr/bin --config.env HOME=/root \\
            --config.env 'PRICE=$5 ${{cpus}}' --config.env LANG=en_US.UTF-8
    """
    subprocess.run(["sh", "-ec", script], cwd=shelf, check=True, capture_output=True)
    return shelf / "oci"
