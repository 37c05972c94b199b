# Runs in a chroot of the guest's disk, before it boots.
export PIP_NO_INDEX=1 PIP_FIND_LINKS=/lab/wheels PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WHEEL=$(echo /lab/wheels/humanwork_sandbox-*.whl)
# The second release is for the test of upgrade and rollback.
for RELEASE in second first; do
    . /lab/steps/install.sh >/dev/null
done
/opt/humanwork-sandbox/first/bin/pip install hypothesis pytest-timeout
# The test build, which alone can reach GO here. It borrows the first release's libraries, to save installing them.
(
    cd /opt/humanwork-sandbox
    python3 -m venv --without-pip test-build
    echo "$PWD"/first/lib/*/site-packages >"$(echo test-build/lib/*/site-packages)/libraries.pth"
    first/bin/pip --python test-build/bin/python install --no-deps --ignore-installed \
        "$(first/bin/python /lab/tests/probes/trial_build.py "$WHEEL" /lab)"
)
# pytest rewrites the tests and its plugins at their first import, and keeps the result.
# The guest then collects only the files that have a test for it.
# They read /proc/cmdline, and the chroot has only an empty folder there.
touch /proc/cmdline
(cd /lab/tests && /opt/humanwork-sandbox/first/bin/pytest --collect-only -qq -p no:cacheprovider \
    -m 'any_worker or host or lab' >/lab/collected) || { cat /lab/collected; exit 1; }
sed -n 's/^\([^ ]*\.py\): [0-9]*$/\1/p' /lab/collected >/lab/test-files
test -s /lab/test-files
rm /proc/cmdline
echo lab >/etc/hostname
cp /lab/lab.service /etc/systemd/system/
