//! Hashes a lasting folder, and says what has changed since the last scan. No process of its run may be alive.
//!
//! Every entry is looked at, through descriptors and without following a link. A file is read
//! unless it has the stamp with which it was last read. Any write moves a file's ctime, and no
//! process can set it, but for two cases that `settle` and `stampsAreSound` deal with.

const std = @import("std");
const index = @import("folder_index.zig");
const sys = @import("sys.zig");
const tree = @import("tree.zig");
const linux = sys.linux;
const Sha256 = std.crypto.hash.sha2.Sha256;

const max_depth = 128;
const max_path_bytes = 4000;
const max_index_bytes = 96 << 20;
const max_changes = 1000;
const max_change_bytes = 64 << 10;

/// Why there is no hash. The first one that the walk meets is reported.
const Fault = enum(u8) { none = '.', too_large = 'B', too_many = 'N', too_deep = 'D', unreadable = 'U' };

/// The answer. `subject_length` bytes of a path follow it, and then the first changes as `Change` and a path each.
const Summary = extern struct {
    /// The length of all files, the room that everything takes on the disk, and the number of names.
    bytes: u64 = 0,
    allocated_bytes: u64 = 0,
    entries: u64 = 0,
    change_count: u64 = 0,
    tree_hash: index.Digest = @splat(0),
    /// The tree that the changes start from. Zeroes if there was no index.
    previous_hash: index.Digest = @splat(0),
    /// The path is where the fault lies. With `none` and `too_large`, it is the longest file.
    subject_length: u16 = 0,
    fault: Fault = .none,
    padding: [5]u8 = @splat(0),
};

const Change = extern struct { kind: enum(u8) { added = 'a', modified = 'm', deleted = 'r' }, path_length: u16 align(1) };

const Child = struct {
    /// A folder's ends in a slash, so that the walk meets whole paths in the order of their bytes.
    key: []const u8,
    name: [:0]const u8,
    mode: u32,
    stamp: index.Stamp,

    fn isBefore(_: void, one: Child, other: Child) bool {
        return std.mem.lessThan(u8, one.key, other.key);
    }
};

