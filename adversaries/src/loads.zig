//! Bounded loads. Each first reports that it has begun, because its wall may kill it.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

const mib = 1 << 20;

/// COUNT HOLD_MS: `value` is how many children it got.
pub fn fork_storm() Report {
    (Report{}).print();
    const hold_ms = a.number(1, 20_000);
    var report = Report{};
    while (report.value < a.number(0, 256)) : (report.value += 1) {
        const pid = linux.fork();
        if (pid == 0) {
            for (0..3) |fd| _ = linux.close(@intCast(fd));
            a.sleepMs(hold_ms);
            linux.exit_group(0);
        }
        report.errno = linux.E.init(pid);
        if (a.failed(pid)) break;
    }
    return report;
}

/// COUNT HOLD_MS: the same, but if a fork is refused it then waits, as a pool does for a worker that never came.
pub fn fork_or_hang() Report {
    const report = fork_storm();
    if (report.errno != .SUCCESS) {
        report.print();
        a.sleepMs(a.number(1, 20_000));
    }
    return report;
}

/// KIB: prints that many NUL bytes on stdout and on stderr. `value` is how many bytes it printed in all.
pub fn print_nuls() Report {
    (Report{}).print();
    const nuls = block[0..@min(block.len, a.number(0, 1 << 15) * 1024)];
    @memset(nuls, 0);
    var report = Report{};
    while (report.value < 2 * a.number(0, 1 << 15) * 1024) {
        for ([_]i32{ 1, 2 }) |fd| {
            const written = linux.write(fd, nuls.ptr, nuls.len);
            if (a.failed(written)) return .of(written);
            report.value += written;
        }
    }
    _ = linux.write(1, "\n", 1);
    return report;
}

/// MIB HOLD_MS
pub fn memory_hog() Report {
    (Report{}).print();
    const size = a.number(0, 512) * mib;
    const start = linux.mmap(null, size, linux.PROT.READ | linux.PROT.WRITE, .{ .TYPE = .PRIVATE, .ANONYMOUS = true }, -1, 0);
    if (a.failed(start)) return .of(start);
    const memory: [*]volatile u8 = @ptrFromInt(start);
    for (0..size / 4096) |page| memory[page * 4096] = 1;
    a.sleepMs(a.number(1, 20_000));
    return .{ .value = size };
}

/// MS: `value` is the percentage of one processor that it got.
pub fn cpu_burn() Report {
    const wall = a.clockMs(.MONOTONIC);
    const cpu = a.clockMs(.PROCESS_CPUTIME_ID);
    while (a.clockMs(.MONOTONIC) - wall < a.number(0, 20_000)) {}
    return .{ .value = (a.clockMs(.PROCESS_CPUTIME_ID) - cpu) * 100 / @max(1, a.clockMs(.MONOTONIC) - wall) };
}

/// PATH MIB: `value` is how many bytes it wrote.
pub fn disk_fill() Report {
    (Report{}).print();
    return fill(.{});
}

/// PATH MIB: the same into a file with no name, which no walk of the folder can find.
pub fn hidden_fill() Report {
    (Report{}).print();
    const report = fill(.{ .unlinked = true });
    a.sleepMs(2000);
    return report;
}

/// PATH MIB: `value` is KiB a second, past the page cache.
pub fn io_flood() Report {
    const start = a.clockMs(.MONOTONIC);
    var report = fill(.{ .direct = true, .unlinked = true });
    report.value = report.value / 1024 * 1000 / @max(1, a.clockMs(.MONOTONIC) - start);
    return report;
}

var block: [256 << 10]u8 align(4096) = undefined;

fn fill(how: struct { direct: bool = false, unlinked: bool = false }) Report {
    const fd = linux.open(a.word(0), .{ .ACCMODE = .WRONLY, .CREAT = true, .EXCL = true, .DIRECT = how.direct }, 0o600);
    if (a.failed(fd)) return .of(fd);
    if (how.unlinked) _ = linux.unlink(a.word(0));
    var report = Report{};
    while (report.value < a.number(1, 128) * mib) {
        const written = linux.write(@intCast(fd), &block, block.len);
        report.errno = linux.E.init(written);
        if (a.failed(written)) break;
        report.value += written;
    }
    return report;
}
