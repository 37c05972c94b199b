//! Landlock rulesets, built for whichever ABI the kernel offers.

const std = @import("std");
const sys = @import("sys.zig");
const linux = sys.linux;

pub const execute: u64 = 1 << 0;
const write_file: u64 = 1 << 1;
const read_file: u64 = 1 << 2;
const read_dir: u64 = 1 << 3;
const make_devices: u64 = 1 << 6 | 1 << 11;
/// Any ruleset forbids renames between folders unless it handles and grants this right.
pub const refer: u64 = 1 << 13;
const truncate: u64 = 1 << 14;
const ioctl_dev: u64 = 1 << 15;
/// Connecting to a Unix socket that was made outside the sandbox. No rule grants it.
const resolve_unix: u64 = 1 << 16;
/// ABI 10 and 11 add no right on files. TCP and UDP are left to the network namespace.
pub const everything: u64 = (1 << 17) - 1;

/// The only rights that a rule on a file, rather than a folder, may carry.
const file_rights = execute | write_file | read_file | truncate | ioctl_dev;

pub const Access = enum {
    list,
    read,
    run,
    device,
    write,

    pub fn rights(self: Access) u64 {
        return switch (self) {
            .list => read_dir,
            .read => read_dir | read_file,
            .run => read_dir | read_file | execute,
            .device => read_dir | read_file | write_file | truncate | ioctl_dev,
            .write => everything & ~(make_devices | ioctl_dev | resolve_unix),
        };
    }
};

/// The kernel's ABI version, or 0 where it has no Landlock. Any other refusal is an error.
pub fn abi() sys.Error!usize {
    return sys.check(linux.syscall3(.landlock_create_ruleset, 0, 0, 1)) catch |err| switch (sys.errno) {
        .NOSYS, .OPNOTSUPP => 0,
        else => err,
    };
}

fn knownRights(version: usize) u64 {
    return switch (version) {
        0 => 0,
        1 => refer - 1,
        2 => truncate - 1,
        3, 4 => ioctl_dev - 1,
        5...8 => resolve_unix - 1,
        else => everything,
    };
}

pub const Ruleset = struct {
    fd: i32,
    handled: u64,

    /// From ABI 6, the domain also keeps signals and abstract sockets to itself.
    pub fn init(version: usize, rights: u64) sys.Error!Ruleset {
        const handled = rights & knownRights(version);
        const attr = [3]u64{ handled, 0, if (version >= 6) 0b11 else 0 };
        const fd = try sys.checkFd(linux.syscall3(.landlock_create_ruleset, @intFromPtr(&attr), @sizeOf(@TypeOf(attr)), 0));
        return .{ .fd = fd, .handled = handled };
    }

    pub fn allow(self: Ruleset, path: [*:0]const u8, rights: u64) sys.Error!void {
        const fd = try sys.checkFd(linux.open(path, .{ .PATH = true, .CLOEXEC = true }, 0));
        defer sys.close(fd);
        var stat: linux.Stat = undefined;
        _ = try sys.check(linux.fstat(fd, &stat));
        const granted = rights & self.handled & (if (linux.S.ISDIR(stat.mode)) everything else file_rights);
        if (granted == 0) return;
        const rule = extern struct { rights: u64 align(4), fd: i32 }{ .rights = granted, .fd = fd };
        const path_beneath = 1;
        _ = try sys.check(linux.syscall4(.landlock_add_rule, sys.arg(self.fd), path_beneath, @intFromPtr(&rule), 0));
    }

    pub fn enforce(self: Ruleset) sys.Error!void {
        defer sys.close(self.fd);
        _ = try sys.check(linux.syscall2(.landlock_restrict_self, sys.arg(self.fd), 0));
    }
};

test "each ABI handles the rights that it introduced" {
    try std.testing.expectEqual(0, knownRights(1) & refer);
    try std.testing.expectEqual(refer, knownRights(2) & (refer | truncate));
    try std.testing.expectEqual(truncate, knownRights(4) & (truncate | ioctl_dev));
    try std.testing.expectEqual(ioctl_dev, knownRights(8) & (ioctl_dev | resolve_unix));
    try std.testing.expectEqual(everything, knownRights(9));
}

test "only writable folders can be changed, and none can hold a new device" {
    for ([_]Access{ .list, .read, .run }) |access| {
        try std.testing.expectEqual(0, access.rights() & ~(read_dir | read_file | execute));
    }
    try std.testing.expectEqual(refer, Access.write.rights() & (refer | make_devices));
}
