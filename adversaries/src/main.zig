//! `adversary ATTEMPT ARG...`: each public function of the modules below is one attempt.

const std = @import("std");
const attempt = @import("attempt.zig");

pub const std_options: std.Options = .{ .enable_segfault_handler = false };

const modules = .{ @import("files.zig"), @import("folders.zig"), @import("syscalls.zig"), @import("network.zig"), @import("credentials.zig"), @import("processes.zig"), @import("sessions.zig"), @import("loads.zig"), @import("search.zig") };

pub fn main() u8 {
    attempt.dieAfterSeconds(60);
    _ = std.os.linux.syscall1(.umask, 0); // so that the judge can remove what an attempt leaves
    if (std.os.argv.len < 2) attempt.misused();
    inline for (modules) |module| {
        inline for (@typeInfo(module).@"struct".decls) |declaration| {
            if (std.mem.eql(u8, declaration.name, std.mem.span(std.os.argv[1]))) {
                @field(module, declaration.name)().print();
                return 0;
            }
        }
    }
    attempt.misused();
}
