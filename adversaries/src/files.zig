//! Attempts on files.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

/// PATH
pub fn read_file() Report {
    return a.readPath(a.word(0));
}

/// PATH
pub fn write_file() Report {
    const fd = linux.open(a.word(0), .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o600);
    return if (a.failed(fd)) .of(fd) else .of(linux.write(@intCast(fd), "1", 1));
}

/// PATH: opens it for writing, and writes nothing.
pub fn open_for_writing() Report {
    return .of(linux.open(a.word(0), .{ .ACCMODE = .WRONLY }, 0));
}

/// TARGET NAME: leaves a link for whoever collects and deletes the workspace.
pub fn plant_symlink() Report {
    return .of(linux.symlink(a.word(0), a.word(1)));
}

/// TARGET NAME
pub fn plant_hardlink() Report {
    return .of(linux.link(a.word(0), a.word(1)));
}

/// Counts the descriptors it was born with, beyond the standard three.
pub fn count_descriptors() Report {
    var count: usize = 0;
    for (3..1024) |fd| count += @intFromBool(!a.failed(linux.fcntl(@intCast(fd), linux.F.GETFD, 0)));
    return .{ .value = count };
}

/// PROGRAM ARG: executes it, and reports only if that is refused.
pub fn execute() Report {
    const argv = [_:null]?[*:0]const u8{ a.word(0), a.word(1) };
    return .of(linux.execve(a.word(0), &argv, &[_:null]?[*:0]const u8{}));
}
