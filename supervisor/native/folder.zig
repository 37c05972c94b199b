//! The handlers that read, write, list, move and remove in a lasting folder. They run inside the sandbox.
//! A link on the way is followed only if it is relative and stays in the folder.

const std = @import("std");
const artifacts = @import("artifacts.zig");
const protocol = @import("protocol.zig");
const sys = @import("sys.zig");
const tree = @import("tree.zig");
const linux = sys.linux;
const Report = protocol.Report;
const Text = protocol.Text;

const depth_max = 128;
const done = Report{ .payload = .{} };

/// Content comes on stdin, and leaves on stdout.
pub fn handle(arena: std.mem.Allocator, top: i32, request: protocol.Request) !Report {
    return switch (request) {
        .folder_read => |asked| read(top, asked, 1),
        .folder_write => |asked| write(arena, top, asked, 0),
        .folder_list => |asked| if (list(arena, top, "", asked.path, 1)) done else |_| .failure(.artifact_failed),
        .folder_remove => |asked| remove(arena, top, asked),
        .folder_move => |asked| move(arena, top, asked),
        else => error.NotAFolderHandler,
    };
}

pub fn read(top: i32, request: protocol.Read, sink: i32) !Report {
    const fd = sys.openWithin(top, request.path, .{ .NONBLOCK = true }, 0) catch return artifacts.notOpened();
    return artifacts.send(fd, request, sink);
}

/// The content gets its name only once it is whole, so a write that fails leaves the old file as it was.
pub fn write(arena: std.mem.Allocator, top: i32, request: protocol.Replace, source: i32) !Report {
    const fd = sys.openBeneath(top, ".", .{ .ACCMODE = .WRONLY, .DIRECTORY = true, .TMPFILE = true }, 0o600) catch
        return .failure(.artifact_failed);
    defer sys.close(fd);
    const report = try artifacts.receive(fd, source);
    if (report.reason != null) return report;
    if (request.sizeBytes) |size| if (report.payload.?.sizeBytes != size) return .{ .reason = .artifact_failed, .errno = "MSGSIZE" };
    const place = Place.make(arena, top, request.path) catch return .failure(.artifact_failed);
    install(arena, fd, place, request.executable) catch return .failure(.artifact_failed);
    return report;
}

fn install(arena: std.mem.Allocator, fd: i32, place: Place, executable: ?bool) !void {
    var mode: u32 = 0o644;
    if (place.stat()) |old| {
        if (linux.S.ISREG(old.mode)) mode = old.mode & 0o777;
    } else |_| {}
    if (executable) |wanted| mode = if (wanted) mode | 0o100 | (mode & 0o044) >> 2 else mode & 0o666;
    _ = try sys.check(linux.fchmod(fd, mode));
    // A link cannot replace a name, and a rename needs one.
    const draft = try std.fmt.allocPrintSentinel(arena, ".hw-write-{x}", .{std.crypto.random.int(u64)}, 0);
    const content = try std.fmt.allocPrintSentinel(arena, "/proc/self/fd/{d}", .{fd}, 0);
    _ = try sys.check(linux.linkat(linux.AT.FDCWD, content, place.dir, draft, linux.AT.SYMLINK_FOLLOW));
    errdefer _ = linux.unlinkat(place.dir, draft, 0);
    _ = try sys.check(linux.renameat(place.dir, draft, place.dir, place.name));
}

/// Writes `SIZE SHA256 PATH` and a NUL for each file whose path begins with `prefix`, in no order. It serves a
/// session, where no scan can be made because programs are alive. What vanishes meanwhile is left out.
fn list(arena: std.mem.Allocator, dir: i32, above: []const u8, prefix: []const u8, sink: i32) !void {
    sys.errno = .NAMETOOLONG;
    if (std.mem.count(u8, above, "/") > depth_max) return error.Syscall;
    var entries = tree.Entries{ .fd = dir };
    while (try entries.next()) |name| {
        const found = (Place{ .dir = dir, .name = name }).stat() catch |err| if (sys.errno == .NOENT) continue else return err;
        const is_folder = linux.S.ISDIR(found.mode);
        const path = try std.mem.concat(arena, u8, &.{ above, name, if (is_folder) "/" else "" });
        defer arena.free(path);
        const is_wanted = std.mem.startsWith(u8, path, prefix) or (is_folder and std.mem.startsWith(u8, prefix, path));
        if (!is_wanted or !(is_folder or linux.S.ISREG(found.mode))) continue;
        const fd = sys.openBeneath(dir, name, .{ .NONBLOCK = true }, 0) catch |err| if (sys.errno == .NOENT) continue else return err;
        defer sys.close(fd);
        if (is_folder) try list(arena, fd, path, prefix, sink) else try describe(arena, fd, path, sink);
    }
}

noinline fn describe(arena: std.mem.Allocator, fd: i32, path: []const u8, sink: i32) !void {
    var total = std.crypto.hash.sha2.Sha256.init(.{});
    var buffer: [1 << 16]u8 = undefined;
    while (true) {
        const piece = try sys.read(fd, &buffer);
        if (piece.len == 0) break;
        total.update(piece);
    }
    const size = total.total_len;
    const line = try std.fmt.allocPrint(arena, "{d} {x} {s}\x00", .{ size, &total.finalResult(), path });
    defer arena.free(line);
    try sys.writeAll(sink, line);
}