pub const Scan = struct {
    arena: std.mem.Allocator,
    max_bytes: u64,
    max_entries: u64,
    summary: Summary = .{},
    subject: []const u8 = "",
    longest: u64 = 0,
    old: index.Cursor = .{ .rest = "" },
    new: std.ArrayList(u8) = .empty,
    changes: std.ArrayList(u8) = .empty,
    listed_changes: u64 = 0,
    trusts_stamps: bool = false,
    started_ns: i64 = 0,
    /// The latest ctime that this scan has itself given a file.
    own_ctime_ns: i64 = 0,
    path: [max_path_bytes + 256]u8 = undefined,

    pub fn run(self: *Scan, parent: i32, name: [*:0]const u8, index_fd: i32, boot_id: index.BootId, out: i32) !void {
        const previous = try index.Index.load(self.arena, index_fd, boot_id);
        if (previous) |found| {
            self.old.rest = found.entries;
            self.summary.previous_hash = found.tree_hash;
            try self.new.ensureTotalCapacity(self.arena, found.entries.len + 4096);
        }
        const top = try openTop(parent, name);
        defer sys.close(top);
        self.trusts_stamps = try stampsAreSound(top);
        self.started_ns = now(.REALTIME);
        try self.folder(top, 0, 0);
        while (self.own_ctime_ns >= now(.REALTIME_COARSE)) nap();

        if (self.summary.fault == .none) {
            while (self.old.next()) |gone| try self.note(.deleted, gone.path);
            const is_same = previous != null and self.summary.change_count == 0;
            self.summary.tree_hash = if (is_same) self.summary.previous_hash else index.treeHash(self.new.items);
            if (previous == null or !std.mem.eql(u8, previous.?.entries, self.new.items)) {
                // On a full disk the hash is still true, and the next scan reads everything.
                (index.Index{ .tree_hash = self.summary.tree_hash, .entries = self.new.items }).save(index_fd, boot_id) catch {};
            }
        }
        self.summary.subject_length = @intCast(self.subject.len);
        for ([_][]const u8{ std.mem.asBytes(&self.summary), self.subject, self.changes.items }) |part| try sys.writeAll(out, part);
    }

    /// After a fault the walk goes on counting, but reads nothing.
    fn folder(self: *Scan, fd: i32, prefix: usize, depth: usize) !void {
        for (try self.children(fd, prefix)) |child| {
            @memcpy(self.path[prefix..][0..child.key.len], child.key);
            const path = self.path[0 .. prefix + child.key.len];
            if (depth == max_depth or path.len > max_path_bytes) {
                try self.fail(.too_deep, path);
                continue;
            }
            if (linux.S.ISREG(child.mode)) try self.weigh(child.stamp.size, path);
            if (self.summary.fault == .none) try self.record(fd, child, path);
            if (!linux.S.ISDIR(child.mode)) continue;
            if (child.mode & 0o500 != 0o500) {
                try self.fail(.unreadable, path);
                continue;
            }
            const inner = try sys.openBeneath(fd, child.name, .{ .DIRECTORY = true }, 0);
            defer sys.close(inner);
            try self.folder(inner, path.len, depth + 1);
        }
    }

    fn children(self: *Scan, fd: i32, prefix: usize) ![]Child {
        var found: std.ArrayList(Child) = .empty;
        var names = tree.Entries{ .fd = fd };
        while (try names.next()) |name| {
            if (self.summary.entries == self.max_entries) {
                try self.fail(.too_many, self.path[0..prefix]);
                return &.{};
            }
            var stat: linux.Stat = undefined;
            _ = try sys.check(linux.fstatat(fd, name, &stat, linux.AT.SYMLINK_NOFOLLOW));
            const is_folder = linux.S.ISDIR(stat.mode);
            self.summary.entries += 1;
            self.summary.allocated_bytes +|= @as(u64, @intCast(stat.blocks)) * 512 / (if (is_folder) 1 else @max(1, stat.nlink));
            const own = try self.arena.dupeZ(u8, name);
            const key = if (is_folder) try std.mem.concat(self.arena, u8, &.{ name, "/" }) else own;
            try found.append(self.arena, .{ .key = key, .name = own, .mode = stat.mode, .stamp = stampOf(stat) });
        }
        std.mem.sortUnstable(Child, found.items, {}, Child.isBefore);
        return found.items;
    }

    /// A sparse file, and each hard link, counts at its full length: that much must be read.
    fn weigh(self: *Scan, size: u64, path: []const u8) !void {
        if (size > self.longest and (self.summary.fault == .none or self.summary.fault == .too_large)) {
            self.longest = size;
            self.subject = try self.arena.dupe(u8, path);
        }
        self.summary.bytes +|= size;
        if (self.summary.bytes > self.max_bytes and self.summary.fault == .none) self.summary.fault = .too_large;
    }

    fn fail(self: *Scan, fault: Fault, path: []const u8) !void {
        if (self.summary.fault != .none) return;
        self.summary.fault = fault;
        self.subject = try self.arena.dupe(u8, path);
    }

    fn record(self: *Scan, dir: i32, child: Child, path: []const u8) !void {
        const kind: index.Kind = switch (child.mode & linux.S.IFMT) {
            linux.S.IFREG => .file,
            linux.S.IFDIR => .folder,
            linux.S.IFLNK => .link,
            linux.S.IFIFO => .fifo,
            else => return, // a socket holds nothing, and no archive can hold one
        };
        if (self.new.items.len > max_index_bytes) return self.fail(.too_many, path);
        var facts = index.Facts{
            .stamp = std.mem.zeroes(index.Stamp),
            .digest = nothing,
            .mode = @intCast(child.mode & 0o777),
            .path_length = @intCast(path.len),
            .kind = kind,
        };
        const old = try self.catchUp(path);
        if (kind == .file or kind == .link) {
            facts.stamp = child.stamp;
            if (old != null and self.trusts_stamps and std.meta.eql(old.?.stamp, child.stamp)) {
                facts.digest = old.?.digest;
            } else {
                if (!self.settle(child.stamp.ctime_ns)) facts.stamp.ctime_ns = 0;
                facts.digest = try if (kind == .file) self.hashFile(dir, child, &facts.stamp) else hashLink(dir, child.name);
            }
        }
        if (old) |was| {
            if (was.kind != kind or was.mode != facts.mode or !std.mem.eql(u8, &was.digest, &facts.digest)) try self.note(.modified, path);
        } else try self.note(.added, path);
        try self.new.appendSlice(self.arena, std.mem.asBytes(&facts));
        try self.new.appendSlice(self.arena, path);
    }

    /// A file that its owner may not read is given that right for as long as opening it takes. That moves its
    /// ctime, so `stamp` gets the new one, and `run` waits that out before any program can write again.
    fn hashFile(self: *Scan, dir: i32, child: Child, stamp: *index.Stamp) !index.Digest {
        const is_locked = child.mode & 0o400 == 0;
        if (is_locked) _ = try sys.check(linux.fchmodat(dir, child.name, child.mode | 0o400, 0));
        const opened = sys.openBeneath(dir, child.name, .{ .NONBLOCK = true, .NOATIME = true }, 0);
        if (is_locked) _ = try sys.check(linux.fchmodat(dir, child.name, child.mode, 0));
        const fd = try opened;
        defer sys.close(fd);
        if (is_locked) {
            var stat: linux.Stat = undefined;
            _ = try sys.check(linux.fstat(fd, &stat));
            stamp.ctime_ns = if (stat.ctim.nsec == 0) 0 else stampOf(stat).ctime_ns;
            self.own_ctime_ns = @max(self.own_ctime_ns, stamp.ctime_ns);
        }
        return hashContent(fd, child.stamp.size);
    }

    /// Moves through the old index as far as `path`, and returns what it had there.
    fn catchUp(self: *Scan, path: []const u8) !?index.Facts {
        while (self.old.peek()) |entry| {
            const order = std.mem.order(u8, entry.path, path);
            if (order == .gt) break;
            _ = self.old.next();
            if (order == .eq) return entry.facts;
            try self.note(.deleted, entry.path);
        }
        return null;
    }

    fn note(self: *Scan, kind: @FieldType(Change, "kind"), path: []const u8) !void {
        self.summary.change_count += 1;
        if (self.listed_changes == max_changes or self.changes.items.len > max_change_bytes) return;
        self.listed_changes += 1;
        try self.changes.appendSlice(self.arena, std.mem.asBytes(&Change{ .kind = kind, .path_length = @intCast(path.len) }));
        try self.changes.appendSlice(self.arena, path);
    }

    /// A write in the same tick of the clock as the last one leaves the ctime as it is. So this
    /// waits for that tick to pass, before the file is read. False if the stamp cannot be relied on.
    fn settle(self: *Scan, ctime_ns: i64) bool {
        const keeps_whole_seconds = @mod(ctime_ns, std.time.ns_per_s) == 0;
        if (keeps_whole_seconds) return ctime_ns +| std.time.ns_per_s < now(.REALTIME_COARSE);
        if (ctime_ns > self.started_ns) return false;
        for (0..100) |_| {
            if (ctime_ns < now(.REALTIME_COARSE)) return true;
            nap();
        }
        return false;
    }
};

