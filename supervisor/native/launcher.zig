//! Starts one program with no privilege, and stays to guard its whole process tree.
//!
//!     launcher --lifeline FD --dir FD [--cgroup FD] [--uid N] [--gate FD --denials FD] [--timeout MS] -- PROGRAM ARG...
//!
//! The program inherits the descriptors below the lifeline and an empty environment. When the
//! lifeline closes, because the supervisor said stop or died, the launcher kills every
//! descendant. It is their subreaper, so it reports on the lifeline only after the kernel has
//! answered ECHILD: that report is the proof that the tree is gone.
//!
//! The launcher also keeps the deadline, so that a supervisor that is slow or stopped cannot
//! lend a program more time. `--timeout` counts from the start. With `--gate`, the supervisor
//! writes the timeout to the lifeline, as four little-endian bytes, and the launcher starts the
//! clock and only then writes `G` to the gate. So no sandbox runs without a deadline.
//!
//! With `--denials`, a second child counts the sandbox's refused calls in that file.

const std = @import("std");
const denials = @import("denials.zig");
const sys = @import("sys.zig");
const linux = sys.linux;

pub const std_options = sys.options;

const failed = 125;

const Options = struct {
    lifeline: i32,
    dir: i32,
    cgroup: ?i32 = null,
    uid: ?i32 = null,
    gate: ?i32 = null,
    denials: ?i32 = null,
    timeout_ms: ?i32 = null,
    program: usize,

    fn parse(argv: []const [*:0]const u8) ?Options {
        const Flag = enum { @"--lifeline", @"--dir", @"--cgroup", @"--uid", @"--gate", @"--denials", @"--timeout" };
        var values = std.EnumMap(Flag, i32){};
        var i: usize = 1;
        while (i + 1 < argv.len) : (i += 2) {
            const word = std.mem.span(argv[i]);
            if (std.mem.eql(u8, word, "--")) return .{
                .lifeline = values.get(.@"--lifeline") orelse return null,
                .dir = values.get(.@"--dir") orelse return null,
                .cgroup = values.get(.@"--cgroup"),
                .uid = values.get(.@"--uid"),
                .gate = values.get(.@"--gate"),
                .denials = values.get(.@"--denials"),
                .timeout_ms = values.get(.@"--timeout"),
                .program = i + 1,
            };
            const value = std.fmt.parseInt(i32, std.mem.span(argv[i + 1]), 10) catch return null;
            if (value <= 0) return null;
            values.put(std.meta.stringToEnum(Flag, word) orelse return null, value);
        }
        return null;
    }
};

pub fn main() void {
    const options = Options.parse(std.os.argv) orelse
        sys.usage("usage: launcher --lifeline FD --dir FD [--cgroup FD] [--uid N] [--gate FD --denials FD] [--timeout MS] -- PROGRAM ARG...\n");
    _ = linux.setsid(); // so that a terminal's signals reach the supervisor alone
    resetSignals();
    sys.prctl(.SET_CHILD_SUBREAPER, 1) catch sys.die(failed, "launcher: become", "a subreaper");
    const list = "/proc/thread-self/children";
    const children = sys.checkFd(linux.open(list, .{}, 0)) catch sys.die(failed, "launcher: open", list);
    var sigchld = linux.sigemptyset();
    linux.sigaddset(&sigchld, linux.SIG.CHLD);
    _ = linux.sigprocmask(linux.SIG.BLOCK, &sigchld, null);
    const exits = sys.checkFd(linux.signalfd(-1, &sigchld, 0)) catch sys.die(failed, "launcher: watch", "SIGCHLD");

    if (options.denials) |table| {
        const counter = forkInto(options.cgroup) catch sys.die(failed, "launcher: fork", "the counter");
        if (counter == 0) becomeCounter(options, table);
    }
    const child = forkInto(options.cgroup) catch sys.die(failed, "launcher: fork", "the program");
    if (child == 0) becomeProgram(options);

    // `--dir` stays open: the supervisor's lock on that folder then lasts as long as the tree.
    var stopping = false;
    dropPrivilege(options.uid) catch {
        stopping = true;
    };
    sys.closeRange(0, options.lifeline - 1) catch {};
    var status: u32 = 0;
    var deadline: ?Deadline = if (options.timeout_ms) |ms| .after(@intCast(ms)) else null;
    while (reap(child, &status)) {
        const left_ms = if (deadline) |due| due.leftMs() else -1;
        if (left_ms == 0) stopping = true;
        if (stopping) killChildren(children);
        var watched = [_]linux.pollfd{
            .{ .fd = exits, .events = linux.POLL.IN, .revents = 0 },
            .{ .fd = if (stopping) -1 else options.lifeline, .events = linux.POLL.IN, .revents = 0 },
        };
        _ = linux.poll(&watched, watched.len, if (stopping) 5 else left_ms);
        var info: [128]u8 = undefined;
        if (watched[0].revents != 0) _ = linux.read(exits, &info, info.len);
        if (watched[1].revents != 0) {
            const opened = if (deadline == null) openGate(options) else null;
            if (opened == null) stopping = true else deadline = opened;
        }
    }
    // The clock is read after the last process is gone, so a launcher that was itself late errs towards a timeout.
    report(options.lifeline, status, if (deadline) |due| due.leftMs() == 0 else false);
}

