//! Tells which files in a session's folder have changed from one call to the next. This is advice: it goes by sizes
//! and times, while programs may be running. The closing result's hash is the evidence.

const std = @import("std");
const sys = @import("sys.zig");
const tree = @import("tree.zig");
const linux = sys.linux;

const entries_max = 20_000;
/// The walk goes this much further, so that a few folders can change and the rest still be too many.
const entries_spare = 5_000;
const depth_max = 32;
const listed_max = 200;
/// Tools fill these with thousands of files, so each counts as one entry.
const unwalked = [_][]const u8{ ".git", ".venv", "__pycache__", "node_modules", "venv" };

const Stamp = struct { inode: u64, size: i64, changed: linux.timespec };
/// By path. A folder's ends in a slash.
const Listing = std.StringArrayHashMapUnmanaged(Stamp);
/// A folder that still has this stamp has at least so many entries.
const Counted = struct { path: [:0]const u8, stamp: Stamp, entries: usize };

pub const Changes = struct {
    top: i32,
    /// The last listing is in one, while the next is made in the other.
    arenas: [2]std.heap.ArenaAllocator = @splat(.init(std.heap.page_allocator)),
    last: ?Listing = null,
    /// The folders of the last walk, if that found too many entries.
    crowded: []const Counted = &.{},

    pub fn init(top: i32) Changes {
        return .{ .top = top };
    }

    /// Records that each end in a NUL: `a`, `m` or `d` and a path, and last `+` and how many more there are.
    /// It fails the first time, and for a folder with too many entries.
    pub fn since(self: *Changes, arena: std.mem.Allocator) ![]const u8 {
        if (self.isStillCrowded()) return error.TooManyEntries;
        const last = self.last;
        self.last = null;
        self.crowded = &.{};
        std.mem.swap(std.heap.ArenaAllocator, &self.arenas[0], &self.arenas[1]);
        _ = self.arenas[0].reset(.retain_capacity);
        var walk = Walk{ .arena = self.arenas[0].allocator() };
        try walk.folder(self.top, ".", "", 0);
        if (walk.listing.count() > entries_max) {
            self.crowded = walk.counted.items;
            return error.TooManyEntries;
        }
        const now = walk.listing;
        self.last = now;

        const before = last orelse return error.NothingToCompare;
        var records = Records{ .arena = arena };
        for (now.keys(), now.values()) |path, stamp| {
            if (before.get(path)) |old| {
                if (!std.meta.eql(old, stamp)) try records.add('m', path);
            } else try records.add('a', path);
        }
        for (before.keys()) |path| if (!now.contains(path)) try records.add('d', path);
        try records.text.print(arena, "+{d}\x00", .{records.count -| listed_max});
        return records.text.items;
    }

    /// It looks only at folders, so a large project does not pay for a walk that would be given up.
    fn isStillCrowded(self: Changes) bool {
        var entries: usize = 0;
        for (self.crowded) |folder| {
            var stat: linux.Stat = undefined;
            _ = sys.check(linux.fstatat(self.top, folder.path, &stat, 0)) catch continue;
            if (std.meta.eql(stampOf(stat), folder.stamp)) entries += folder.entries;
        }
        return entries > entries_max;
    }
};

const Records = struct {
    arena: std.mem.Allocator,
    text: std.ArrayList(u8) = .empty,
    count: usize = 0,

    fn add(self: *Records, kind: u8, path: []const u8) !void {
        self.count += 1;
        if (self.count <= listed_max) try self.text.print(self.arena, "{c}{s}\x00", .{ kind, path });
    }
};

const Walk = struct {
    arena: std.mem.Allocator,
    listing: Listing = .{},
    counted: std.ArrayList(Counted) = .empty,

    fn folder(self: *Walk, parent: i32, name: [*:0]const u8, above: []const u8, depth: usize) !void {
        var entries = tree.Entries{ .fd = sys.openBeneath(parent, name, .{ .DIRECTORY = true }, 0) catch return };
        defer sys.close(entries.fd);
        var stat: linux.Stat = undefined;
        _ = try sys.check(linux.fstat(entries.fd, &stat));
        var own = Counted{ .path = try std.mem.concatWithSentinel(self.arena, u8, &.{ above, "." }, 0), .stamp = stampOf(stat), .entries = 0 };
        while (self.listing.count() < entries_max + entries_spare) {
            const entry = (entries.next() catch null) orelse break;
            _ = sys.check(linux.fstatat(entries.fd, entry, &stat, linux.AT.SYMLINK_NOFOLLOW)) catch continue;
            const is_folder = linux.S.ISDIR(stat.mode);
            const is_walked = is_folder and depth < depth_max and !isUnwalked(entry);
            const path = try std.mem.concat(self.arena, u8, &.{ above, entry, if (is_folder) "/" else "" });
            try self.listing.put(self.arena, path, if (is_walked) std.mem.zeroes(Stamp) else stampOf(stat));
            own.entries += 1;
            if (is_walked) try self.folder(entries.fd, entry, path, depth + 1);
        }
        try self.counted.append(self.arena, own);
    }
};

fn stampOf(stat: linux.Stat) Stamp {
    return .{ .inode = stat.ino, .size = stat.size, .changed = stat.ctime() };
}

fn isUnwalked(name: []const u8) bool {
    for (unwalked) |each| if (std.mem.eql(u8, name, each)) return true;
    return false;
}

test "each change is listed once" {
    var state = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer state.deinit();
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    var changes = Changes.init(tmp.dir.fd);
    try std.testing.expectError(error.NothingToCompare, changes.since(state.allocator()));

    try tmp.dir.makePath("a/node_modules/b");
    try std.testing.expectEqualStrings("aa/\x00aa/node_modules/\x00+0\x00", try changes.since(state.allocator()));
    try tmp.dir.writeFile(.{ .sub_path = "a/f", .data = "" });
    try std.testing.expectEqualStrings("aa/f\x00+0\x00", try changes.since(state.allocator()));
    try tmp.dir.writeFile(.{ .sub_path = "a/f", .data = "longer" });
    try std.testing.expectEqualStrings("ma/f\x00+0\x00", try changes.since(state.allocator()));
    try tmp.dir.deleteFile("a/f");
    try std.testing.expectEqualStrings("da/f\x00+0\x00", try changes.since(state.allocator()));
    try std.testing.expectEqualStrings("+0\x00", try changes.since(state.allocator()));
}

test "a folder with too many entries is not walked again until enough of it has changed" {
    var state = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer state.deinit();
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    try tmp.dir.makePath("many");
    try tmp.dir.writeFile(.{ .sub_path = "file", .data = "" });
    for (0..entries_max + 1) |number| {
        try std.posix.linkat(tmp.dir.fd, "file", tmp.dir.fd, try std.fmt.allocPrint(state.allocator(), "many/{d}", .{number}), 0);
    }
    var changes = Changes.init(tmp.dir.fd);
    try std.testing.expectError(error.TooManyEntries, changes.since(state.allocator()));
    try tmp.dir.deleteFile("file");
    try std.testing.expect(changes.isStillCrowded());

    try tmp.dir.deleteTree("many");
    try std.testing.expectError(error.NothingToCompare, changes.since(state.allocator()));
    try std.testing.expectEqualStrings("+0\x00", try changes.since(state.allocator()));
}
