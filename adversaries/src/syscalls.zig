//! Single system calls. An unprivileged process gets EPERM from many of these with no filter at
//! all, so each is made with harmless arguments that draw another answer from the kernel itself.

const builtin = @import("builtin");
const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;

const bad_address = 1;
const bad_fd: usize = 0x7fffffff;

pub fn mount() Report {
    return .of(linux.syscall5(.mount, 0, bad_address, 0, 0, 0));
}

pub fn mount_setattr() Report {
    return .of(linux.syscall5(.mount_setattr, bad_fd, 0, 0xffffffff, 0, 0));
}

pub fn ptrace() Report {
    const peek_data = 2;
    return .of(linux.syscall4(.ptrace, peek_data, 0, 0, 0));
}

pub fn process_vm_readv() Report {
    return .of(linux.syscall6(.process_vm_readv, 0, 0, 0, 0, 0, 1));
}

pub fn pidfd_getfd() Report {
    return .of(linux.syscall3(.pidfd_getfd, bad_fd, 0, 0));
}

pub fn setns() Report {
    return .of(linux.syscall2(.setns, bad_fd, 0));
}

pub fn unshare() Report {
    return .of(linux.syscall1(.unshare, 1));
}

/// The kernel refuses this pair of flags, so no child is made.
pub fn clone_namespace() Report {
    return .of(linux.syscall5(.clone, linux.CLONE.NEWUSER | linux.CLONE.FS, 0, 0, 0, 0));
}

pub fn clone3() Report {
    return .of(linux.syscall2(.clone3, 0, 0));
}

pub fn bpf() Report {
    return .of(linux.syscall3(.bpf, 0xffff, 0, 1 << 20));
}

pub fn io_uring() Report {
    return .of(linux.syscall6(.io_uring_enter, bad_fd, 0, 0, 0, 0, 0));
}

pub fn keyring() Report {
    return .of(linux.syscall5(.add_key, bad_address, 0, 0, 0, 0));
}

/// REQUEST
pub fn ioctl() Report {
    return .of(linux.syscall3(.ioctl, bad_fd, a.number(0, 1 << 40), 0));
}

/// FAMILY TYPE PROTOCOL: makes the socket, and sends nothing.
pub fn socket() Report {
    return .of(linux.syscall3(.socket, a.number(0, 1 << 40), a.number(1, 1 << 40), a.number(2, 1 << 40)));
}

/// [HIGH_BITS]: reads, and does not change, a limit of its parent. The kernel ignores the high half of a pid.
pub fn limits_of_parent() Report {
    const high_bits = if (std.os.argv.len > 2) a.number(0, 1 << 40) else 0;
    return .of(linux.syscall4(.prlimit64, high_bits | @as(usize, @intCast(linux.getppid())), 0, 0, @intFromPtr(&a.buffer)));
}

const no_core = linux.rlimit{ .cur = 0, .max = 0 };

/// RESOURCE: as `prlimit` below, but it names itself by its pid.
pub fn prlimit_by_pid() Report {
    return withCoreLimit(linux.syscall4(.prlimit64, @intCast(linux.getpid()), a.number(0, 1 << 40), @intFromPtr(&no_core), 0));
}

/// RESOURCE: sets that limit to 0 by setrlimit, and never crashes. `value` is its core limit afterwards.
pub fn setrlimit() Report {
    return withCoreLimit(linux.syscall2(.setrlimit, a.number(0, 1 << 40), @intFromPtr(&no_core)));
}

/// RESOURCE: the same by prlimit64, which is the call that libc makes.
pub fn prlimit() Report {
    return withCoreLimit(linux.syscall4(.prlimit64, 0, a.number(0, 1 << 40), @intFromPtr(&no_core), 0));
}

fn withCoreLimit(rc: usize) Report {
    // The limit starts at a value that no contract accepts, in case the read is ignored too.
    var limit = linux.rlimit{ .cur = 2, .max = 2 };
    _ = linux.getrlimit(.CORE, &limit);
    return .{ .errno = linux.E.init(rc), .value = limit.cur };
}

/// getpid by the x32 ABI.
pub fn x32_call() Report {
    if (builtin.cpu.arch != .x86_64) a.misused();
    return .of(asm volatile ("syscall"
        : [rc] "={rax}" (-> usize),
        : [number] "{rax}" (@as(usize, 0x40000000 | 39)),
        : .{ .rcx = true, .r11 = true, .memory = true }));
}

/// getpid by the i386 ABI, where 20 is writev to an x86-64 filter.
pub fn i386_call() Report {
    if (builtin.cpu.arch != .x86_64) a.misused();
    return .of(asm volatile ("int $0x80"
        : [rc] "={rax}" (-> usize),
        : [number] "{rax}" (@as(usize, 20)),
        : .{ .memory = true }));
}

pub fn perf_event() Report {
    return .of(linux.syscall5(.perf_event_open, 0, 0, 0, 0, 1 << 20));
}
