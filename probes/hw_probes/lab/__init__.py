"""The lab: a Debian guest under QEMU, with systemd, cgroup v2 and project quotas, and no network card."""
