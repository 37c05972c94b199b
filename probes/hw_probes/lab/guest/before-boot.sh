# Runs in a chroot of the guest's disk. Every scenario's tests run from the wheel, installed as docs/deploy.md says.
export PIP_NO_INDEX=1 PIP_FIND_LINKS=/lab/wheels PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
. /lab/common.sh
: >/etc/apt/sources.list
echo lab >/etc/hostname
cp /lab/lab.service /etc/systemd/system/
(. /lab/steps/install-from-a-wheel.sh >/dev/null && pip install allure-pytest hypothesis pytest-timeout pytest-xdist)
before_boot
