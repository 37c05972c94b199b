//! The JSON that the capability-shell reads and writes on its control socket.

const std = @import("std");
const sys = @import("sys.zig");

pub const Text = [:0]const u8;

pub const Exec = struct {
    argv: []const Text,
    env: []const Text,
    cwd: Text,
    /// Where to look for an `argv[0]` that has no slash.
    search: []const Text,
    /// Absolute paths that may be launched. Empty allows nothing.
    allowlist: []const Text,
    /// The file in the workspace that `argv[0]` stands for, if this operation may launch it.
    workspaceFile: ?Text = null,
    /// Files and folders that the program may execute in turn.
    helpers: []const Text,
    rlimits: []const struct { resource: std.os.linux.rlimit_resource, value: u64 },
};

/// The content leaves on stdout, so that the report stays small.
pub const Read = struct { path: Text, offset: u64, length: ?u64, maxLength: u64 };

/// The content arrives on stdin.
pub const Write = struct { path: Text };

/// The same for a file that may exist. Without `executable`, it keeps its mode.
pub const Replace = struct { path: Text, executable: ?bool };

pub const Move = struct { path: Text, to: Text };

/// Counts the files in the input. The supervisor chose them, so it knows their names.
pub const List = struct {};

/// One key, which names the handler.
pub const Request = union(enum) {
    exec_argv: Exec,
    artifact_read: Read,
    artifact_write: Write,
    artifact_list: List,
    folder_read: Read,
    folder_write: Replace,
    folder_remove: Write,
    folder_move: Move,
};

/// Each is one of the supervisor's reasons.
pub const Reason = enum {
    executable_not_allowed,
    executable_not_found,
    exec_failed,
    cwd_not_found,
    landlock_failed,
    artifact_not_found,
    artifact_too_large,
    artifact_failed,
};

pub const Report = struct {
    exitCode: ?u8 = null,
    signal: ?u32 = null,
    reason: ?Reason = null,
    errno: ?[]const u8 = null,
    payload: ?struct {
        sizeBytes: ?u64 = null,
        eof: ?bool = null,
        count: ?u64 = null,
    } = null,

    /// A failure whose cause is the last system call.
    pub fn failure(reason: Reason) Report {
        return .{ .reason = reason, .errno = sys.errnoName() };
    }
};

pub fn parse(arena: std.mem.Allocator, bytes: []const u8) !Request {
    const request = try std.json.parseFromSliceLeaky(Request, arena, bytes, .{});
    switch (request) {
        .exec_argv => |exec| {
            if (exec.argv.len == 0) return error.EmptyArgv;
            for ([_][]const Text{ exec.argv, exec.env, &.{ exec.cwd, exec.workspaceFile orelse "" }, exec.search, exec.allowlist, exec.helpers }) |list| {
                for (list) |text| try refuseNul(text);
            }
        },
        .artifact_list => {},
        .folder_move => |move| for ([_]Text{ move.path, move.to }) |text| try refuseNul(text),
        inline else => |artifact| try refuseNul(artifact.path),
    }
    return request;
}

/// The kernel would stop at a NUL, and act on another string than the one that was checked.
fn refuseNul(text: Text) !void {
    if (std.mem.indexOfScalar(u8, text, 0) != null) return error.NulInText;
}

pub fn render(arena: std.mem.Allocator, report: Report) ![]u8 {
    return std.json.Stringify.valueAlloc(arena, report, .{ .emit_null_optional_fields = false });
}

test "a request names one known handler, with exactly its fields" {
    var arena = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer arena.deinit();
    const good = try parse(arena.allocator(), "{\"artifact_write\":{\"path\":\"a/b\"}}");
    try std.testing.expectEqualStrings("a/b", good.artifact_write.path);
    for ([_][]const u8{
        "",
        "{\"shell\":{}}",
        "{\"artifact_write\":{}}",
        "{\"artifact_write\":{\"path\":\"a\",\"mode\":7}}",
        "{\"artifact_write\":{\"path\":\"a\",\"path\":\"b\"}}",
        "{\"artifact_write\":{\"path\":\"a\\u0000b\"}}",
        "{\"exec_argv\":{\"argv\":[],\"env\":[],\"cwd\":\"/\",\"search\":[],\"allowlist\":[],\"helpers\":[],\"rlimits\":[]}}",
    }) |bad| try std.testing.expect(std.meta.isError(parse(arena.allocator(), bad)));
}

test "a report leaves out what did not happen" {
    const bytes = try render(std.testing.allocator, .{ .signal = 11 });
    defer std.testing.allocator.free(bytes);
    try std.testing.expectEqualStrings("{\"signal\":11}", bytes);
}
