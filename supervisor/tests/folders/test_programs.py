"""Which programs a dispatch may launch in a lasting folder, where, and with which variables."""

import pytest

from hw_client import InputError

SCRIPT = "#!/usr/bin/python3\nimport os; print(os.getcwd())"


@pytest.fixture
def with_script(run):
    run.write("d/bin/script", SCRIPT)
    run.must("chmod +x d/bin/script")
    return run


@pytest.mark.parametrize(
    ("program", "cwd", "printed"),
    [
        ("d/bin/script", None, ""),
        ("./bin/script", "d", "/d"),
        ("../bin/script", "d/bin/", "/d/bin"),
        ("/workspace/run/d/bin/script", "/workspace/run/d", "/d"),
    ],
)
def test_a_file_of_the_folder_is_launched_by_its_path(with_script, program, cwd, printed):
    assert with_script.exec([program], cwd=cwd).stdout == f"/workspace/run{printed}\n"


def test_it_takes_workspace_programs_and_an_allowlist_that_does_not_leave_it_out(with_script, own_stack, folder_run):
    for fields in ({"runtime": "python"}, {"executable_allowlist": ["python3"]}):
        result = with_script.exec(["d/bin/script"], **fields)
        assert (result.reason, "workspacePrograms" in result.message) == ("executable_not_allowed", True)
    assert with_script.exec(["d/bin/script"], executable_allowlist=["/workspace/run/d/bin/script"]).status == "ok"
    assert "'./a.out'" in with_script.exec(["script"], cwd="d/bin").message
    assert with_script.exec(["../../usr/bin/dd"]).reason == "executable_not_allowed"

    only_helpers = folder_run(own_stack({"workspacePrograms = true": ""}))
    only_helpers.must("cp /usr/bin/true copy")
    assert only_helpers.exec(["./copy"]).reason == "executable_not_allowed"


def test_a_link_in_the_folder_launches_nothing_that_the_allowlist_lacks(run):
    run.must("ln -s /usr/bin/dd copier; ln -s /bin/sh innocent; ln -s /usr/bin/python3 python")
    assert [run.exec([name]).reason for name in ("./copier", "./innocent")] == ["executable_not_allowed"] * 2
    assert run.exec(["./python", "-c", "print(1)"]).stdout == "1\n"


def test_a_cwd_must_be_a_folder_of_the_workspace(run):
    result = run.exec(["true"], cwd="missing")
    assert (result.reason, "/workspace/run" in result.message) == ("cwd_not_found", True)
    for cwd in ("..", "/etc", "a/../../input"):
        with pytest.raises(InputError, match=r"args\.cwd"):
            run.exec(["true"], cwd=cwd)


@pytest.mark.parametrize("persistent", [True, False])
def test_env_takes_only_the_runtimes_names(folder_stack, persistent):
    run = folder_stack.connect().run("acme", persistent=persistent)
    assert run.exec(["printenv", "CI"], env={"CI": "a b\n=c"}).stdout == "a b\n=c\n"
    assert run.exec(["printenv", "CI"]).exit_code == 1
    for name in ("LD_PRELOAD", "PATH", "HTTP_PROXY"):
        result = run.exec(["true"], env={name: "x"})
        assert (result.reason, name in result.message, result.host_uid) == ("env_not_allowed", True, None)
    assert run.exec(["python3", "-c", ""], env={"CI": "1"}, runtime="python").reason == "env_not_allowed"
    for env in ({"A=B": "1"}, {"CI": "a\0b"}, {"CI": 1}, {"CI": "x" * 5000}):
        with pytest.raises(InputError, match=r"args\.env"):
            run.exec(["true"], env=env)


def test_dot_dot_after_a_link_leads_where_the_kernel_says(run):
    run.must("mkdir -p deep/dir; ln -s deep/dir link; cp /usr/bin/false program; cp /usr/bin/true deep/program")
    assert run.exec(["../program"], cwd="link").status == "ok"
    narrowed = run.exec(["../program"], cwd="link", executable_allowlist=["/workspace/run/program"])
    assert narrowed.reason == "executable_not_allowed"
