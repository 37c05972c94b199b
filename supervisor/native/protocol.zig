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
    trust: ?Trust = null,
};

/// An authority's certificate, to be written into `folder` with those of the files in `roots` that exist.
pub const Trust = struct { folder: Text, authority: Text, roots: []const Text };

/// The content leaves on stdout, so that the report stays small.
pub const Read = struct { path: Text, offset: u64, length: ?u64, maxLength: u64 };

/// The content arrives on stdin.
pub const Write = struct { path: Text };

/// The same for a file that may exist. Without `executable`, it keeps its mode. With `sizeBytes`, content of
/// another size is refused: stdin also ends when the writer is killed.
pub const Replace = struct { path: Text, executable: ?bool, sizeBytes: ?u64 = null };

pub const Move = struct { path: Text, to: Text };

/// Counts the files in the input. The supervisor chose them, so it knows their names.
pub const List = struct {};

/// Takes steps on stdin until that closes. `path` is the folder in which its file handlers work.
pub const Session = struct { path: Text, keepBytes: u32, listChanges: bool };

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
    /// Its `path` is the start of the paths that are wanted.
    folder_list: Write,
    session: Session,
};

/// A program's output is buffered between steps. A driver has a channel, on which it answers each line with a
/// line. A transfer loses nothing: its output is read only during a step, a piece at a time.
pub const Style = enum { program, driver, transfer };

/// What a session's shell does for one call. The bytes that follow it go to the job's stdin, or to its channel.
pub const Step = struct {
    /// The job that it is about. With none, it only reports.
    slot: ?u8 = null,
    /// Takes the place of whatever is in the slot.
    start: ?struct { request: Request, style: Style } = null,
    closeStdin: bool = false,
    signal: ?u8 = null,
    /// Whether the job's output, and its end, are reported.
    follow: bool = false,
    until: enum { now, started, fed, ended, answered } = .now,
    timeoutMs: u32,
    atTimeout: enum { leave, kill, interrupt } = .leave,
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

    pub fn ofStatus(status: u32) Report {
        const W = std.os.linux.W;
        return if (W.IFEXITED(status)) .{ .exitCode = W.EXITSTATUS(status) } else .{ .signal = W.TERMSIG(status) };
    }

    /// A failure whose cause is the last system call.
    pub fn failure(reason: Reason) Report {
        return .{ .reason = reason, .errno = sys.errnoName() };
    }
};

pub const StepReport = struct {
    /// How the job ended, if this step has seen that.
    ended: ?Report = null,
    /// Whether a driver's answer says that it has succeeded. Null if it gave none.
    succeeded: ?bool = null,
    timedOut: bool = false,
    stdinBytes: usize = 0,
    /// Whether output was lost from the buffer before this step.
    stdoutDropped: bool = false,
    stderrDropped: bool = false,
};

pub fn parseStep(arena: std.mem.Allocator, bytes: []const u8) !Step {
    const step = try std.json.parseFromSliceLeaky(Step, arena, bytes, .{});
    if (step.start) |start| _ = try checked(start.request);
    return step;
}

pub fn parse(arena: std.mem.Allocator, bytes: []const u8) !Request {
    return checked(try std.json.parseFromSliceLeaky(Request, arena, bytes, .{}));
}

fn checked(request: Request) !Request {
    switch (request) {
        .exec_argv => |exec| {
            if (exec.argv.len == 0) return error.EmptyArgv;
            for ([_][]const Text{ exec.argv, exec.env, &.{ exec.cwd, exec.workspaceFile orelse "" }, exec.search, exec.allowlist, exec.helpers }) |list| {
                for (list) |text| try refuseNul(text);
            }
            if (exec.trust) |trust| for ([_][]const Text{ &.{ trust.folder, trust.authority }, trust.roots }) |list| {
                for (list) |text| try refuseNul(text);
            };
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

pub fn render(arena: std.mem.Allocator, report: anytype) ![]u8 {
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
    const bytes = try render(std.testing.allocator, Report{ .signal = 11 });
    defer std.testing.allocator.free(bytes);
    try std.testing.expectEqualStrings("{\"signal\":11}", bytes);
}