const Deadline = struct {
    at_ns: i64,

    fn after(ms: u32) Deadline {
        return .{ .at_ns = now() + @as(i64, ms) * std.time.ns_per_ms };
    }

    /// Rounded up, so it is 0 only once the deadline has passed.
    fn leftMs(self: Deadline) i32 {
        const left = @divFloor(self.at_ns - now() + std.time.ns_per_ms - 1, std.time.ns_per_ms);
        return @intCast(std.math.clamp(left, 0, std.math.maxInt(i32)));
    }

    fn now() i64 {
        var time: linux.timespec = undefined;
        _ = linux.clock_gettime(.MONOTONIC, &time);
        return time.sec * std.time.ns_per_s + time.nsec;
    }
};

/// Null if the lifeline has closed, or holds anything but a timeout.
fn openGate(options: Options) ?Deadline {
    var timeout: [4]u8 = undefined;
    const got = sys.read(options.lifeline, &timeout) catch return null;
    if (got.len != timeout.len) return null;
    const deadline = Deadline.after(std.mem.readInt(u32, &timeout, .little));
    _ = sys.check(linux.sendto(options.gate orelse return null, "G", 1, linux.MSG.NOSIGNAL, null, 0)) catch return null;
    return deadline;
}

/// An ignored signal stays ignored across exec. Python ignores two, and posix_spawn two more.
fn resetSignals() void {
    const default_action = [_]usize{0} ** 4;
    for (1..65) |number| _ = linux.syscall4(.rt_sigaction, number, @intFromPtr(&default_action), 0, 8);
}

/// With CLONE_INTO_CGROUP the child is born in its cgroup, so there is no moment outside it.
fn forkInto(cgroup: ?i32) sys.Error!usize {
    const fd = cgroup orelse return sys.check(linux.fork());
    const clone_into_cgroup = 0x200000000;
    const args = [11]u64{ clone_into_cgroup, 0, 0, 0, linux.SIG.CHLD, 0, 0, 0, 0, 0, @intCast(fd) };
    return sys.check(linux.syscall2(.clone3, @intFromPtr(&args), @sizeOf(@TypeOf(args))));
}

fn becomeProgram(options: Options) noreturn {
    const program = std.os.argv[options.program];
    const name = std.mem.span(program);
    _ = sys.check(linux.fchdir(options.dir)) catch sys.die(failed, "launcher: enter the folder of", name);
    forbidCoreDumps() catch sys.die(failed, "launcher: set the core limit for", name);
    dropPrivilege(options.uid) catch sys.die(failed, "launcher: drop privilege for", name);
    sys.closeRange(options.lifeline, std.math.maxInt(i32)) catch sys.die(failed, "launcher: close descriptors for", name);
    _ = linux.sigprocmask(linux.SIG.SETMASK, &linux.sigemptyset(), null);
    _ = sys.check(linux.execve(program, sys.argvFrom(options.program), &sys.empty_environment)) catch {};
    sys.die(failed, "launcher: execute", name);
}

/// The supervisor learns from the table, and not from the exit status, whether the count is complete.
fn becomeCounter(options: Options, table: i32) noreturn {
    dropPrivilege(options.uid) catch sys.die(failed, "launcher: drop privilege for", "the counter");
    sys.prctl(.SET_NAME, @intFromPtr("denial-counter")) catch {};
    denials.count(table, options.gate orelse linux.exit_group(failed)) catch linux.exit_group(failed);
    linux.exit_group(0);
}

