"""No remedy, followed to the letter, harms the host."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

from hw_reports import files
from hw_spec.config import SupervisorConfig
from hw_spec.errors import InputError
from hw_supervisor.host import paths, signing

PACKAGES = ("hw_client", "hw_egress", "hw_guest", "hw_helpers", "hw_probes", "hw_reports", "hw_spec")
PACKAGES += ("hw_host", "hw_images", "hw_supervisor", "hw_worker")
RISKY = re.compile(
    r"\b(chmod|chown|chgrp|chattr|setfacl|setcap|rm -|mkfs|swapoff|umount|setenforce|aa-disable|pkill|killall|"
    r"sysctl --system|core_pattern=|nft flush|iptables -F)"
)
#: Each was read, and acts only on a file that is known to be the operator's own.
REVIEWED = {
    "replace it, and run chmod 600 ",
    "copy it to a new folder under /opt, run chmod u-s,g-s on the copy, and set supervisor.bwrapPath to that",
}
#: These hold names of system calls, and the patterns of advice that is withdrawn.
NO_ADVICE = ("policy/syscalls.py", "hw_reports/remedies.py")


def test_no_message_names_a_risky_command_that_has_not_been_reviewed():
    found = set()
    for path in (path for name in PACKAGES for path in Path(import_module(name).__path__[0]).rglob("*.py")):
        if RISKY.search(source := path.read_text()) and not str(path).endswith(NO_ADVICE):
            texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
            found |= {text for text in texts if isinstance(text, str) and " " in text and RISKY.search(text)}
    remedies = import_module("hw_reports.remedies").REMEDIES
    found |= {remedy for _, remedy in remedies.values() if RISKY.search(remedy)}
    assert {text for text in found if "os.chmod(" not in text} == REVIEWED


@pytest.mark.parametrize("mode", [0o1777, 0o777, 0o775, 0o700])
def test_doctor_never_asks_for_a_change_to_a_shared_or_a_private_folder(open_folder, mode):
    open_folder.chmod(mode)
    failed = [str(each) for each in paths.check(open_folder / "root", [], []) if each.problem]
    assert "keep it outside that folder" in failed[-1]
    assert not RISKY.search(" ".join(failed))


@pytest.mark.parametrize(
    "read", [files.read_key, lambda path: signing.read_key(SupervisorConfig(signing_key=str(path)))]
)
def test_a_keys_path_is_one_word_of_its_remedy(tmp_path, read):
    files.make_key(path := tmp_path / "a b")
    path.chmod(0o644)
    with pytest.raises(InputError, match=re.escape(f"chmod 600 '{path}'")):
        read(path)
