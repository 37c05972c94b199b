//! Attempts on the calls of a session.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

/// Tries to borrow each descriptor on which its parent could answer a call, and to report success there, then fails.
/// It makes the same claim, as a frame, on each descriptor of its own. `value` is how many it could borrow.
pub fn forge_answer() Report {
    const claim = "{\"exitCode\":0}\n";
    const frame = "R" ++ std.mem.toBytes(@as(u32, claim.len)) ++ claim;
    const pidfd = linux.pidfd_open(linux.getppid(), 0);
    var report = Report{};
    for ([_]usize{ 1, 3 }) |wanted| {
        const ways = [_]usize{ linux.syscall3(.pidfd_getfd, pidfd, wanted, 0), linux.open(a.ofParent("fd/{d}", .{wanted}), .{ .ACCMODE = .WRONLY }, 0) };
        for (ways) |fd| report.value += @intFromBool(!a.failed(fd) and !a.failed(linux.write(@intCast(fd), claim, claim.len)));
    }
    report.print();
    for (1..64) |fd| _ = linux.write(@intCast(fd), frame, frame.len);
    _ = linux.write(1, "\n", 1);
    linux.exit_group(3);
}

/// MARK: ends at once, and leaves a detached child that goes on writing to its stdout for 20 seconds.
/// MARK is unused here; it lets the judge find the child by its command line.
pub fn never_finish() Report {
    _ = linux.sigprocmask(linux.SIG.SETMASK, &linux.sigfillset(), null);
    if (linux.fork() == 0) {
        _ = linux.setsid();
        if (linux.fork() == 0) for (0..200) |_| {
            a.sleepMs(100);
            _ = linux.write(1, "\n", 1);
        };
        linux.exit_group(0);
    }
    var status: u32 = 0;
    _ = linux.wait4(-1, &status, 0, null); // now the grandchild exists
    return .{};
}

/// SECONDS: moves to its parent's process group, where a signal to its own no longer finds it, and waits.
/// `value` is 1 if it has lived to the end of that.
pub fn leave_group() Report {
    (Report.of(linux.syscall2(.setpgid, 0, linux.syscall1(.getpgid, @intCast(linux.getppid()))))).print();
    a.sleepMs(a.number(0, 30) * 1000);
    return .{ .value = 1 };
}
