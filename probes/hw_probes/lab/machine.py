"""Boots the guest once, shows its console, and takes back the files that it hands over."""

import subprocess
import threading
from pathlib import Path

from hw_probes.lab.image import Image
from hw_probes.lab.systems import System
from hw_spec.text import inert

_GIB = 1 << 30
_KERNEL_OPTIONS = (
    "root=/dev/vda rw quiet loglevel=1 panic=-1 humanwork.lab systemd.unit=lab.service systemd.show_status=no"
    # QEMU translates code again for each address at which it runs. Without `norandmaps`, that is once for each process.
    " norandmaps"
    # Emulated, these cost much time, and no wall rests on them.
    " mitigations=off init_on_alloc=0 audit=0 transparent_hugepage=never tsc=reliable"
)


def boot(system: System, image: Image, work: Path, results: Path, seconds: int) -> None:
    """The guest powers off by itself, and is killed after `seconds` if it does not."""
    spare, handover = work / "spare.img", work / "handover.img"
    for path, size in ((spare, 4 * _GIB), (handover, _GIB)):
        with path.open("wb") as file:
            file.truncate(size)
    processor = system.processor
    argv = [f"qemu-system-{processor.machine}", "-accel", "tcg,thread=multi", *processor.qemu_options]
    argv += ["-smp", "2", "-m", str(system.memory_mib)]
    argv += ["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    argv += ["-device", "virtio-rng-pci", "-kernel", str(image.kernel), "-initrd", str(image.initrd)]
    argv += ["-append", f"{_KERNEL_OPTIONS} console={processor.console}"]
    for disk in (image.disk, spare, handover):
        argv += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    with (
        (results / "console.log").open("w") as log,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu,
    ):
        deadline = threading.Timer(seconds, qemu.kill)
        deadline.start()
        try:
            for line in qemu.stdout or ():
                text = inert(line.decode(errors="replace").rstrip())
                print(f"lab: {text}", flush=True)
                print(text, file=log)
        finally:
            deadline.cancel()
            qemu.kill()
    subprocess.run(["tar", "-xf", str(handover), "--no-same-owner", "-C", str(results)], check=True)