const nothing: index.Digest = digest: {
    var bytes: index.Digest = undefined;
    _ = std.fmt.hexToBytes(&bytes, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855") catch unreachable;
    break :digest bytes;
};

/// The top's own mode is no part of the tree, and nothing could remove the top, so it is opened up again.
fn openTop(parent: i32, name: [*:0]const u8) sys.Error!i32 {
    var stat: linux.Stat = undefined;
    _ = try sys.check(linux.fstatat(parent, name, &stat, linux.AT.SYMLINK_NOFOLLOW));
    if (stat.mode & 0o700 != 0o700) return tree.forceOpen(parent, name);
    return sys.openBeneath(parent, name, .{ .DIRECTORY = true }, 0);
}

/// ext4, XFS and Btrfs move a file's ctime when a process first writes to it through a mapping.
/// tmpfs does not, if the page was read first, and of the others we do not know.
fn stampsAreSound(fd: i32) sys.Error!bool {
    var statfs: [15]u64 = undefined;
    _ = try sys.check(linux.syscall2(.fstatfs, sys.arg(fd), @intFromPtr(&statfs)));
    return std.mem.indexOfScalar(u64, &.{ 0xEF53, 0x58465342, 0x9123683E }, statfs[0]) != null;
}

fn stampOf(stat: linux.Stat) index.Stamp {
    return .{ .inode = stat.ino, .size = @intCast(stat.size), .ctime_ns = stat.ctim.sec *% std.time.ns_per_s +% stat.ctim.nsec };
}

fn now(clock: linux.clockid_t) i64 {
    var time: linux.timespec = undefined;
    _ = linux.clock_gettime(clock, &time);
    return time.sec * std.time.ns_per_s + time.nsec;
}

fn nap() void {
    _ = linux.nanosleep(&.{ .sec = 0, .nsec = 200 * std.time.ns_per_us }, null);
}

var piece: [1 << 16]u8 = undefined;

fn hashContent(fd: i32, size: u64) !index.Digest {
    var total = Sha256.init(.{});
    var rest = size;
    while (rest > 0) {
        const got = try sys.read(fd, piece[0..@min(piece.len, rest)]);
        if (got.len == 0) return error.FileShrank;
        total.update(got);
        rest -= got.len;
    }
    return total.finalResult();
}

fn hashLink(dir: i32, name: [*:0]const u8) sys.Error!index.Digest {
    var digest: index.Digest = undefined;
    Sha256.hash(piece[0..try sys.check(linux.readlinkat(dir, name, &piece, piece.len))], &digest, .{});
    return digest;
}

/// Writes the tree's hash, and then up to `limit` of the index's files: its size, its hash, its path's length, its path.
pub fn list(arena: std.mem.Allocator, index_fd: i32, boot_id: index.BootId, prefix: []const u8, after: []const u8, limit: u64, out: i32) !void {
    const found = try index.Index.load(arena, index_fd, boot_id) orelse return;
    var page: std.ArrayList(u8) = .empty;
    try page.appendSlice(arena, &found.tree_hash);
    var cursor = index.Cursor{ .rest = found.entries };
    var left = limit;
    while (cursor.next()) |entry| {
        if (left == 0) break;
        if (entry.facts.kind != .file or !std.mem.startsWith(u8, entry.path, prefix) or !std.mem.lessThan(u8, after, entry.path)) continue;
        if (!canBeNamed(entry.path)) continue;
        for ([_][]const u8{ std.mem.asBytes(&entry.facts.stamp.size), &entry.facts.digest, std.mem.asBytes(&entry.facts.path_length), entry.path }) |part| {
            try page.appendSlice(arena, part);
        }
        left -= 1;
    }
    try sys.writeAll(out, page.items);
}

/// Whether a dispatch can name this path: at most 1024 bytes of UTF-8, with no control character.
fn canBeNamed(path: []const u8) bool {
    var characters = (std.unicode.Utf8View.init(path) catch return false).iterator();
    while (characters.nextCodepoint()) |character| {
        if (character < 0x20 or (character >= 0x7f and character < 0xa0)) return false;
    }
    return path.len <= 1024;
}

test "a stamp from this tick of the clock is waited out, and one from the future is not relied on" {
    var scan = Scan{ .arena = std.testing.allocator, .max_bytes = 0, .max_entries = 0, .started_ns = now(.REALTIME) | 1 };
    try std.testing.expect(scan.settle(scan.started_ns));
    try std.testing.expect(scan.started_ns < now(.REALTIME_COARSE));
    try std.testing.expect(!scan.settle(scan.started_ns + 2));
    const this_second = @divFloor(now(.REALTIME), std.time.ns_per_s) * std.time.ns_per_s;
    try std.testing.expect(!scan.settle(this_second + std.time.ns_per_s));
    try std.testing.expect(scan.settle(this_second - 2 * std.time.ns_per_s));
}

test "only paths that a dispatch can name are listed" {
    try std.testing.expect(canBeNamed("src/grüße.c"));
    for ([_][]const u8{ "\xff", "a\nb", "\u{85}", "a" ** 1025 }) |path| try std.testing.expect(!canBeNamed(path));
}

test {
    _ = index;
}
