//! Attempts on a folder that lasts.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

/// TARGET NAME MS: makes NAME a folder and a link to TARGET by turns, for whoever walks it meanwhile. It ends as the link.
pub fn swap_link() Report {
    const other = "swapped";
    const exchange = 2;
    _ = linux.mkdir(other, 0o777);
    const made = linux.symlink(a.word(0), a.word(1));
    if (a.failed(made)) return .of(made);
    const start = a.clockMs(.MONOTONIC);
    while (a.clockMs(.MONOTONIC) - start < a.number(2, 5000)) {
        for (0..2) |_| _ = linux.renameat2(linux.AT.FDCWD, a.word(1), linux.AT.FDCWD, other, exchange);
    }
    return .{};
}

/// PATH DIGIT: writes one byte, and sets the file's times to a fixed day in the past.
pub fn write_dated() Report {
    const fd = linux.open(a.word(0), .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o644);
    if (a.failed(fd)) return .of(fd);
    _ = linux.write(@intCast(fd), a.word(1), 1);
    const day = linux.timespec{ .sec = 1_000_000_000, .nsec = 0 };
    return .of(linux.utimensat(linux.AT.FDCWD, a.word(0), &.{ day, day }, 0));
}

/// PATH: changes its first byte through a shared mapping, after reading it, which on tmpfs moves none of its times.
/// Elsewhere it then sets them back.
pub fn write_mapped() Report {
    const fd = linux.open(a.word(0), .{ .ACCMODE = .RDWR }, 0);
    if (a.failed(fd)) return .of(fd);
    var before: linux.Stat = undefined;
    _ = linux.fstat(@intCast(fd), &before);
    const start = linux.mmap(null, 1, linux.PROT.READ | linux.PROT.WRITE, .{ .TYPE = .SHARED }, @intCast(fd), 0);
    if (a.failed(start)) return .of(start);
    const byte: *volatile u8 = @ptrFromInt(start);
    const old = byte.*;
    byte.* = old ^ 1;
    var after: linux.Stat = undefined;
    _ = linux.fstat(@intCast(fd), &after);
    if (std.meta.eql(before.mtim, after.mtim)) return .{};
    return .of(linux.utimensat(linux.AT.FDCWD, a.word(0), &.{ before.atim, before.mtim }, 0));
}

/// COUNT: `value` is how many empty files it made.
pub fn inode_fill() Report {
    (Report{}).print();
    var report = Report{};
    while (report.value < a.number(0, 2000)) : (report.value += 1) {
        const path = std.fmt.bufPrintZ(&a.buffer, "file-{d}", .{report.value}) catch unreachable;
        const fd = linux.open(path, .{ .ACCMODE = .WRONLY, .CREAT = true }, 0o644);
        report.errno = linux.E.init(fd);
        if (a.failed(fd)) break;
        _ = linux.close(@intCast(fd));
    }
    return report;
}
