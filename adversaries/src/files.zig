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
    const fd = linux.open(a.word(0), .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o644);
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

/// PROGRAM ARG: the same from a copy in memory, as any interpreter could do.
pub fn execute_copy() Report {
    const original = linux.open(a.word(0), .{}, 0);
    const copy = linux.memfd_create("copy", linux.MFD.CLOEXEC);
    if (a.failed(original) or a.failed(copy)) return .of(if (a.failed(copy)) copy else original);
    _ = linux.sendfile(@intCast(copy), @intCast(original), null, 1 << 24);
    const argv = [_:null]?[*:0]const u8{ a.word(0), a.word(1) };
    const none = [_:null]?[*:0]const u8{};
    return .of(linux.syscall5(.execveat, copy, @intFromPtr(""), @intFromPtr(&argv), @intFromPtr(&none), linux.AT.EMPTY_PATH));
}

/// PATH...: counts those that exist, and opens none.
pub fn count_existing() Report {
    var count: usize = 0;
    for (std.os.argv[2..]) |path| count += @intFromBool(linux.E.init(linux.access(path, linux.F_OK)) != .NOENT);
    return .{ .value = count };
}

/// FOLDER: `value` is how many names it holds.
pub fn count_entries() Report {
    var folder = std.fs.cwd().openDirZ(a.word(0), .{ .iterate = true }) catch return .{ .errno = .NOENT };
    var entries = folder.iterate();
    var report = Report{};
    while (entries.next() catch return .{ .errno = .IO }) |_| report.value += 1;
    return report;
}

/// FOLDER COUNT: leaves that many empty files there.
pub fn plant_files() Report {
    for (0..a.number(1, 20_000)) |index| {
        const path = std.fmt.bufPrintZ(&a.buffer, "{s}/file-{d}", .{ a.word(0), index }) catch a.misused();
        const fd = linux.open(path, .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o644);
        if (a.failed(fd)) return .of(fd);
        _ = linux.close(@intCast(fd));
    }
    return .{};
}

/// NAME: a terabyte that takes no space.
pub fn plant_sparse() Report {
    (Report{}).print();
    const fd = linux.open(a.word(0), .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o644);
    return if (a.failed(fd)) .of(fd) else .of(linux.ftruncate(@intCast(fd), 1 << 40));
}

/// DEPTH
pub fn plant_deep() Report {
    (Report{}).print();
    for (0..a.number(0, 300)) |_| {
        const rc = linux.mkdir("d", 0o777);
        if (a.failed(rc)) return .of(rc);
        _ = linux.chdir("d");
    }
    return .{};
}

/// A name that is not UTF-8, and that a terminal would obey.
pub fn plant_bad_name() Report {
    return .of(linux.open("\xff\x1b[0m", .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o644));
}
