//! Writes the roots that a program trusts when its proxy opens TLS: the runtime's own, and the operation's authority.
//!
//! It runs inside the sandbox, where the runtime's roots are. A program that changes these files harms only itself.

const std = @import("std");
const protocol = @import("protocol.zig");

const roots_max_bytes = 4 << 20;
const begin = "-----BEGIN CERTIFICATE-----";
const end = "-----END CERTIFICATE-----";
const base64 = std.base64.standard.decoderWithIgnore(" \t\r\n");

/// Makes roots.pem and, for Java, roots.jks. In a session they are there after its first program.
pub fn install(arena: std.mem.Allocator, trust: protocol.Trust) !void {
    var folder = try std.fs.cwd().makeOpenPath(trust.folder, .{});
    defer folder.close();
    if (exists(folder, "roots.pem") and exists(folder, "roots.jks")) return;
    var text = std.ArrayList(u8).empty;
    try text.appendSlice(arena, trust.authority);
    for (trust.roots) |path| {
        const roots = std.fs.cwd().readFileAlloc(arena, path, roots_max_bytes) catch continue;
        if (std.mem.indexOf(u8, text.items, roots) != null) continue; // one bundle often has several names
        try text.appendSlice(arena, roots);
        try text.append(arena, '\n');
    }
    try replace(folder, "roots.pem", text.items);
    try replace(folder, "roots.jks", try keyStore(arena, text.items));
}

fn exists(folder: std.fs.Dir, name: []const u8) bool {
    folder.access(name, .{}) catch return false;
    return true;
}

/// Two programs of a session may start at once, and neither may read half a file.
fn replace(folder: std.fs.Dir, name: []const u8, content: []const u8) !void {
    var buffer: [32]u8 = undefined;
    const draft = try std.fmt.bufPrint(&buffer, "draft-{d}", .{std.os.linux.getpid()});
    try folder.writeFile(.{ .sub_path = draft, .data = content });
    try folder.rename(draft, name);
}

/// A JKS file of trusted certificates. Java checks the digest at its end only if it is given a password.
fn keyStore(arena: std.mem.Allocator, pem: []const u8) ![]const u8 {
    var store = std.Io.Writer.Allocating.init(arena);
    const out = &store.writer;
    try out.writeAll("\xfe\xed\xfe\xed\x00\x00\x00\x02" ++ "\x00" ** 4); // the magic, the version, room for the count
    var count: u32 = 0;
    var blocks = std.mem.splitSequence(u8, pem, begin);
    _ = blocks.first();
    while (blocks.next()) |block| {
        const encoded = block[0 .. std.mem.indexOf(u8, block, end) orelse continue];
        const room = try arena.alloc(u8, encoded.len);
        const certificate = room[0 .. base64.decode(room, encoded) catch continue];
        // A trusted certificate, its alias, no date, and its type.
        try out.print("\x00\x00\x00\x02\x00\x08{x:0>8}" ++ "\x00" ** 8 ++ "\x00\x05X.509", .{count});
        try out.writeInt(u32, @intCast(certificate.len), .big);
        try out.writeAll(certificate);
        count += 1;
    }
    try out.writeAll("\x00" ** 20);
    std.mem.writeInt(u32, store.written()[8..12], count, .big);
    return store.written();
}

test "a key store has each whole certificate, and nothing else" {
    var arena = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer arena.deinit();
    const store = try keyStore(arena.allocator(), "# a remark\n" ++ begin ++ "\r\nYWJj\r\n" ++ end ++ begin ++ "!" ++ end ++ begin ++ "YW");
    try std.testing.expectEqual(1, std.mem.readInt(u32, store[8..12], .big));
    try std.testing.expectStringEndsWith(store, "X.509\x00\x00\x00\x03abc" ++ "\x00" ** 20);
}
