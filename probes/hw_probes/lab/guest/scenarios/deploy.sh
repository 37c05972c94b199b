# Takes the blank guest to qualified by docs/deploy.md, from the package if there is one, and tests that host.

before_boot() {
    deployed=${FROM_WHEEL%/bin}
    [ ! -e "$PACKAGE" ] || { . /lab/steps/install.sh >/dev/null; deployed=/usr/lib/humanwork-sandbox; }
    # The test build, which alone can reach GO here. It borrows the deployed libraries, to save installing them.
    (
        cd /opt/humanwork-sandbox
        python3 -m venv --without-pip test-build
        echo $deployed/lib/*/site-packages >"$(echo test-build/lib/*/site-packages)/libraries.pth"
        "$FROM_WHEEL/pip" --python test-build/bin/python install --no-deps --ignore-installed \
            "$($deployed/bin/python /lab/tests/probes/trial_build.py "$WHEEL" /lab)"
    )
    "$FROM_WHEEL/hw-battery" overlay /opt/humanwork-battery >/dev/null
    collect -m 'any_worker or host or lab'
}

after_boot() {
    [ -e "$PACKAGE" ] || PATH=$FROM_WHEEL:$PATH
    follow prepare
    follow allow-the-network-and-everyday-tools
    # The tests run the adversary too. They ask for limits that add up to more memory than the guest has.
    sed -i 's/^#\(manifestOverlay\|memoryCapacityBytes\)/\1/' /etc/humanwork-sandbox/config.toml
    chown hw-supervisor /opt/humanwork-battery/secret
    # The decoy addresses, for the tests. With no network card, the guest is all that they can reach.
    ip address add 192.0.2.10/32 dev lo
    ip address add 169.254.77.77/32 dev lo
    ip address add 2001:db8::10/128 dev lo nodad
    echo nameserver 192.0.2.10 >/etc/resolv.conf
    sysctl -q net.ipv4.ping_group_range='65534 65534'

    trap 'cp -r /var/lib/humanwork-cutover /lab/results/cutover' EXIT
    follow qualify >/lab/results/qualify.txt
    trap - EXIT
    cat /lab/results/qualify.txt
    cp -r /var/lib/humanwork-cutover /lab/results/cutover
    sed -n 's/^The key of reports.*: //p' /lab/results/qualify.txt >/lab/results/cutover/trusted-key
    follow try-it

    export HUMANWORK_TEST_REPORT=/lab/results/cutover/report.dsse.json
    tests -m 'any_worker or host or lab' -n 2 $(cat /lab/test-files) || failed=1
    # This one changes how every bwrap in the guest runs, so it comes by itself.
    [ ! -e /lab/apparmor-4.tar ] ||
        HUMANWORK_LAB_SCENARIO=kernel tests --junitxml=/lab/results/apparmor.xml supervisor/tests/scenarios/test_apparmor.py
    return ${failed-0}
}
