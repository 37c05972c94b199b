# Runs in the guest, and writes the results to the third disk.
mkdir /lab/results
(
    set -e
    . /lab/common.sh
    after_boot
)
echo $? >/lab/results/status
journalctl --no-pager >/lab/results/journal.log
tar -cf /dev/vdc -C /lab/results .
sync
