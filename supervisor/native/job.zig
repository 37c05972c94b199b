//! One child of a session's shell: a program, or a file handler, with the shell's ends of its descriptors.

const std = @import("std");
const exec = @import("exec.zig");
const lasting = @import("folder.zig");
const protocol = @import("protocol.zig");
const sys = @import("sys.zig");
const linux = sys.linux;
const Report = protocol.Report;

/// In the child. A successful exec closes the report's.
const channel_fd = 3;
const report_fd = 4;

/// A descriptor that never blocks, or -1 once it is closed.
pub const End = struct {
    fd: i32 = -1,

    pub fn isOpen(self: End) bool {
        return self.fd >= 0;
    }

    pub fn close(self: *End) void {
        if (self.isOpen()) sys.close(self.fd);
        self.fd = -1;
    }

    /// What has come, which may be nothing. It closes at end-of-file.
    pub fn read(self: *End, buffer: []u8) []u8 {
        if (!self.isOpen()) return buffer[0..0];
        const got = sys.read(self.fd, buffer) catch if (sys.errno == .AGAIN) return buffer[0..0] else buffer[0..0];
        if (got.len == 0) self.close();
        return got;
    }

    /// How much was taken. It closes if nobody reads.
    pub fn write(self: *End, bytes: []const u8) usize {
        if (!self.isOpen() or bytes.len == 0) return 0;
        return sys.check(linux.write(self.fd, bytes.ptr, bytes.len)) catch {
            if (sys.errno != .AGAIN) self.close();
            return 0;
        };
    }
};

/// Keeps the latest bytes of a stream that nobody is following.
pub const Backlog = struct {
    ring: []u8,
    total: usize = 0,

    pub fn fill(self: *Backlog, from: *End) void {
        self.total += from.read(self.ring[self.total % self.ring.len ..]).len;
    }

    pub fn hasDropped(self: Backlog) bool {
        return self.total > self.ring.len;
    }

    /// What it holds, oldest first. It is empty afterwards.
    pub fn take(self: *Backlog) [2][]const u8 {
        defer self.total = 0;
        const at = self.total % self.ring.len;
        return if (self.total < self.ring.len) .{ self.ring[0..at], "" } else .{ self.ring[at..], self.ring[0..at] };
    }
};

