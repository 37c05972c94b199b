# What the scenarios share. Each defines before_boot and after_boot.
. /lab/settings.sh
export DISK=/dev/vdb HUMANWORK_LAB_SCENARIO="$SCENARIO"
export WHEEL="$(echo /lab/wheels/humanwork_sandbox-*.whl)" PACKAGE="$(echo /lab/humanwork-sandbox_*.deb)"
export FROM_WHEEL="/opt/humanwork-sandbox/$VERSION/bin"

stage() { echo "== $* ($(cut -d. -f1 /proc/uptime) s)"; }

# follow SECTION: runs the commands of that section of docs/deploy.md.
follow() {
    stage "docs/deploy.md: $1"
    . "/lab/steps/$1.sh"
}

# collect OPTION...: pytest rewrites the tests and its plugins at their first import, and keeps the result.
# Leaves the files that have such a test in /lab/test-files.
collect() {
    touch /proc/cmdline # the tests read it, and the chroot has only an empty folder there
    (cd /lab/tests && "$FROM_WHEEL/pytest" --collect-only -qq -p no:cacheprovider "$@" >/lab/collected) || { cat /lab/collected; exit 1; }
    sed -n 's/^\([^ ]*\.py\): [0-9]*$/\1/p' /lab/collected >/lab/test-files
    test -s /lab/test-files
    rm /proc/cmdline
}

tests() (
    stage tests
    cd /lab/tests
    eval 'set -- "$@"' "$PYTEST_ARGUMENTS"
    "$FROM_WHEEL/pytest" -v --durations=25 --timeout=1800 -p no:cacheprovider \
        --alluredir=/lab/results/allure --junitxml=/lab/results/junit.xml "$@"
)

. "/lab/scenarios/$SCENARIO.sh"
