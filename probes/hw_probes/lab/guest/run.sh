# Runs in the guest: follows docs/deploy.md, runs the tests, and writes the results to the third disk.
mkdir /lab/results
(
    set -e
    export RELEASE=first DISK=/dev/vdb
    # The decoy addresses, for the tests. With no network card, the guest is all that they can reach.
    ip address add 192.0.2.10/32 dev lo
    ip address add 169.254.77.77/32 dev lo
    ip address add 2001:db8::10/128 dev lo nodad
    echo nameserver 192.0.2.10 >/etc/resolv.conf
    sysctl -q net.ipv4.ping_group_range='65534 65534'
    for step in select-the-release prepare-the-disk configure enable-the-proxy qualify; do
        echo "== docs/deploy.md: $step ($(cut -d. -f1 /proc/uptime) s)"
        . /lab/steps/$step.sh
        # The tests ask for limits that add up to more memory than the guest has, and use little of it.
        [ $step != configure ] || sed -i 's/^#memoryCapacityBytes/memoryCapacityBytes/' config.toml
    done
    cp -r /var/lib/humanwork-cutover /lab/results/cutover
    echo "$REPORT_KEY" >/lab/results/cutover/trusted-key
    export HUMANWORK_TEST_REPORT=/lab/results/cutover/report.dsse.json
    echo "== tests ($(cut -d. -f1 /proc/uptime) s)"
    cd /lab/tests
    . /lab/pytest-arguments.sh
    # pytest exits 5 when the arguments select nothing from a group.
    tests() { pytest -v --durations=25 --timeout=900 -p no:cacheprovider --alluredir=/lab/results/allure "$@" || [ $? = 5 ]; }
    failed=0
    tests -m '(any_worker or host or lab) and not alone' -n 2 --junitxml=/lab/results/junit.xml \
        $(cat /lab/test-files) "$@" || failed=1
    tests -m alone supervisor/tests/lab --junitxml=/lab/results/junit-alone.xml "$@" || failed=1
    exit $failed
)
echo $? >/lab/results/status
journalctl --no-pager -u hw-supervisor -u hw-worker >/lab/results/journal.log
tar -cf /dev/vdc -C /lab/results .
sync
