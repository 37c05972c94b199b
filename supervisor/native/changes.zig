//! Tells which files in a session's folder have changed from one call to the next. This is advice: it goes by sizes
//! and times, while programs may be running. The closing result's hash is the evidence.

const std = @import("std");
const sys = @import("sys.zig");
const tree = @import("tree.zig");
const linux = sys.linux;

const entries_max = 20_000;
const depth_max = 32;
const listed_max = 200;
/// Tools fill these with thousands of files, so each counts as one entry.
const unwalked = [_][]const u8{ ".git", ".venv", "__pycache__", "node_modules", "venv" };

const Stamp = struct { inode: u64, size: i64, changed: linux.timespec };
/// By path. A folder's ends in a slash.
const Listing = std.StringArrayHashMapUnmanaged(Stamp);

pub const Changes = struct {
    top: i32,
    /// The last listing is in one, while the next is made in the other.
    arenas: [2]std.heap.ArenaAllocator = @splat(.init(std.heap.page_allocator)),
    last: ?Listing = null,

    pub fn init(top: i32) Changes {
        return .{ .top = top };
    }

    /// Records that each end in a NUL: `a`, `m` or `d` and a path, and last `+` and how many more there are.
    /// It fails the first time, and for a folder with too many entries.
    pub fn since(self: *Changes, arena: std.mem.Allocator) ![]const u8 {
        const last = self.last;
        self.last = null;
        std.mem.swap(std.heap.ArenaAllocator, &self.arenas[0], &self.arenas[1]);
        _ = self.arenas[0].reset(.retain_capacity);
        var now = Listing{};
        try walk(self.arenas[0].allocator(), &now, self.top, ".", "", 0);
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

fn walk(arena: std.mem.Allocator, listing: *Listing, parent: i32, name: [*:0]const u8, above: []const u8, depth: usize) !void {
    var entries = tree.Entries{ .fd = sys.openBeneath(parent, name, .{ .DIRECTORY = true }, 0) catch return };
    defer sys.close(entries.fd);
    while (entries.next() catch null) |entry| {
        var stat: linux.Stat = undefined;
        _ = sys.check(linux.fstatat(entries.fd, entry, &stat, linux.AT.SYMLINK_NOFOLLOW)) catch continue;
        if (listing.count() == entries_max) return error.TooManyEntries;
        const is_folder = linux.S.ISDIR(stat.mode);
        const is_walked = is_folder and depth < depth_max and !isUnwalked(entry);
        const path = try std.mem.concat(arena, u8, &.{ above, entry, if (is_folder) "/" else "" });
        const stamp = Stamp{ .inode = stat.ino, .size = stat.size, .changed = stat.ctime() };
        try listing.put(arena, path, if (is_walked) std.mem.zeroes(Stamp) else stamp);
        if (is_walked) try walk(arena, listing, entries.fd, entry, path, depth + 1);
    }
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