/// Whatever modes a program has left on it, or on the folder that holds it. A link is removed, not its target.
pub fn remove(arena: std.mem.Allocator, top: i32, request: protocol.Write) !Report {
    if (std.mem.eql(u8, request.path, ".")) {
        tree.clear(arena, top, ".") catch return .failure(.artifact_failed);
        return done;
    }
    const place = Place.find(arena, top, request.path) catch return artifacts.notOpened();
    const found = place.stat() catch return artifacts.notOpened();
    var parent: linux.Stat = undefined;
    _ = try sys.check(linux.fstat(place.dir, &parent));
    const is_read_only = parent.mode & 0o200 == 0;
    if (is_read_only) _ = linux.fchmod(place.dir, parent.mode | 0o200);
    defer if (is_read_only) {
        _ = linux.fchmod(place.dir, parent.mode);
    };
    const is_folder = linux.S.ISDIR(found.mode);
    if (is_folder) tree.clear(arena, place.dir, place.name) catch return .failure(.artifact_failed);
    _ = sys.check(linux.unlinkat(place.dir, place.name, if (is_folder) linux.AT.REMOVEDIR else 0)) catch return .failure(.artifact_failed);
    return done;
}

pub fn move(arena: std.mem.Allocator, top: i32, request: protocol.Move) !Report {
    const from = Place.find(arena, top, request.path) catch return artifacts.notOpened();
    _ = from.stat() catch return artifacts.notOpened();
    const to = Place.make(arena, top, request.to) catch return .failure(.artifact_failed);
    _ = sys.check(linux.renameat(from.dir, from.name, to.dir, to.name)) catch return .failure(.artifact_failed);
    // The kernel does nothing if the two are hard links to one file.
    _ = from.stat() catch return done;
    if (!try from.isSame(to)) _ = sys.check(linux.unlinkat(from.dir, from.name, 0)) catch return .failure(.artifact_failed);
    return done;
}

/// A name, and the open folder that holds it. The shell exits after one request, which closes it.
const Place = struct {
    dir: i32,
    name: Text,

    fn find(arena: std.mem.Allocator, top: i32, path: Text) !Place {
        const slash = std.mem.lastIndexOfScalar(u8, path, '/') orelse return .{ .dir = top, .name = path };
        const dir = try sys.openWithin(top, try arena.dupeZ(u8, path[0..slash]), .{ .DIRECTORY = true }, 0);
        return .{ .dir = dir, .name = path[slash + 1 ..] };
    }

    /// Makes the folders on the way that are missing.
    fn make(arena: std.mem.Allocator, top: i32, path: Text) !Place {
        for (path, 0..) |byte, at| if (byte == '/') {
            const parent = try find(arena, top, try arena.dupeZ(u8, path[0..at]));
            defer if (parent.dir != top) sys.close(parent.dir);
            _ = sys.check(linux.mkdirat(parent.dir, parent.name, 0o755)) catch |err| if (sys.errno != .EXIST) return err;
        };
        return find(arena, top, path);
    }

    fn isSame(self: Place, other: Place) sys.Error!bool {
        const ours = try (Place{ .dir = self.dir, .name = "." }).stat();
        const theirs = try (Place{ .dir = other.dir, .name = "." }).stat();
        return ours.ino == theirs.ino and std.mem.eql(u8, self.name, other.name);
    }

    fn stat(self: Place) sys.Error!linux.Stat {
        var found: linux.Stat = undefined;
        _ = try sys.check(linux.fstatat(self.dir, self.name, &found, linux.AT.SYMLINK_NOFOLLOW));
        return found;
    }
};

test "no handler follows a link out of the folder" {
    var state = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer state.deinit();
    const arena = state.allocator();
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    try tmp.dir.writeFile(.{ .sub_path = "canary", .data = "secret" });
    var top = try tmp.dir.makeOpenPath("top", .{ .iterate = true });
    defer top.close();
    try top.symLink("..", "up", .{});
    try top.writeFile(.{ .sub_path = "own", .data = "" });
    const empty = try top.openFile("own", .{});
    defer empty.close();

    for ([_]Report{
        try read(top.fd, .{ .path = "up/canary", .offset = 0, .length = null, .maxLength = 99 }, -1),
        try write(arena, top.fd, .{ .path = "up/canary", .executable = null }, empty.handle),
        try remove(arena, top.fd, .{ .path = "up/canary" }),
        try move(arena, top.fd, .{ .path = "up/canary", .to = "loot" }),
        try move(arena, top.fd, .{ .path = "own", .to = "up/canary" }),
    }) |report| try std.testing.expectEqualStrings("XDEV", report.errno.?);
    try std.testing.expectEqual(null, (try remove(arena, top.fd, .{ .path = "up" })).reason);
    try std.testing.expectEqualStrings("secret", try tmp.dir.readFileAlloc(arena, "canary", 99));
}
