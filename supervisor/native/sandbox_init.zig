//! The first program inside the sandbox, and the gate that user code waits behind.
//!
//!     sandbox-init [--list|--read|--run|--device|--write|--show PATH]... -- PROGRAM ARG...
//!
//! It applies Landlock and the seccomp filter in descriptor 6, whose listener goes to the counter.
//! It then says `ready` on descriptor 3 with a descriptor for each `--show` path,
//! and executes PROGRAM only after it reads the byte `G` on descriptor 4, the gate. End-of-file
//! means that the supervisor is gone. bwrap's own gates take end-of-file for consent, so they
//! cannot do this job.
//!
//! Before `G`, the byte `P` and four little-endian bytes set RLIMIT_NPROC, and are answered with
//! `P`. The supervisor may not set a limit of another uid's process itself.

const std = @import("std");
const denials = @import("denials.zig");
const landlock = @import("landlock.zig");
const sys = @import("sys.zig");
const linux = sys.linux;

pub const std_options = sys.options;

const control = 3;
const gate = 4;
const counting_filter = 6;
const landlock_failed = 121;
const failed = 125;
const synopsis = "usage: sandbox-init [--list|--read|--run|--device|--write|--show PATH]... -- PROGRAM ARG...\n";

/// An SCM_RIGHTS control message.
const Shown = extern struct {
    length: usize = @offsetOf(Shown, "fds"),
    level: i32 = linux.SOL.SOCKET,
    kind: i32 = 1,
    fds: [8]i32 = undefined,

    fn add(self: *Shown, fd: i32) void {
        self.fds[(self.length - @offsetOf(Shown, "fds")) / @sizeOf(i32)] = fd;
        self.length += @sizeOf(i32);
    }
};

pub fn main() void {
    const argv = std.os.argv;
    denials.installFilter(counting_filter, gate) catch sys.die(failed, "sandbox-init: attach", "the seccomp listener");
    sys.closeRange(gate + 1, std.math.maxInt(i32)) catch sys.die(failed, "sandbox-init: close", "descriptors");
    const abi = landlock.abi() catch sys.die(landlock_failed, "sandbox-init: ask for", "the Landlock ABI");
    const ruleset = if (abi == 0) null else landlock.Ruleset.init(abi, landlock.everything) catch
        sys.die(landlock_failed, "sandbox-init: create", "the Landlock ruleset");

    var shown = Shown{};
    var i: usize = 1;
    while (true) : (i += 2) {
        if (i + 1 >= argv.len) sys.usage(synopsis);
        const flag = std.mem.span(argv[i]);
        const path = argv[i + 1];
        if (std.mem.eql(u8, flag, "--")) break;
        if (std.mem.eql(u8, flag, "--show")) {
            shown.add(sys.checkFd(linux.open(path, .{ .CLOEXEC = true }, 0)) catch
                sys.die(failed, "sandbox-init: open", std.mem.span(path)));
            continue;
        }
        const access = parseAccess(flag) orelse sys.usage(synopsis);
        if (ruleset) |rules| rules.allow(path, access.rights()) catch
            sys.die(landlock_failed, "sandbox-init: add a Landlock rule for", std.mem.span(path));
    }
    if (ruleset) |rules| rules.enforce() catch sys.die(landlock_failed, "sandbox-init: enforce", "the Landlock ruleset");

    sayReady(abi, &shown) catch sys.die(failed, "sandbox-init: say", "ready");
    if (!(opens(gate) catch false)) linux.exit_group(failed);
    sys.close(gate);
    _ = sys.check(linux.execve(argv[i + 1], sys.argvFrom(i + 1), &sys.empty_environment)) catch {};
    sys.die(failed, "sandbox-init: execute", std.mem.span(argv[i + 1]));
}

fn parseAccess(flag: []const u8) ?landlock.Access {
    if (!std.mem.startsWith(u8, flag, "--")) return null;
    return std.meta.stringToEnum(landlock.Access, flag[2..]);
}

/// `ready N`: the ruleset is in force at Landlock ABI N, or N is 0 and the kernel has none.
fn sayReady(abi: usize, shown: *const Shown) sys.Error!void {
    var buffer: [32]u8 = undefined;
    const line = std.fmt.bufPrint(&buffer, "ready {d}\n", .{abi}) catch unreachable;
    const message = linux.msghdr_const{
        .name = null,
        .namelen = 0,
        .iov = &[_]std.posix.iovec_const{.{ .base = line.ptr, .len = line.len }},
        .iovlen = 1,
        .control = shown,
        .controllen = shown.length,
        .flags = 0,
    };
    _ = try sys.check(linux.sendmsg(control, &message, linux.MSG.NOSIGNAL));
}

fn opens(fd: i32) sys.Error!bool {
    var buffer: [5]u8 = undefined;
    while (true) {
        const order = try sys.read(fd, &buffer);
        if (order.len != buffer.len or order[0] != 'P') return std.mem.eql(u8, order, "G");
        try sys.lowerLimit(.NPROC, std.mem.readInt(u32, buffer[1..], .little));
        try sys.writeAll(fd, "P");
    }
}

test "only the byte G opens the gate, and end-of-file does not" {
    for ([_]struct { []const u8, bool }{ .{ "G", true }, .{ "x", false }, .{ "", false } }) |case| {
        const pipe = try std.posix.pipe();
        defer sys.close(pipe[0]);
        try sys.writeAll(pipe[1], case[0]);
        sys.close(pipe[1]);
        try std.testing.expectEqual(case[1], try opens(pipe[0]));
    }
}

test "an unknown access flag is refused" {
    try std.testing.expectEqual(.write, parseAccess("--write"));
    try std.testing.expectEqual(null, parseAccess("write"));
    try std.testing.expectEqual(null, parseAccess("--all"));
}
