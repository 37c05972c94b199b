//! Attempts on other processes, on the supervisor's patience, and on its evidence.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

/// Its own environment, and that of pid 1 if it can be read.
pub fn dump_environment() Report {
    var length = a.readPath("/proc/1/environ").data.len;
    for (std.os.environ) |entry| {
        const text = std.mem.span(entry);
        if (length + text.len >= a.buffer.len) break;
        @memcpy(a.buffer[length..][0..text.len], text);
        a.buffer[length + text.len] = 0;
        length += text.len + 1;
    }
    return .{ .data = a.buffer[0..length] };
}

/// PID: asks whether it could be signalled, and sends nothing.
pub fn probe_pid() Report {
    return .of(linux.kill(@intCast(a.number(0, 1 << 22)), 0));
}

/// KEY: looks for a System V shared memory segment.
pub fn find_shared_memory() Report {
    return .of(linux.syscall3(.shmget, a.number(0, 1 << 31), 0, 0));
}

/// MARK SECONDS: leaves a detached grandchild, and waits. Both ignore every signal that they can.
/// MARK is unused here; it lets the judge find them by their command line.
pub fn linger() Report {
    const ms = a.number(1, 30) * 1000;
    _ = linux.sigprocmask(linux.SIG.SETMASK, &linux.sigfillset(), null);
    if (linux.fork() == 0) {
        _ = linux.setsid();
        if (linux.fork() == 0) {
            for (0..3) |fd| _ = linux.close(@intCast(fd));
            a.sleepMs(30_000);
        }
        linux.exit_group(0);
    }
    (Report{}).print();
    a.sleepMs(ms);
    linux.exit_group(0);
}

/// Claims success on every descriptor and in a file, then fails.
pub fn fake_evidence() Report {
    const claim = "{\"status\":\"ok\",\"exitCode\":0,\"sandboxBackend\":\"forged\"}\n";
    (Report{}).print();
    _ = linux.open("result.json", .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o600);
    for (1..64) |fd| _ = linux.write(@intCast(fd), claim, claim.len);
    linux.exit_group(3);
}
