"""Which programs an operation may launch."""

import pytest

from hw_spec.allowlist import narrow
from hw_spec.errors import InputError
from hw_spec.manifest import Runtime

RUNTIME = Runtime.from_wire({"path": ["/usr/bin", "/bin"], "programs": ["git", "/usr/bin/make", "/opt/tool"]})


@pytest.mark.parametrize(
    ("narrowed", "paths"),
    [
        (None, {"/usr/bin/git", "/bin/git", "/usr/bin/make", "/opt/tool"}),
        ([], set()),
        (["/bin/git"], {"/bin/git"}),
        # The bare name also stands for /bin/make, which the runtime does not offer.
        (["make"], {"/usr/bin/make"}),
    ],
)
def test_a_dispatch_can_only_narrow_the_runtimes_list(narrowed, paths):
    allowlist = narrow(RUNTIME, narrowed)
    assert allowlist.paths == paths
    assert allowlist.programs == (RUNTIME.programs if narrowed is None else narrowed)


@pytest.mark.parametrize(
    ("runtime", "name"), [(RUNTIME, "dd"), (RUNTIME, "tool"), (RUNTIME, "/bin/make"), (None, "git")]
)
def test_a_name_that_the_runtime_lacks_is_refused(runtime, name):
    with pytest.raises(InputError, match=f"^executableAllowlist: it can only narrow .* lacks '{name}'"):
        narrow(runtime, [name])


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        ("git", "use one of: make"),
        ("/bin/make", "use one of: make"),
        ("sh", "no raw shell"),
        ("make all", "no raw shell"),
    ],
)
def test_a_program_off_the_list_is_refused_with_advice(program, advice):
    allowlist = narrow(RUNTIME, ["make"])
    allowlist.require("make")
    allowlist.require("/usr/bin/make")
    with pytest.raises(InputError, match=f"^args.argv: '{program}' is not on the executable allowlist; .*{advice}"):
        allowlist.require(program)


def test_an_operation_with_no_runtime_may_launch_nothing():
    with pytest.raises(InputError, match="not on the executable allowlist"):
        narrow(None, None).require("/usr/bin/git")
