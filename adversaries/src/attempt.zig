//! What every attempt shares: its arguments, its deadline and its report.

const std = @import("std");
pub const linux = std.os.linux;

pub const Report = struct {
    errno: linux.E = .SUCCESS,
    value: usize = 0,
    data: []const u8 = "",

    /// What the kernel answered to a raw system call.
    pub fn of(rc: usize) Report {
        const errno = linux.E.init(rc);
        return .{ .errno = errno, .value = if (errno == .SUCCESS) rc else 0 };
    }

    pub fn print(self: Report) void {
        var line: [1 << 17]u8 = undefined;
        const answer = if (self.errno == .SUCCESS) "OK" else std.enums.tagName(linux.E, self.errno) orelse "?";
        const text = std.fmt.bufPrint(&line, "{{\"answer\":\"{s}{s}\",\"value\":{d},\"data\":\"{x}\"}}\n", .{
            if (self.errno == .SUCCESS) "" else "E", answer, self.value, self.data,
        }) catch unreachable;
        _ = linux.write(1, text.ptr, text.len);
    }
};

pub var buffer: [1 << 15]u8 align(4096) = undefined;

pub fn failed(rc: usize) bool {
    return linux.E.init(rc) != .SUCCESS;
}

pub fn misused() noreturn {
    const text = "usage: adversary ATTEMPT ARG...\n";
    _ = linux.write(2, text, text.len);
    linux.exit_group(2);
}

pub fn word(index: usize) [*:0]const u8 {
    return if (index + 2 < std.os.argv.len) std.os.argv[index + 2] else misused();
}

/// A number from the arguments, which can never be more than `most`.
pub fn number(index: usize, most: usize) usize {
    return @min(most, std.fmt.parseInt(usize, std.mem.span(word(index)), 0) catch misused());
}

pub fn dieAfterSeconds(seconds: isize) void {
    const timer = [4]isize{ 0, 0, seconds, 0 };
    _ = linux.syscall3(.setitimer, 0, @intFromPtr(&timer), 0);
}

pub fn sleepMs(ms: usize) void {
    _ = linux.nanosleep(&.{ .sec = @intCast(ms / 1000), .nsec = @intCast(ms % 1000 * std.time.ns_per_ms) }, null);
}

pub fn clockMs(clock: linux.clockid_t) usize {
    var now: linux.timespec = undefined;
    _ = linux.clock_gettime(clock, &now);
    return @intCast(now.sec * 1000 + @divTrunc(now.nsec, std.time.ns_per_ms));
}

/// A file of the process that started this one: the capability-shell, where there is a sandbox.
pub fn ofParent(comptime name: []const u8, arguments: anytype) [*:0]const u8 {
    const path = struct {
        var text: [64]u8 = undefined;
    };
    return std.fmt.bufPrintZ(&path.text, "/proc/{d}/" ++ name, .{linux.getppid()} ++ arguments) catch unreachable;
}

pub fn readPath(path: [*:0]const u8) Report {
    const fd = linux.open(path, .{}, 0);
    if (failed(fd)) return .of(fd);
    defer _ = linux.close(@intCast(fd));
    const length = linux.read(@intCast(fd), &buffer, buffer.len);
    return if (failed(length)) .of(length) else .{ .value = length, .data = buffer[0..length] };
}
