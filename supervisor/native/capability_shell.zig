//! Pid 1 of the sandbox: reads one typed request on descriptor 3, runs its handler, and writes
//! one report there. When it exits, the kernel ends every other process in the sandbox.

const std = @import("std");
const artifacts = @import("artifacts.zig");
const exec = @import("exec.zig");
const lasting = @import("folder.zig");
const protocol = @import("protocol.zig");
const session = @import("session.zig");
const sys = @import("sys.zig");
const linux = sys.linux;

pub const std_options = sys.options;

const control = 3;
const request_max_bytes = 16 << 20;

pub fn main() void {
    const argv = std.os.argv;
    if (argv.len != 2 or !std.mem.eql(u8, std.mem.span(argv[1]), "--protocol=json")) {
        sys.usage("usage: capability-shell --protocol=json\n");
    }
    if (linux.getpid() != 1) sys.usage("capability-shell runs only as pid 1 of a supervised sandbox\n");
    serve() catch |err| sys.die(125, "capability-shell:", @errorName(err));
}

fn serve() !void {
    // A dumpable shell would let the program take the control socket and forge the report.
    try sys.prctl(.SET_DUMPABLE, 0);
    _ = try sys.check(linux.fcntl(control, linux.F.SETFD, linux.FD_CLOEXEC));
    _ = linux.syscall1(.umask, 0o022);

    var state = std.heap.ArenaAllocator.init(std.heap.page_allocator);
    const arena = state.allocator();
    const bytes = try (std.fs.File{ .handle = control }).readToEndAlloc(arena, request_max_bytes);
    const report = switch (try protocol.parse(arena, bytes)) {
        .exec_argv => |request| try exec.run(arena, request),
        .artifact_read => |request| try artifacts.read(try sys.openFolder("/workspace/input"), request, 1),
        .artifact_list => try artifacts.count(arena, try sys.openFolder("/workspace/input")),
        .artifact_write => |request| try artifacts.write(arena, try sys.openFolder("/workspace/output"), request, 0),
        .session => |request| try session.serve(request),
        else => |request| try lasting.handle(arena, try sys.openFolder("/workspace/run"), request),
    };
    try sys.writeAll(control, try protocol.render(arena, report));
}

test {
    _ = .{ artifacts, exec, lasting, protocol, session, sys, @import("changes.zig"), @import("job.zig"), @import("landlock.zig"), @import("trust.zig") };
}
