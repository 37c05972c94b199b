//! What the last scan of a lasting folder found: each entry with its hash, in the order of their paths.
//!
//! The supervisor keeps this file where no sandbox can reach it. It only saves work: one that is
//! missing, torn or damaged, or is from before the host last booted, counts as empty.

const std = @import("std");
const sys = @import("sys.zig");
const linux = sys.linux;
const Sha256 = std.crypto.hash.sha2.Sha256;

pub const Digest = [32]u8;
/// After a power cut, a file's content and its ctime may be from different moments.
pub const BootId = [36]u8;

pub const Kind = enum(u8) { file = 'f', folder = 'd', link = 'l', fifo = 'p' };

/// Says that an inode is as it was. A ctime of 0 says nothing, and matches no inode.
pub const Stamp = extern struct { inode: u64, size: u64, ctime_ns: i64 };

pub const Facts = extern struct {
    stamp: Stamp,
    /// Of a file's content or a link's target, and otherwise of nothing.
    digest: Digest,
    mode: u16,
    path_length: u16,
    kind: Kind,
    padding: [3]u8 = @splat(0),
};

/// A folder's path ends in a slash.
pub const Entry = struct { facts: Facts, path: []const u8 };

const Header = extern struct { checksum: u64, version: u32 = 1, boot_id: BootId, tree_hash: Digest };

pub const Cursor = struct {
    rest: []const u8,

    pub fn peek(self: Cursor) ?Entry {
        if (self.rest.len == 0) return null;
        const facts = std.mem.bytesToValue(Facts, self.rest[0..@sizeOf(Facts)]);
        return .{ .facts = facts, .path = self.rest[@sizeOf(Facts)..][0..facts.path_length] };
    }

    pub fn next(self: *Cursor) ?Entry {
        const entry = self.peek() orelse return null;
        self.rest = self.rest[@sizeOf(Facts) + entry.path.len ..];
        return entry;
    }
};

pub const Index = struct {
    tree_hash: Digest,
    entries: []const u8,

    pub fn load(arena: std.mem.Allocator, fd: i32, boot_id: BootId) !?Index {
        const file = std.fs.File{ .handle = fd };
        const bytes = try arena.alloc(u8, try file.getEndPos());
        if (try file.preadAll(bytes, 0) != bytes.len or bytes.len < @sizeOf(Header)) return null;
        const found = std.mem.bytesToValue(Header, bytes[0..@sizeOf(Header)]);
        const index = Index{ .tree_hash = found.tree_hash, .entries = bytes[@sizeOf(Header)..] };
        return if (std.meta.eql(found, index.header(boot_id))) index else null;
    }

    pub fn save(self: Index, fd: i32, boot_id: BootId) !void {
        const file = std.fs.File{ .handle = fd };
        try file.pwriteAll(std.mem.asBytes(&self.header(boot_id)), 0);
        try file.pwriteAll(self.entries, @sizeOf(Header));
        try file.setEndPos(@sizeOf(Header) + self.entries.len);
    }

    fn header(self: Index, boot_id: BootId) Header {
        const checksum = std.hash.Wyhash.hash(std.hash.Wyhash.hash(0, &self.tree_hash), self.entries);
        return .{ .checksum = checksum, .boot_id = boot_id, .tree_hash = self.tree_hash };
    }
};

/// The hash that docs/folders.md defines: of `KIND MODE DIGEST PATH` and a NUL, for each entry.
pub fn treeHash(entries: []const u8) Digest {
    var total = Sha256.init(.{});
    var cursor = Cursor{ .rest = entries };
    while (cursor.next()) |entry| {
        var buffer: [80]u8 = undefined;
        const digest = std.fmt.bytesToHex(entry.facts.digest, .lower);
        total.update(std.fmt.bufPrint(&buffer, "{c} {o:0>3} {s} ", .{ @intFromEnum(entry.facts.kind), entry.facts.mode, digest }) catch unreachable);
        total.update(entry.path);
        total.update("\x00");
    }
    return total.finalResult();
}

test "an index is believed only whole, and only until the next boot" {
    var state = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer state.deinit();
    const arena = state.allocator();
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    const file = try tmp.dir.createFile("index", .{ .read = true });
    defer file.close();

    try std.testing.expectEqual(null, try Index.load(arena, file.handle, @splat('a')));
    try (Index{ .tree_hash = @splat(7), .entries = "entries" }).save(file.handle, @splat('a'));
    try std.testing.expectEqualStrings("entries", (try Index.load(arena, file.handle, @splat('a'))).?.entries);
    try std.testing.expectEqual(null, try Index.load(arena, file.handle, @splat('b')));
    try file.pwriteAll("E", @sizeOf(Header));
    try std.testing.expectEqual(null, try Index.load(arena, file.handle, @splat('a')));
}
