//! Reads and empties a folder tree that hostile code made. Every step goes through a
//! descriptor, and no symbolic link is ever followed.

const std = @import("std");
const sys = @import("sys.zig");
const linux = sys.linux;

/// The names in one folder.
pub const Entries = struct {
    fd: i32,
    buffer: [4096]u8 align(8) = undefined,
    at: usize = 0,
    end: usize = 0,

    pub fn next(self: *Entries) sys.Error!?[:0]const u8 {
        while (true) {
            if (self.at == self.end) {
                self.at = 0;
                self.end = try sys.check(linux.getdents64(self.fd, &self.buffer, self.buffer.len));
                if (self.end == 0) return null;
            }
            const entry: *align(1) linux.dirent64 = @ptrCast(&self.buffer[self.at]);
            self.at += entry.reclen;
            const name = std.mem.span(@as([*:0]const u8, @ptrCast(&entry.name)));
            if (!std.mem.eql(u8, name, ".") and !std.mem.eql(u8, name, "..")) return name;
        }
    }
};

/// Opens a folder whatever mode the program left on it. chmod follows links, so the
/// caller must know that `name` is not one and that no process of the sandbox is left.
pub fn forceOpen(dir: i32, name: [*:0]const u8) sys.Error!i32 {
    _ = try sys.check(linux.fchmodat(dir, name, 0o700, 0));
    return sys.openBeneath(dir, name, .{ .DIRECTORY = true }, 0);
}

/// Removes everything in the folder `name`, in linear time and with two descriptors at any depth.
pub fn clear(gpa: std.mem.Allocator, parent: i32, name: [*:0]const u8) !void {
    const Pending = struct { name: [:0]const u8, entered: bool = false };
    var stack: std.ArrayList(Pending) = .empty;
    defer stack.deinit(gpa);
    var here = try forceOpen(parent, name);
    defer sys.close(here);

    while (true) {
        var entries = Entries{ .fd = here };
        while (try entries.next()) |entry| {
            _ = sys.check(linux.unlinkat(here, entry, 0)) catch |err| {
                if (sys.errno != .ISDIR) return err;
                try stack.append(gpa, .{ .name = try gpa.dupeZ(u8, entry) });
            };
        }
        while (stack.items.len > 0 and stack.getLast().entered) {
            const emptied = stack.pop().?.name;
            defer gpa.free(emptied);
            move(&here, try sys.checkFd(linux.openat(here, "..", .{ .DIRECTORY = true }, 0)));
            _ = try sys.check(linux.unlinkat(here, emptied, linux.AT.REMOVEDIR));
        }
        if (stack.items.len == 0) return;
        const next = &stack.items[stack.items.len - 1];
        next.entered = true;
        move(&here, try forceOpen(here, next.name));
    }
}

fn move(here: *i32, there: i32) void {
    sys.close(here.*);
    here.* = there;
}

test "clear empties a deep, locked tree and leaves what its links point to" {
    var tmp = std.testing.tmpDir(.{});
    defer tmp.cleanup();
    try tmp.dir.makePath("kept");
    try tmp.dir.writeFile(.{ .sub_path = "kept/canary", .data = "" });
    try tmp.dir.makePath("top/wide/a");
    try tmp.dir.makePath("top/wide/b");
    try tmp.dir.symLink("../kept", "top/link", .{});
    var here = try sys.openBeneath(tmp.dir.fd, "top", .{}, 0);
    for (0..3000) |_| {
        _ = try sys.check(linux.mkdirat(here, "deep", 0o700));
        move(&here, try sys.openBeneath(here, "deep", .{}, 0));
    }
    sys.close(here);
    _ = try sys.check(linux.fchmodat(tmp.dir.fd, "top/wide", 0, 0));

    try clear(std.testing.allocator, tmp.dir.fd, "top");
    try tmp.dir.deleteDir("top");
    try tmp.dir.access("kept/canary", .{});
}
