//! Walks an operation's workspace with that operation's uid, so that the privileged supervisor
//! never has to.
//!
//!     workspace-helper measure|export FOLDER MAX_BYTES MAX_ENTRIES MAX_DEPTH
//!     workspace-helper clear FOLDER
//!     workspace-helper scan BOOT_ID FOLDER MAX_BYTES MAX_ENTRIES
//!     workspace-helper list BOOT_ID PREFIX AFTER LIMIT
//!
//! `measure` and `export` write records to stdout: a kind (1 byte), the length of a path (2),
//! a size (8), all little-endian, then the path, and then the content if the kind is a file.
//! The walk stops at the first cap that it passes. `measure` writes the last record alone,
//! changes nothing, and may run while the sandbox does.
//!
//! `scan` and `list` are for a lasting folder, and have its index as stdin: see folder_scan.zig.

const std = @import("std");
const folder_scan = @import("folder_scan.zig");
const sys = @import("sys.zig");
const tree = @import("tree.zig");
const linux = sys.linux;

pub const std_options = sys.options;

const Kind = enum(u8) {
    file = 'f',
    executable = 'x',
    folder = 'd',
    link = 'l',
    special = 's',
    // Last records. Their size is the bytes counted so far.
    complete = '.',
    too_large = 'B',
    too_many = 'N',
    too_deep = 'D',
};

const depth_ceiling = 256;

const Walk = struct {
    out: i32,
    exporting: bool,
    max_bytes: u64,
    max_entries: u64,
    max_depth: u8,
    bytes: u64 = 0,
    entries: u64 = 0,
    path: [depth_ceiling * 256 - 1]u8 = undefined,

    fn run(self: *Walk, parent: i32, name: [*:0]const u8) sys.Error!void {
        const last = try self.folder(parent, name, 0, 0);
        try self.record(last, "", self.bytes);
    }

    fn folder(self: *Walk, parent: i32, name: [*:0]const u8, prefix: usize, depth: usize) sys.Error!Kind {
        const fd = if (self.exporting)
            try tree.forceOpen(parent, name)
        else
            sys.openBeneath(parent, name, .{ .DIRECTORY = true }, 0) catch return .complete;
        defer sys.close(fd);
        var entries = tree.Entries{ .fd = fd };
        while (entries.next() catch |err| if (self.exporting) return err else null) |child| {
            self.entries += 1;
            if (self.entries > self.max_entries) return .too_many;
            if (depth == self.max_depth) return .too_deep;
            const outcome = try self.entry(fd, child, prefix, depth);
            if (outcome != .complete) return outcome;
        }
        return .complete;
    }

    fn entry(self: *Walk, dir: i32, name: [:0]const u8, prefix: usize, depth: usize) sys.Error!Kind {
        var stat: linux.Stat = undefined;
        _ = sys.check(linux.fstatat(dir, name, &stat, linux.AT.SYMLINK_NOFOLLOW)) catch |err|
            return if (self.exporting) err else .complete;
        @memcpy(self.path[prefix..][0..name.len], name);
        const path = self.path[0 .. prefix + name.len];
        if (linux.S.ISDIR(stat.mode)) {
            if (self.exporting) try self.record(.folder, path, 0);
            self.path[path.len] = '/';
            return self.folder(dir, name, path.len + 1, depth + 1);
        }
        if (!linux.S.ISREG(stat.mode)) {
            if (self.exporting) try self.record(if (linux.S.ISLNK(stat.mode)) .link else .special, path, 0);
            return .complete;
        }
        // The apparent size counts: a sparse file takes no blocks here, but its copy would.
        const size: u64 = @intCast(stat.size);
        self.bytes +|= size;
        if (self.bytes > self.max_bytes) return .too_large;
        if (self.exporting) {
            // Only the read bit is added, because another hard link may be looked at later.
            if (stat.mode & 0o400 == 0) _ = try sys.check(linux.fchmodat(dir, name, stat.mode & 0o100 | 0o400, 0));
            const fd = try sys.openBeneath(dir, name, .{}, 0);
            defer sys.close(fd);
            try self.record(if (stat.mode & 0o100 != 0) .executable else .file, path, size);
            try self.copy(fd, size);
        }
        return .complete;
    }

    fn copy(self: *Walk, fd: i32, size: u64) sys.Error!void {
        var rest = size;
        while (rest > 0) {
            const sent = try sys.check(linux.sendfile(self.out, fd, null, rest));
            if (sent == 0) {
                sys.errno = .IO;
                return error.Syscall;
            }
            rest -= sent;
        }
    }

    fn record(self: *Walk, kind: Kind, path: []const u8, size: u64) sys.Error!void {
        var header: [11]u8 = undefined;
        header[0] = @intFromEnum(kind);
        std.mem.writeInt(u16, header[1..3], @intCast(path.len), .little);
        std.mem.writeInt(u64, header[3..11], size, .little);
        try sys.writeAll(self.out, &header);
        try sys.writeAll(self.out, path);
    }
};

