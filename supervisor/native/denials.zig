//! Counts the system calls that the filter refuses. The counter runs in the operation's cgroup, outside its
//! sandbox, and has no privilege.
//!
//! The kernel hands each such call to the filter's listener, and the counter answers EPERM. No wall rests on that:
//! once the listener is closed the kernel answers ENOSYS itself, and the filter refuses a second listener.

const std = @import("std");
const sys = @import("sys.zig");
const linux = sys.linux;
const SECCOMP = linux.SECCOMP;

/// sandbox/denials.py reads this from the shared file.
const Table = extern struct {
    /// By the call's number.
    counts: [511]u64,
    /// 1 once the sandbox has ended, so that no call can have been missed.
    is_complete: u64,
};

/// An SCM_RIGHTS control message.
const OneDescriptor = extern struct {
    length: usize = @offsetOf(OneDescriptor, "fd") + @sizeOf(i32),
    level: i32 = linux.SOL.SOCKET,
    kind: i32 = 1,
    fd: i32 = -1,
};

/// For sandbox-init: installs the filter in `file`, and returns once the counter at `gate` has its listener.
pub fn installFilter(file: i32, gate: i32) sys.Error!void {
    const instruction_bytes = 8;
    var buffer: [4096 * instruction_bytes]u8 align(instruction_bytes) = undefined;
    const code = try sys.read(file, &buffer);
    const Program = extern struct { length: u16, code: [*]const u8 };
    const program = Program{ .length = @intCast(code.len / instruction_bytes), .code = code.ptr };
    const listener = try sys.checkFd(linux.seccomp(SECCOMP.SET_MODE_FILTER, SECCOMP.FILTER_FLAG.NEW_LISTENER, &program));
    defer sys.close(listener);

    const message = linux.msghdr_const{
        .name = null,
        .namelen = 0,
        .iov = &[_]std.posix.iovec_const{.{ .base = "L", .len = 1 }},
        .iovlen = 1,
        .control = &OneDescriptor{ .fd = listener },
        .controllen = @sizeOf(OneDescriptor),
        .flags = 0,
    };
    _ = try sys.check(linux.sendmsg(gate, &message, linux.MSG.NOSIGNAL));
    var answer: [1]u8 = undefined;
    if (std.mem.eql(u8, try sys.read(gate, &answer), "C")) return;
    sys.errno = .PIPE;
    return error.Syscall;
}

/// For the launcher's second child. It returns once the sandbox has no process left.
pub fn count(file: i32, gate: i32) sys.Error!void {
    const shared = linux.mmap(null, @sizeOf(Table), linux.PROT.READ | linux.PROT.WRITE, .{ .TYPE = .SHARED }, file, 0);
    const table: *volatile Table = @ptrFromInt(try sys.check(shared));
    try sys.closeRange(0, gate - 1);
    try sys.closeRange(gate + 1, std.math.maxInt(i32));
    const listener = try receiveListener(gate);
    try sys.writeAll(gate, "C");
    sys.close(gate);

    while (true) {
        var watched = [_]linux.pollfd{.{ .fd = listener, .events = linux.POLL.IN, .revents = 0 }};
        _ = try sys.check(linux.poll(&watched, 1, -1));
        if (watched[0].revents & linux.POLL.HUP != 0) break;
        // Either request fails if a signal has reached the caller meanwhile.
        var call = std.mem.zeroes(SECCOMP.notif);
        _ = sys.check(linux.ioctl(listener, SECCOMP.IOCTL_NOTIF.RECV, @intFromPtr(&call))) catch |err|
            if (sys.errno == .NOENT) continue else return err;
        const number: u32 = @bitCast(call.data.nr);
        if (number < table.counts.len) table.counts[number] += 1;
        const refusal = SECCOMP.notif_resp{ .id = call.id, .val = 0, .@"error" = -@as(i32, @intFromEnum(linux.E.PERM)), .flags = 0 };
        _ = linux.ioctl(listener, SECCOMP.IOCTL_NOTIF.SEND, @intFromPtr(&refusal));
    }
    table.is_complete = 1;
}

fn receiveListener(gate: i32) sys.Error!i32 {
    var byte: [1]u8 = undefined;
    var parts = [_]std.posix.iovec{.{ .base = &byte, .len = byte.len }};
    var sent = OneDescriptor{};
    var message = linux.msghdr{
        .name = null,
        .namelen = 0,
        .iov = &parts,
        .iovlen = parts.len,
        .control = &sent,
        .controllen = @sizeOf(OneDescriptor),
        .flags = 0,
    };
    _ = try sys.check(linux.recvmsg(gate, &message, 0));
    return if (sent.fd >= 0) sent.fd else error.Syscall;
}
