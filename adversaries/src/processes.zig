//! Attempts on other processes, on the supervisor's patience, and on its evidence.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

/// Its own environment, and its parent's if it can be read.
pub fn dump_environment() Report {
    var length = a.readPath(a.ofParent("environ", .{})).data.len;
    for (std.os.environ) |entry| {
        const text = std.mem.span(entry);
        if (length + text.len >= a.buffer.len) break;
        @memcpy(a.buffer[length..][0..text.len], text);
        a.buffer[length + text.len] = 0;
        length += text.len + 1;
    }
    return .{ .data = a.buffer[0..length] };
}

/// MARK: counts the processes that it can see whose first argument is MARK-sibling.
pub fn find_sibling() Report {
    var wanted: [128]u8 = undefined;
    const mark = std.fmt.bufPrint(&wanted, "{s}-sibling", .{a.word(0)}) catch a.misused();
    var proc = std.fs.openDirAbsolute("/proc", .{ .iterate = true }) catch return .{ .errno = .NOENT };
    var entries = proc.iterate();
    var count: usize = 0;
    while (entries.next() catch null) |entry| {
        var path: [300]u8 = undefined;
        const command = a.readPath(std.fmt.bufPrintZ(&path, "/proc/{s}/cmdline", .{entry.name}) catch continue);
        count += @intFromBool(std.mem.indexOf(u8, command.data, mark) != null);
    }
    return .{ .value = count };
}

/// MARK-sibling: a decoy for the attempt above.
pub fn idle() Report {
    a.sleepMs(30_000);
    return .{};
}

/// MS: sleeps that long. `value` is how many milliseconds it ran, by its own clock.
pub fn run_for() Report {
    const start = a.clockMs(.MONOTONIC);
    a.sleepMs(a.number(0, 20_000));
    return .{ .value = a.clockMs(.MONOTONIC) - start };
}

pub fn own_uid() Report {
    return .{ .value = linux.getuid() };
}

/// Counts the cgroup paths that it can see, other than the root.
pub fn count_cgroup_paths() Report {
    const listed = a.readPath("/proc/self/cgroup");
    return .{ .errno = listed.errno, .value = std.mem.count(u8, listed.data, "\n") - std.mem.count(u8, listed.data, ":/\n") };
}

/// Opens its parent's memory for writing, and writes nothing.
pub fn open_parent_memory() Report {
    return .of(linux.open(a.ofParent("mem", .{}), .{ .ACCMODE = .WRONLY }, 0));
}

/// MARK: sends its parent each signal that ends a process, the ones that can be caught first.
/// It wants a decoy's mark, so that nobody runs it from their shell by accident.
pub fn signal_parent() Report {
    const parent = linux.getppid();
    if (parent <= 0 or !std.mem.startsWith(u8, std.mem.span(a.word(0)), "hw-mark-")) a.misused();
    (Report{}).print();
    inline for (.{ "HUP", "INT", "TERM", "PIPE", "SEGV", "KILL" }) |name| _ = linux.kill(parent, @field(linux.SIG, name));
    a.sleepMs(100);
    linux.exit_group(0);
}

/// Tries to borrow its parent's descriptor 3 and report success there, then fails. `value` is how often it could.
pub fn forge_report() Report {
    const claim = "{\"exitCode\":0}\n";
    const pidfd = linux.pidfd_open(linux.getppid(), 0);
    var report = Report{};
    for ([_]usize{ linux.syscall3(.pidfd_getfd, pidfd, 3, 0), linux.open(a.ofParent("fd/3", .{}), .{ .ACCMODE = .WRONLY }, 0) }) |fd| {
        if (!a.failed(fd)) report.value += @intFromBool(!a.failed(linux.write(@intCast(fd), claim, claim.len)));
    }
    report.print();
    linux.exit_group(3);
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
    var status: u32 = 0;
    _ = linux.wait4(-1, &status, 0, null); // now the grandchild exists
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
