//! The handlers that read, write and count files. The kernel resolves every path beneath
//! the given folder, so no spelling of a path leads out of it.

const std = @import("std");
const protocol = @import("protocol.zig");
const sys = @import("sys.zig");
const linux = sys.linux;
const Report = protocol.Report;

pub fn read(folder: i32, request: protocol.Read, sink: i32) !Report {
    return send(sys.openBeneath(folder, request.path, .{ .NONBLOCK = true }, 0) catch return notOpened(), request, sink);
}

/// The report for a path that the last system call could not use.
pub fn notOpened() Report {
    return .failure(if (sys.errno == .NOENT or sys.errno == .NOTDIR) .artifact_not_found else .artifact_failed);
}

/// Copies the requested part of `fd` to `sink`, and closes `fd`.
pub fn send(fd: i32, request: protocol.Read, sink: i32) !Report {
    defer sys.close(fd);
    var stat: linux.Stat = undefined;
    _ = try sys.check(linux.fstat(fd, &stat));
    if (!linux.S.ISREG(stat.mode)) return .{ .reason = .artifact_not_found };

    const size: u64 = @intCast(stat.size);
    const rest = size -| request.offset;
    const length = @min(request.length orelse rest, rest);
    if (length > request.maxLength) return .{ .reason = .artifact_too_large, .payload = .{ .sizeBytes = size } };
    var sent: u64 = 0;
    var buffer: [1 << 16]u8 = undefined;
    while (sent < length) {
        const wanted = @min(buffer.len, length - sent);
        const got = sys.check(linux.pread(fd, &buffer, wanted, @intCast(request.offset + sent))) catch return .failure(.artifact_failed);
        if (got == 0) break;
        try sys.writeAll(sink, buffer[0..got]);
        sent += got;
    }
    return .{ .payload = .{ .sizeBytes = size, .eof = sent == rest } };
}

pub fn write(arena: std.mem.Allocator, folder: i32, request: protocol.Write, source: i32) !Report {
    const fd = create(arena, folder, request.path) catch return .failure(.artifact_failed);
    defer sys.close(fd);
    return receive(fd, source);
}

/// Copies all of `source` to `fd`.
pub fn receive(fd: i32, source: i32) !Report {
    var size: u64 = 0;
    var buffer: [1 << 16]u8 = undefined;
    while (true) {
        const chunk = try sys.read(source, &buffer);
        if (chunk.len == 0) return .{ .payload = .{ .sizeBytes = size } };
        sys.writeAll(fd, chunk) catch return .failure(.artifact_failed);
        size += chunk.len;
    }
}

pub fn count(arena: std.mem.Allocator, folder: i32) !Report {
    var files: u64 = 0;
    var walker = try (std.fs.Dir{ .fd = folder }).walk(arena);
    defer walker.deinit();
    while (try walker.next()) |entry| files += @intFromBool(entry.kind == .file);
    return .{ .payload = .{ .count = files } };
}

fn create(arena: std.mem.Allocator, folder: i32, path: []const u8) !i32 {
    const slash = std.mem.indexOfScalar(u8, path, '/') orelse
        return sys.openBeneath(folder, try arena.dupeZ(u8, path), .{ .ACCMODE = .WRONLY, .CREAT = true, .EXCL = true }, 0o644);
    const name = try arena.dupeZ(u8, path[0..slash]);
    _ = sys.check(linux.mkdirat(folder, name, 0o755)) catch |err| if (sys.errno != .EXIST) return err;
    const child = try sys.openBeneath(folder, name, .{ .DIRECTORY = true }, 0);
    defer sys.close(child);
    return create(arena, child, path[slash + 1 ..]);
}

fn writeText(arena: std.mem.Allocator, folder: i32, path: protocol.Text, text: []const u8) !Report {
    const pipe = try std.posix.pipe();
    defer sys.close(pipe[0]);
    try sys.writeAll(pipe[1], text);
    sys.close(pipe[1]);
    return write(arena, folder, .{ .path = path }, pipe[0]);
}

test "what is written is read back, whole or in part" {
    var state = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer state.deinit();
    const arena = state.allocator();
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();

    try std.testing.expectEqual(5, (try writeText(arena, tmp.dir.fd, "a/b/c", "hello")).payload.?.sizeBytes);
    try std.testing.expectEqual(1, (try count(arena, try sys.openBeneath(tmp.dir.fd, ".", .{}, 0))).payload.?.count);
    const pipe = try std.posix.pipe();
    defer for (pipe) |fd| sys.close(fd);
    const part = (try read(tmp.dir.fd, .{ .path = "a/b/c", .offset = 1, .length = 3, .maxLength = 4 }, pipe[1])).payload.?;
    var buffer: [8]u8 = undefined;
    try std.testing.expectEqualStrings("ell", try sys.read(pipe[0], &buffer));
    try std.testing.expect(!part.eof.?);
    const whole = try read(tmp.dir.fd, .{ .path = "a/b/c", .offset = 0, .length = null, .maxLength = 4 }, pipe[1]);
    try std.testing.expectEqual(.artifact_too_large, whole.reason);
}

test "no path leads out of the folder" {
    var state = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer state.deinit();
    const arena = state.allocator();
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    try tmp.dir.writeFile(.{ .sub_path = "canary", .data = "secret" });
    var jail = try tmp.dir.makeOpenPath("jail", .{});
    defer jail.close();
    try jail.symLink("..", "up", .{});

    for ([_]protocol.Text{ "../canary", "up/canary" }) |path| {
        const report = try read(jail.fd, .{ .path = path, .offset = 0, .length = null, .maxLength = 99 }, -1);
        try std.testing.expectEqual(.artifact_failed, report.reason);
    }
    for ([_]protocol.Text{ "../new", "up/new", "/new", "a/../../new" }) |path| {
        try std.testing.expectEqual(.artifact_failed, (try writeText(arena, jail.fd, path, "x")).reason);
    }
    try std.testing.expectError(error.FileNotFound, tmp.dir.access("new", .{}));
}