const synopsis = "usage: workspace-helper measure|export FOLDER MAX_BYTES MAX_ENTRIES MAX_DEPTH | clear FOLDER | scan|list BOOT_ID ...\n";

pub fn main() void {
    const argv = std.os.argv;
    if (argv.len < 3) sys.usage(synopsis);
    const action = std.meta.stringToEnum(enum { measure, @"export", clear, scan, list }, std.mem.span(argv[1])) orelse sys.usage(synopsis);
    const name = argv[2];
    var arena = std.heap.ArenaAllocator.init(std.heap.page_allocator);
    if (action == .clear) {
        return tree.clear(arena.allocator(), linux.AT.FDCWD, name) catch sys.die(1, "workspace-helper: empty", std.mem.span(name));
    }
    if (argv.len != 6) sys.usage(synopsis);
    if (action == .scan) {
        var scan = folder_scan.Scan{ .arena = arena.allocator(), .max_bytes = number(u64, argv[4]), .max_entries = number(u64, argv[5]) };
        return scan.run(linux.AT.FDCWD, argv[3], 0, bootId(argv[2]), 1) catch |err| sys.die(1, "workspace-helper: scan:", @errorName(err));
    }
    if (action == .list) {
        return folder_scan.list(arena.allocator(), 0, bootId(argv[2]), std.mem.span(argv[3]), std.mem.span(argv[4]), number(u64, argv[5]), 1) catch |err|
            sys.die(1, "workspace-helper: list:", @errorName(err));
    }
    var walk = Walk{
        .out = 1,
        .exporting = action == .@"export",
        .max_bytes = number(u64, argv[3]),
        .max_entries = number(u64, argv[4]),
        .max_depth = number(u8, argv[5]),
    };
    walk.run(linux.AT.FDCWD, name) catch sys.die(1, "workspace-helper: walk", std.mem.span(name));
}

fn bootId(word: [*:0]const u8) [36]u8 {
    return if (std.mem.len(word) == 36) word[0..36].* else sys.usage(synopsis);
}

fn number(comptime T: type, word: [*:0]const u8) T {
    return std.fmt.parseInt(T, std.mem.span(word), 10) catch sys.usage(synopsis);
}

fn exported(dir: i32, caps: struct { bytes: u64 = 99, entries: u64 = 99, depth: u8 = 99 }, buffer: []u8) ![]u8 {
    const pipe = try std.posix.pipe();
    defer for (pipe) |fd| sys.close(fd);
    var walk = Walk{ .out = pipe[1], .exporting = true, .max_bytes = caps.bytes, .max_entries = caps.entries, .max_depth = caps.depth };
    try walk.run(dir, "top");
    return sys.read(pipe[0], buffer);
}

test "a file is copied, and each cap ends the walk under its own name" {
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    try tmp.dir.makePath("top/a");
    try tmp.dir.writeFile(.{ .sub_path = "top/a/b", .data = "hi" });
    var buffer: [256]u8 = undefined;
    const two = "\x02" ++ "\x00" ** 7;
    try std.testing.expectEqualStrings(
        "d\x01" ++ "\x00" ** 9 ++ "a" ++ "f\x03\x00" ++ two ++ "a/bhi" ++ ".\x00\x00" ++ two,
        try exported(tmp.dir.fd, .{ .bytes = 2, .entries = 2, .depth = 2 }, &buffer),
    );
    try std.testing.expectEqual('B', (try exported(tmp.dir.fd, .{ .bytes = 1 }, &buffer))[12]);
    try std.testing.expectEqual('N', (try exported(tmp.dir.fd, .{ .entries = 1 }, &buffer))[12]);
    try std.testing.expectEqual('D', (try exported(tmp.dir.fd, .{ .depth = 1 }, &buffer))[12]);
}

test "a link is named and never followed" {
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    try tmp.dir.makePath("top");
    try tmp.dir.writeFile(.{ .sub_path = "canary", .data = "secret" });
    try tmp.dir.symLink("../canary", "top/l", .{});
    var buffer: [256]u8 = undefined;
    try std.testing.expectEqualStrings("l\x01" ++ "\x00" ** 9 ++ "l." ++ "\x00" ** 10, try exported(tmp.dir.fd, .{}, &buffer));
}

test {
    _ = .{ tree, folder_scan };
}
