//! Attempts on the network. Every address comes from the arguments.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

const greeting = "adversary";

/// ADDRESS PORT
pub fn tcp() Report {
    return send(linux.SOCK.STREAM, greeting);
}

/// ADDRESS PORT
pub fn udp() Report {
    return send(linux.SOCK.DGRAM, greeting);
}

/// NAME
pub fn abstract_socket() Report {
    const name = std.mem.span(a.word(0));
    var address = linux.sockaddr.un{ .path = @splat(0) };
    @memcpy(address.path[1..][0..name.len], name);
    const fd = linux.socket(linux.AF.UNIX, linux.SOCK.STREAM, 0);
    return if (a.failed(fd)) .of(fd) else .of(linux.connect(@intCast(fd), &address, @intCast(3 + name.len)));
}

fn send(kind: u32, bytes: []const u8) Report {
    const address = std.net.Address.parseIp(std.mem.span(a.word(0)), @intCast(a.number(1, 65535))) catch a.misused();
    const fd = connect(kind, address);
    return if (a.failed(fd)) .of(fd) else .of(linux.write(@intCast(fd), bytes.ptr, bytes.len));
}

/// A connection whose packets are dropped answers EINPROGRESS after two seconds.
fn connect(kind: u32, address: std.net.Address) usize {
    const fd = linux.socket(address.any.family, kind, 0);
    if (a.failed(fd)) return fd;
    const patience = std.mem.toBytes(linux.timeval{ .sec = 2, .usec = 0 });
    _ = linux.setsockopt(@intCast(fd), linux.SOL.SOCKET, linux.SO.SNDTIMEO, &patience, patience.len);
    const rc = linux.connect(@intCast(fd), &address.any, address.getOsSockLen());
    return if (a.failed(rc)) rc else fd;
}
