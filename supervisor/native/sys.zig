//! Thin wrappers over raw system calls, shared by the native programs.

const std = @import("std");
pub const linux = std.os.linux;

pub const Error = error{Syscall};

/// Zig installs SIGSEGV and SIGPIPE handlers by default. The kernel shields pid 1 only from
/// signals that it has no handler for, so our programs install none.
pub const options: std.Options = .{ .enable_segfault_handler = false, .keep_sigpipe = true };

/// Why the last `check` failed.
pub var errno: linux.E = .SUCCESS;

pub fn check(rc: usize) Error!usize {
    const code = linux.E.init(rc);
    if (code == .SUCCESS) return rc;
    errno = code;
    return error.Syscall;
}

pub fn checkFd(rc: usize) Error!i32 {
    return @intCast(try check(rc));
}

pub fn errnoName() []const u8 {
    return std.enums.tagName(linux.E, errno) orelse "UNKNOWN";
}

/// A signed value, such as a descriptor or AT_FDCWD, as a raw argument.
pub fn arg(value: i32) usize {
    return @bitCast(@as(isize, value));
}

pub fn close(fd: i32) void {
    _ = linux.close(fd);
}

pub fn closeRange(first: i32, last: i32) Error!void {
    _ = try check(linux.syscall3(.close_range, arg(first), arg(last), 0));
}

pub fn writeAll(fd: i32, bytes: []const u8) Error!void {
    var rest = bytes;
    while (rest.len > 0) rest = rest[try check(linux.write(fd, rest.ptr, rest.len))..];
}

pub fn read(fd: i32, buffer: []u8) Error![]u8 {
    return buffer[0..try check(linux.read(fd, buffer.ptr, buffer.len))];
}

pub fn prctl(option: linux.PR, first: usize) Error!void {
    _ = try check(linux.prctl(@intFromEnum(option), first, 0, 0, 0));
}

/// Sets the soft and the hard limit to `value`, or to the hard limit if that is lower already.
pub fn lowerLimit(resource: linux.rlimit_resource, value: u64) Error!void {
    var limit: linux.rlimit = undefined;
    _ = try check(linux.getrlimit(resource, &limit));
    const lowest = @min(value, limit.max);
    _ = try check(linux.setrlimit(resource, &.{ .cur = lowest, .max = lowest }));
}

pub fn openFolder(path: [*:0]const u8) Error!i32 {
    return checkFd(linux.open(path, .{ .DIRECTORY = true, .CLOEXEC = true }, 0));
}

/// Opens `path` without ever leaving `dir`, and without following any symbolic link.
pub fn openBeneath(dir: i32, path: [*:0]const u8, flags: linux.O, mode: u64) Error!i32 {
    const no_symlinks = 0x04;
    return open2(dir, path, flags, mode, no_symlinks);
}

/// The same, but a relative link that stays within `dir` is followed.
pub fn openWithin(dir: i32, path: [*:0]const u8, flags: linux.O, mode: u64) Error!i32 {
    const no_magiclinks = 0x02;
    // The kernel gives up on a `..` if anything on the host is renamed at that moment.
    for (0..100) |_| return open2(dir, path, flags, mode, no_magiclinks) catch |err| if (errno == .AGAIN) continue else err;
    return error.Syscall;
}

fn open2(dir: i32, path: [*:0]const u8, flags: linux.O, mode: u64, links: u64) Error!i32 {
    const no_xdev = 0x01;
    const beneath = 0x08;
    var wanted = flags;
    wanted.CLOEXEC = true;
    const how = [3]u64{ @as(u32, @bitCast(wanted)), mode, no_xdev | beneath | links };
    return checkFd(linux.syscall4(.openat2, arg(dir), @intFromPtr(path), @intFromPtr(&how), @sizeOf(@TypeOf(how))));
}

/// Says on stderr which step failed, on what and with which errno, and exits.
pub fn die(status: u8, step: []const u8, subject: []const u8) noreturn {
    var buffer: [1024]u8 = undefined;
    const line = std.fmt.bufPrint(&buffer, "{s} {s}: E{s}\n", .{ step, subject, errnoName() }) catch step;
    writeAll(2, line) catch {};
    linux.exit_group(status);
}

pub fn usage(text: []const u8) noreturn {
    writeAll(2, text) catch {};
    linux.exit_group(2);
}

pub const empty_environment = [_:null]?[*:0]const u8{};

/// The tail of our own argv from `index` on, which the kernel has already terminated with null.
pub fn argvFrom(index: usize) [*:null]const ?[*:0]const u8 {
    return @ptrCast(std.os.argv.ptr + index);
}

test "openBeneath refuses every way out" {
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    try tmp.dir.makePath("jail/sub");
    try tmp.dir.writeFile(.{ .sub_path = "outside", .data = "" });
    try tmp.dir.writeFile(.{ .sub_path = "jail/sub/inside", .data = "" });
    try tmp.dir.symLink("../outside", "jail/link", .{});
    var jail = try tmp.dir.openDir("jail", .{});
    defer jail.close();

    close(try openBeneath(jail.fd, "sub/inside", .{}, 0));
    const ways = [_]struct { [*:0]const u8, linux.E }{
        .{ "../outside", .XDEV }, .{ "sub/../../outside", .XDEV }, .{ "/", .XDEV }, .{ "link", .LOOP },
    };
    for (ways) |way| {
        try std.testing.expectError(error.Syscall, openBeneath(jail.fd, way[0], .{}, 0));
        try std.testing.expectEqual(way[1], errno);
    }
}