pub const Job = struct {
    style: protocol.Style,
    pid: i32 = 0,
    stdin: End = .{},
    /// stdout and stderr.
    outputs: [2]End = .{ .{}, .{} },
    backlogs: [2]Backlog,
    channel: End = .{},
    /// The child's own report: a file handler's outcome, or why a program was not started.
    report: End = .{},
    said: [256]u8 = undefined,
    said_bytes: usize = 0,
    /// Its wait status, once it has been reaped.
    status: ?u32 = null,

    pub fn start(arena: std.mem.Allocator, request: protocol.Request, style: protocol.Style, session: protocol.Session) !Job {
        // Pages that are never written to cost no memory.
        const rings = try std.posix.mmap(null, 2 * session.keepBytes, linux.PROT.READ | linux.PROT.WRITE, .{ .TYPE = .PRIVATE, .ANONYMOUS = true }, -1, 0);
        var job = Job{ .style = style, .backlogs = .{ .{ .ring = rings[0..session.keepBytes] }, .{ .ring = rings[session.keepBytes..] } } };
        errdefer job.discard();
        var theirs = [_]End{.{}} ** (report_fd + 1);
        defer for (&theirs) |*end| end.close();
        try pipe(&theirs[0], &job.stdin);
        try pipe(&job.outputs[0], &theirs[1]);
        try pipe(&job.outputs[1], &theirs[2]);
        try pipe(&job.report, &theirs[report_fd]);
        if (style == .driver) {
            var pair: [2]i32 = undefined;
            _ = try sys.check(linux.socketpair(linux.AF.UNIX, linux.SOCK.STREAM, 0, &pair));
            job.channel.fd, theirs[channel_fd].fd = pair;
            job.stdin.close();
        }
        for (job.ends()) |end| _ = linux.fcntl(end.fd, linux.F.SETFL, @as(u32, @bitCast(linux.O{ .NONBLOCK = true })));

        job.pid = @intCast(try sys.check(linux.fork()));
        if (job.pid == 0) {
            const report = become(arena, request, session, theirs) catch Report.failure(.exec_failed);
            sys.writeAll(report_fd, protocol.render(arena, report) catch "") catch {};
            linux.exit_group(127);
        }
        _ = linux.syscall2(.setpgid, sys.arg(job.pid), 0); // or a signal could come before the child has done so
        return job;
    }

    fn ends(self: *Job) [5]*End {
        return .{ &self.stdin, &self.outputs[0], &self.outputs[1], &self.channel, &self.report };
    }

    /// To the job's process group, and to the job if it has left that. Once it has been reaped, its number may be another's.
    pub fn signal(self: Job, number: u8) void {
        if (self.pid == 0 or self.status != null) return;
        _ = linux.kill(-self.pid, number);
        // The second test is for a job that moves back and forth.
        if (linux.syscall1(.getpgid, sys.arg(self.pid)) != self.pid or number == linux.SIG.KILL) _ = linux.kill(self.pid, number);
    }

    /// What it has left in its group ends with it.
    pub fn noteEnd(self: *Job, status: u32) void {
        _ = linux.kill(-self.pid, linux.SIG.KILL);
        self.status = status;
        self.stdin.close();
        self.readReport();
        self.report.close();
    }

    pub fn readReport(self: *Job) void {
        self.said_bytes += self.report.read(self.said[self.said_bytes..]).len;
    }

    pub fn hasStarted(self: Job) bool {
        return !self.report.isOpen() and self.said_bytes == 0;
    }

    pub fn outcome(self: *const Job, arena: std.mem.Allocator) Report {
        return std.json.parseFromSliceLeaky(Report, arena, self.said[0..self.said_bytes], .{}) catch .ofStatus(self.status.?);
    }

    pub fn discard(self: *Job) void {
        self.signal(linux.SIG.KILL);
        for (self.ends()) |end| end.close();
        _ = linux.munmap(self.backlogs[0].ring.ptr, 2 * self.backlogs[0].ring.len);
    }
};

fn pipe(reading: *End, writing: *End) sys.Error!void {
    var pair: [2]i32 = undefined;
    _ = try sys.check(linux.pipe2(&pair, .{}));
    reading.fd, writing.fd = pair;
}

/// In the child, which stays undumpable until it executes a program. It keeps none of the shell's descriptors.
fn become(arena: std.mem.Allocator, request: protocol.Request, session: protocol.Session, own: [report_fd + 1]End) !Report {
    for (own, 0..) |end, number| {
        const flags: u32 = @bitCast(linux.O{ .CLOEXEC = number == report_fd });
        if (end.isOpen()) _ = try sys.check(linux.dup3(end.fd, @intCast(number), flags)) else sys.close(@intCast(number));
    }
    try sys.closeRange(report_fd + 1, std.math.maxInt(i32));
    _ = linux.sigprocmask(linux.SIG.SETMASK, &linux.sigemptyset(), null);
    if (request == .exec_argv) return .failure(exec.become(arena, request.exec_argv));
    return lasting.handle(arena, try sys.openFolder(session.path), request);
}

test "a backlog keeps the latest bytes, and knows when it has dropped some" {
    var ends: [2]End = undefined;
    try pipe(&ends[0], &ends[1]);
    defer for (&ends) |*end| end.close();
    var ring: [4]u8 = undefined;
    var backlog = Backlog{ .ring = &ring };
    for ([_][2][]const u8{ .{ "ab", "ab" }, .{ "abcd", "abcd" }, .{ "abcdefghij", "ghij" } }) |case| {
        try std.testing.expectEqual(case[0].len, ends[1].write(case[0]));
        while (backlog.total < case[0].len) backlog.fill(&ends[0]);
        try std.testing.expectEqual(case[0].len > ring.len, backlog.hasDropped());
        const kept = try std.mem.concat(std.testing.allocator, u8, &backlog.take());
        defer std.testing.allocator.free(kept);
        try std.testing.expectEqualStrings(case[1], kept);
    }
}