/// A limit of 1 is too small for a core file, and is the one value at which the kernel pipes no
/// crash to the host's core handler. Without CAP_SYS_RESOURCE, a hard limit of 0 has to stay 0.
fn forbidCoreDumps() sys.Error!void {
    _ = sys.check(linux.setrlimit(.CORE, &.{ .cur = 1, .max = 1 })) catch
        try sys.check(linux.setrlimit(.CORE, &.{ .cur = 0, .max = 0 }));
}

/// bwrap run as uid 0, or with ambient capabilities, would hand that power to its payload.
fn dropPrivilege(uid: ?i32) sys.Error!void {
    if (uid) |leased| {
        const id = sys.arg(leased);
        _ = try sys.check(linux.syscall2(.setgroups, 0, 0));
        _ = try sys.check(linux.syscall3(.setresgid, id, id, id));
        _ = try sys.check(linux.syscall3(.setresuid, id, id, id));
    }
    if (linux.getuid() == 0 or linux.geteuid() == 0) {
        sys.errno = .PERM;
        return error.Syscall;
    }
    // Emptying the permitted and inheritable sets empties the ambient set too.
    const header = [2]u32{ 0x20080522, 0 };
    const none = [_]u32{0} ** 6;
    _ = try sys.check(linux.syscall2(.capset, @intFromPtr(&header), @intFromPtr(&none)));
    try sys.prctl(.SET_NO_NEW_PRIVS, 1);
}

/// Collects every child that has exited. False once there is no child at all.
fn reap(program: usize, program_status: *u32) bool {
    const all_children = 0x40000000;
    while (true) {
        var status: u32 = 0;
        const pid = sys.check(linux.wait4(-1, &status, linux.W.NOHANG | all_children, null)) catch
            return sys.errno != .CHILD;
        if (pid == 0) return true;
        if (pid == program) program_status.* = status;
    }
}

/// The pid of a child that we have not reaped cannot be reused, so this never hits a stranger.
/// Orphans become our children in turn, and the sandbox's pid 1 takes its namespace with it.
fn killChildren(list: i32) void {
    var buffer: [4096]u8 = undefined;
    const length = sys.check(linux.pread(list, &buffer, buffer.len, 0)) catch return;
    const whole = std.mem.lastIndexOfScalar(u8, buffer[0..length], ' ') orelse return;
    var words = std.mem.tokenizeScalar(u8, buffer[0..whole], ' ');
    while (words.next()) |word| {
        const pid = std.fmt.parseInt(i32, word, 10) catch continue;
        if (pid > 0) _ = linux.kill(pid, linux.SIG.KILL);
    }
}

fn report(lifeline: i32, status: u32, timed_out: bool) void {
    var used: linux.rusage = undefined;
    _ = linux.getrusage(linux.rusage.CHILDREN, &used);
    const cpu_us = (used.utime.sec + used.stime.sec) * std.time.us_per_s + used.utime.usec + used.stime.usec;
    var buffer: [96]u8 = undefined;
    const line = std.fmt.bufPrint(&buffer, "{d} {d} {d} {d}\n", .{ status, cpu_us, used.maxrss, @intFromBool(timed_out) }) catch unreachable;
    sys.writeAll(lifeline, line) catch {};
}

test "options are parsed up to the program" {
    const options = Options.parse(&.{ "launcher", "--lifeline", "5", "--dir", "6", "--uid", "1900000001", "--", "p", "--uid" }).?;
    try std.testing.expectEqual(Options{ .lifeline = 5, .dir = 6, .uid = 1900000001, .program = 8 }, options);
}

test "a deadline has time left until it has passed" {
    try std.testing.expect(Deadline.after(60_000).leftMs() > 0);
    try std.testing.expectEqual(0, Deadline.after(0).leftMs());
    try std.testing.expectEqual(0, (Deadline{ .at_ns = 0 }).leftMs());
}

test "uid 0, uid -1, an unknown flag and a missing program are refused" {
    for ([_][2][*:0]const u8{ .{ "--uid", "0" }, .{ "--uid", "-1" }, .{ "--uid", "4294967295" }, .{ "--gid", "7" } }) |bad| {
        try std.testing.expectEqual(null, Options.parse(&.{ "launcher", "--lifeline", "5", "--dir", "6", bad[0], bad[1], "--", "p" }));
    }
    try std.testing.expectEqual(null, Options.parse(&.{ "launcher", "--lifeline", "5", "--dir", "6", "--" }));
}
