//! The `exec_argv` handler: one allowlisted program, started from argv with a given environment.

const std = @import("std");
const landlock = @import("landlock.zig");
const protocol = @import("protocol.zig");
const sys = @import("sys.zig");
const trust = @import("trust.zig");
const linux = sys.linux;
const Report = protocol.Report;
const Text = protocol.Text;

/// Why the child could not become the program. It travels on a pipe that a successful exec closes.
const Failure = struct { reason: protocol.Reason, errno: linux.E };

/// Runs the program to its end, and then ends every other process.
pub fn run(arena: std.mem.Allocator, request: protocol.Exec) !Report {
    const pipe = try std.posix.pipe2(.{ .CLOEXEC = true });
    const child = sys.check(linux.fork()) catch return .failure(.exec_failed);
    var failure: Failure = undefined;
    if (child == 0) {
        failure.reason = become(arena, request);
        failure.errno = sys.errno;
        sys.writeAll(pipe[1], std.mem.asBytes(&failure)) catch {};
        linux.exit_group(127);
    }
    sys.close(pipe[1]);
    const has_failed = (try sys.read(pipe[0], std.mem.asBytes(&failure))).len != 0;
    const status = try outlive(child);
    if (has_failed) {
        sys.errno = failure.errno;
        return .failure(failure.reason);
    }
    return .ofStatus(status);
}

fn locate(arena: std.mem.Allocator, name: Text, search: []const Text) !?Text {
    if (std.mem.indexOfScalar(u8, name, '/') != null) return if (executable(name)) name else null;
    for (search) |folder| {
        const path = try std.mem.joinZ(arena, "/", &.{ folder, name });
        if (executable(path)) return path;
    }
    return null;
}

fn executable(path: Text) bool {
    return linux.access(path, linux.X_OK) == 0;
}

fn listed(program: Text, allowlist: []const Text) bool {
    for (allowlist) |allowed| if (std.mem.eql(u8, program, allowed)) return true;
    return false;
}

/// A link in the workspace may lead to another file there, or to a listed program, as a virtualenv's `python` does.
fn leadsToAllowed(program: Text, allowlist: []const Text) bool {
    var buffers: [2][std.fs.max_path_bytes]u8 = undefined;
    const real = std.posix.realpathZ(program, &buffers[0]) catch return false;
    if (std.mem.startsWith(u8, real, "/workspace/")) return true;
    for (allowlist) |allowed| {
        if (std.mem.eql(u8, real, std.posix.realpathZ(allowed, &buffers[1]) catch continue)) return true;
    }
    return false;
}

const Pointers = [*:null]const ?[*:0]const u8;

fn terminated(arena: std.mem.Allocator, texts: []const Text) !Pointers {
    const pointers = try arena.allocSentinel(?[*:0]const u8, texts.len, null);
    for (pointers, texts) |*pointer, text| pointer.* = text.ptr;
    return pointers.ptr;
}

/// Turns this process into the program. Returns only on failure.
pub fn become(arena: std.mem.Allocator, request: protocol.Exec) protocol.Reason {
    const found = locate(arena, request.workspaceFile orelse request.argv[0], request.search) catch return .exec_failed;
    const program = found orelse return .executable_not_found;
    const is_allowed = if (request.workspaceFile != null) leadsToAllowed(program, request.allowlist) else listed(program, request.allowlist);
    if (!is_allowed) return .executable_not_allowed;
    const argv = terminated(arena, request.argv) catch return .exec_failed;
    const env = terminated(arena, request.env) catch return .exec_failed;
    _ = sys.check(linux.chdir(request.cwd)) catch return .cwd_not_found;
    if (request.trust) |wanted| trust.install(arena, wanted) catch |err| {
        sys.errno = if (err == error.NoSpaceLeft) .NOSPC else .IO;
        return .exec_failed;
    };
    confine(request, program) catch return .landlock_failed;
    for (request.rlimits) |limit| sys.lowerLimit(limit.resource, limit.value) catch return .exec_failed;
    // In a group of its own, a program that signals "my group" reaches only what it started.
    _ = linux.syscall2(.setpgid, 0, 0);
    _ = sys.check(linux.execve(program, argv, env)) catch {};
    return .exec_failed;
}

/// A nested Landlock domain limits what may be executed, and keeps the program from reaching
/// into this shell through /proc or a signal.
fn confine(request: protocol.Exec, program: Text) sys.Error!void {
    const abi = try landlock.abi();
    if (abi == 0) return;
    const ruleset = try landlock.Ruleset.init(abi, landlock.execute | landlock.refer);
    try ruleset.allow("/", landlock.refer);
    try allowExecuting(ruleset, program);
    for (request.helpers) |path| try allowExecuting(ruleset, path);
    for (request.allowlist) |path| if (!beneathAny(path, request.helpers)) try allowExecuting(ruleset, path);
    try ruleset.enforce();
}

fn allowExecuting(ruleset: landlock.Ruleset, path: Text) sys.Error!void {
    ruleset.allow(path, landlock.execute) catch |err| switch (sys.errno) {
        .NOENT, .NOTDIR, .ACCES => {},
        else => return err,
    };
}

fn beneathAny(path: Text, folders: []const Text) bool {
    for (folders) |folder| if (std.mem.startsWith(u8, path, folder) and path[folder.len] == '/') return true;
    return false;
}

pub const all_children = 0x40000000;

/// Reaps orphans until the program ends.
fn outlive(program: usize) sys.Error!u32 {
    var status: u32 = 0;
    while (try sys.check(linux.wait4(-1, &status, all_children, null)) != program) {}
    endEveryProcess();
    return status;
}

/// The kernel would do this when we exit, but would not count their CPU time.
pub fn endEveryProcess() void {
    _ = linux.kill(-1, linux.SIG.KILL);
    var ignored: u32 = 0;
    while (linux.E.init(linux.wait4(-1, &ignored, all_children, null)) == .SUCCESS) {}
}

test "an empty allowlist allows nothing, and a match is exact" {
    try std.testing.expect(!listed("/usr/bin/true", &.{}));
    try std.testing.expect(listed("/usr/bin/true", &.{ "/usr/bin/git", "/usr/bin/true" }));
    for ([_]Text{ "/usr/bin/tru", "/usr/bin/true2", "/usr/bin/../bin/true", "true" }) |near| {
        try std.testing.expect(!listed(near, &.{"/usr/bin/true"}));
    }
}

test "a bare name is looked up in the given folders alone" {
    var arena = std.heap.ArenaAllocator.init(std.testing.allocator);
    defer arena.deinit();
    try std.testing.expectEqualStrings("/bin/true", (try locate(arena.allocator(), "true", &.{ "/proc", "/bin" })).?);
    try std.testing.expectEqual(null, try locate(arena.allocator(), "true", &.{}));
}

test "a path is beneath a folder only at a slash" {
    try std.testing.expect(beneathAny("/usr/bin/true", &.{ "/opt", "/usr" }));
    try std.testing.expect(!beneathAny("/usr2/true", &.{"/usr"}));
    try std.testing.expect(!beneathAny("/usr", &.{"/usr"}));
}
