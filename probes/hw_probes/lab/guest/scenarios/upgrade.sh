# The life of a host: refusals and interruptions on a blank one, then 0.1.0, an upgrade, a rollback and a removal.

before_boot() {
    (
        WHEEL=$(echo /lab/released/*.whl) RELEASE=0.1.0
        . /lab/released/steps/install.sh >/dev/null
    )
    . /lab/steps/install.sh >/dev/null
    collect supervisor/tests/scenarios/test_upgrade.py
}

after_boot() { tests $(cat /lab/test-files); }
