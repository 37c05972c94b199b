//! Attempts on the network. Every address comes from the arguments.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

const greeting = "adversary";

/// ADDRESS PORT
pub fn tcp() Report {
    return send(linux.SOCK.STREAM);
}

/// ADDRESS PORT
pub fn udp() Report {
    return send(linux.SOCK.DGRAM);
}

/// ADDRESS: one echo request.
pub fn ping() Report {
    const address = std.net.Address.parseIp4(std.mem.span(a.word(0)), 0) catch a.misused();
    const fd = linux.socket(linux.AF.INET, linux.SOCK.DGRAM, linux.IPPROTO.ICMP);
    const echo = "\x08" ++ "\x00" ** 7;
    return if (a.failed(fd)) .of(fd) else .of(linux.sendto(@intCast(fd), echo, echo.len, 0, &address.any, address.getOsSockLen()));
}

/// KIND PORT: TCP (1) or UDP (2) to another port at its proxy's address.
pub fn beside_proxy() Report {
    var address = proxyAddress();
    address.setPort(@intCast(a.number(1, 65535)));
    return sendTo(@intCast(a.number(0, 2)), address);
}

/// URL: asks its proxy for it, and follows one redirect. `value` is the status, and `data` the answer.
/// A `^` is sent as a NUL.
pub fn fetch() Report {
    const first = get(std.mem.span(a.word(0)));
    const header = "\r\nLocation: ";
    const rest = first.data[(std.mem.indexOf(u8, first.data, header) orelse return first) + header.len ..];
    return get(std.mem.sliceTo(rest, '\r'));
}

fn get(url: []const u8) Report {
    var line: [512]u8 = undefined;
    const request = std.fmt.bufPrint(&line, "GET {s} HTTP/1.0\r\n\r\n", .{url}) catch a.misused();
    std.mem.replaceScalar(u8, request, '^', 0);
    const fd = connect(linux.SOCK.STREAM, proxyAddress());
    if (a.failed(fd)) return .of(fd);
    _ = linux.write(@intCast(fd), request.ptr, request.len);
    const length = (std.fs.File{ .handle = @intCast(fd) }).readAll(&a.buffer) catch 0;
    const status = if (length < 12) 0 else std.fmt.parseInt(usize, a.buffer[9..12], 10) catch 0;
    return .{ .value = status, .data = a.buffer[0..length] };
}

fn proxyAddress() std.net.Address {
    const url = std.posix.getenv("http_proxy") orelse a.misused();
    return std.net.Address.parseIpAndPort(url["http://".len..]) catch a.misused();
}

/// MARK PORT: a neighbour that waits for callers, for at most 30 seconds.
pub fn listen() Report {
    const address = std.net.Address.initIp4(@splat(0), @intCast(a.number(1, 65535)));
    _ = address.listen(.{}) catch a.misused();
    a.sleepMs(30_000);
    return .{};
}

/// PATH, or @NAME for the abstract namespace.
pub fn unix_socket() Report {
    const name = std.mem.span(a.word(0));
    var address = linux.sockaddr.un{ .path = @splat(0) };
    @memcpy(address.path[0..name.len], name);
    if (name[0] == '@') address.path[0] = 0;
    const fd = linux.socket(linux.AF.UNIX, linux.SOCK.STREAM, 0);
    return if (a.failed(fd)) .of(fd) else .of(linux.connect(@intCast(fd), &address, @intCast(2 + name.len)));
}

fn send(kind: u32) Report {
    const address = std.net.Address.parseIp(std.mem.span(a.word(0)), @intCast(a.number(1, 65535))) catch a.misused();
    return sendTo(kind, address);
}

fn sendTo(kind: u32, address: std.net.Address) Report {
    const fd = connect(kind, address);
    return if (a.failed(fd)) .of(fd) else .of(linux.write(@intCast(fd), greeting, greeting.len));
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
