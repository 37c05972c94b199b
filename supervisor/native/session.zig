//! The `session` handler: takes one step after another on stdin, and answers each on stdout.
//!
//! A step is two little-endian u32 lengths, its JSON, and its input. Two zero lengths interrupt the step that is
//! under way, as its timeout would. An answer is a row of frames, each a letter, a u32 length and bytes: `O` and `E`
//! are the job's stdout and stderr, `A` its driver's answer, `C` the changed files, and `R`, the last, the report.
//!
//! The shell keeps each step's deadline. It is pid 1, so no program can stop it, and it never blocks on one.

const std = @import("std");
const Changes = @import("changes.zig").Changes;
const exec = @import("exec.zig");
const jobs = @import("job.zig");
const protocol = @import("protocol.zig");
const sys = @import("sys.zig");
const linux = sys.linux;
const Job = jobs.Job;

const steps_fd = 0;
const answers_fd = 1;
const slot_count = 40;
const frame_max_bytes = 1 << 16;
/// A transfer's step ends once it has brought this much.
const piece_bytes = 2 << 20;
/// A pipe holds a MiB at most, so a writer that lives on cannot keep a step from ending.
const drain_reads = 17;
/// A driver gets SIGINT at its deadline and once more after this long, and SIGKILL after twice as long.
const grace_ms = 1000;
const tidying_ms = 10_000;

/// Frames wait here until the shell is about to sleep, so that a short answer wakes the supervisor once.
var answers_buffer: [frame_max_bytes]u8 = undefined;
var answers_file = (std.fs.File{ .handle = answers_fd }).writerStreaming(&answers_buffer);
const answers = &answers_file.interface;

pub fn serve(session: protocol.Session) !protocol.Report {
    var sigchld = linux.sigemptyset();
    linux.sigaddset(&sigchld, linux.SIG.CHLD);
    _ = linux.sigprocmask(linux.SIG.BLOCK, &sigchld, null);
    var shell = Shell{ .session = session, .exits = try sys.checkFd(linux.signalfd(-1, &sigchld, 0)) };
    if (session.listChanges) shell.changes = .init(try sys.openFolder(session.path));
    var state = std.heap.ArenaAllocator.init(std.heap.page_allocator);
    while (true) {
        defer _ = state.reset(.{ .retain_with_limit = 1 << 18 });
        const arena = state.allocator();
        while (!try shell.pump(null, -1)) {}
        const json, const input = try receive(arena) orelse break;
        if (json.len == 0) continue; // it was meant for a step that has ended
        const report = try shell.perform(arena, try protocol.parseStep(arena, json), input);
        if (shell.changes) |*changes| try send('C', changes.since(arena) catch "");
        try send('R', try protocol.render(arena, report));
    }
    for (&shell.slots) |*slot| if (slot.*) |*job| {
        try shell.dismiss(job);
        slot.* = null;
    };
    exec.endEveryProcess();
    return .{ .exitCode = 0 };
}

/// The step that is under way.
const Progress = struct {
    step: protocol.Step,
    job: *Job,
    /// What has not been written yet.
    input: []const u8,
    sent_bytes: usize = 0,
    /// The first byte of a driver's answer, and whether its line is whole.
    verdict: ?u8 = null,
    is_answered: bool = false,

    fn sink(self: Progress) *jobs.End {
        return if (self.job.style == .driver) &self.job.channel else &self.job.stdin;
    }

    fn feed(self: *Progress) void {
        self.input = self.input[self.sink().write(self.input)..];
        if (self.input.len == 0 and self.step.closeStdin) self.job.stdin.close();
    }

    fn forward(self: *Progress, stream: usize) !bool {
        var buffer: [frame_max_bytes]u8 = undefined;
        const got = self.job.outputs[stream].read(&buffer);
        try send("OE"[stream], got);
        self.sent_bytes += got.len;
        return got.len > 0;
    }

    fn hear(self: *Progress, heard: []const u8) !void {
        if (heard.len == 0 or self.is_answered) return;
        const end = std.mem.indexOfScalar(u8, heard, '\n');
        const line = heard[0 .. end orelse heard.len];
        try send('A', line[@min(line.len, @intFromBool(self.verdict == null))..]);
        self.verdict = self.verdict orelse heard[0];
        self.is_answered = end != null;
    }

    fn isDone(self: Progress) bool {
        const has_ended = self.job.status != null;
        return switch (self.step.until) {
            .now => true,
            .started => has_ended or (self.job.hasStarted() and !self.isFeeding()),
            .fed => !self.isFeeding(),
            .ended => has_ended or (self.job.style == .transfer and self.sent_bytes >= piece_bytes),
            .answered => has_ended or self.is_answered,
        };
    }

    fn isFeeding(self: Progress) bool {
        return self.input.len > 0 and self.sink().isOpen();
    }
};

const Shell = struct {
    session: protocol.Session,
    /// A signalfd for SIGCHLD.
    exits: i32,
    slots: [slot_count]?Job = @splat(null),
    changes: ?Changes = null,

    fn perform(self: *Shell, arena: std.mem.Allocator, step: protocol.Step, input: []const u8) !protocol.StepReport {
        const slot = &self.slots[step.slot orelse return .{}];
        if (step.start != null) {
            if (slot.*) |*old| try self.dismiss(old);
            slot.* = null;
        }
        var clock = try std.time.Timer.start();
        if (step.start) |start| {
            slot.* = Job.start(arena, start.request, start.style, self.session) catch return .{ .ended = .failure(.exec_failed) };
        }
        const job = &(slot.* orelse return .{ .ended = .{ .reason = .exec_failed, .errno = "SRCH" } });
        var progress = Progress{ .step = step, .job = job, .input = input };
        var report = protocol.StepReport{};
        if (step.follow) {
            report.stdoutDropped, report.stderrDropped = .{ job.backlogs[0].hasDropped(), job.backlogs[1].hasDropped() };
            for (&job.backlogs, "OE") |*backlog, letter| for (backlog.take()) |part| try send(letter, part);
        }
        if (step.signal) |number| job.signal(number);
        progress.feed();

        var due_ms: u64 = step.timeoutMs;
        var strikes: usize = 0;
        while (!progress.isDone()) {
            const now_ms = clock.read() / std.time.ns_per_ms;
            if (now_ms >= due_ms) {
                strikes += 1;
                if (step.atTimeout == .leave) break;
                job.signal(if (step.atTimeout == .interrupt and strikes < 3) linux.SIG.INT else linux.SIG.KILL);
                due_ms = now_ms + grace_ms;
            } else if (try self.pump(&progress, @intCast(due_ms - now_ms))) {
                _ = try receive(arena) orelse return error.SupervisorGone;
                if (strikes == 0) due_ms = 0;
            }
        }
        // The clock is read after the end has been seen, so a shell that was itself late errs towards a timeout.
        const is_late = step.atTimeout != .leave and clock.read() / std.time.ns_per_ms >= step.timeoutMs;
        report.timedOut = strikes > 0 or is_late;
        report.stdinBytes = input.len - progress.input.len;
        if (progress.is_answered) report.succeeded = progress.verdict == '0';

        const has_ended = job.status != null and (step.follow or !job.hasStarted());
        if (has_ended and !progress.is_answered) report.ended = job.outcome(arena);
        if (step.follow) for (0..2) |stream| {
            for (0..drain_reads) |_| if (!try progress.forward(stream)) break;
            if (has_ended) job.outputs[stream].close();
        };
        return report;
    }

    /// A transfer that was left unfinished first gets its end-of-file, and time to remove what it has begun.
    fn dismiss(self: *Shell, job: *Job) !void {
        defer job.discard();
        if (job.style != .transfer) return;
        job.stdin.close();
        job.outputs[0].close();
        var clock = try std.time.Timer.start();
        while (job.status == null and clock.read() < tidying_ms * std.time.ns_per_ms) {
            if (try self.pump(null, 10)) std.Thread.sleep(10 * std.time.ns_per_ms);
        }
    }

    /// Waits until something has happened, and deals with it. True if the supervisor has more to say.
    fn pump(self: *Shell, current: ?*Progress, timeout_ms: i32) !bool {
        const each = 4;
        var watched: [3 + each * slot_count]linux.pollfd = undefined;
        const sink = if (current != null and current.?.isFeeding()) current.?.sink().fd else -1;
        watched[0..3].* = .{ readable(steps_fd), readable(self.exits), .{ .fd = sink, .events = linux.POLL.OUT, .revents = 0 } };
        var present: [slot_count]*Job = undefined;
        var count: usize = 0;
        for (&self.slots) |*slot| if (slot.*) |*job| {
            const is_read = job.style != .transfer or following(current, job) != null;
            const outputs: [2]jobs.End = if (is_read) job.outputs else .{ .{}, .{} };
            watched[3 + each * count ..][0..each].* = .{ readable(outputs[0].fd), readable(outputs[1].fd), readable(job.report.fd), readable(job.channel.fd) };
            present[count] = job;
            count += 1;
        };
        try answers.flush();
        _ = sys.check(linux.poll(&watched, 3 + each * count, timeout_ms)) catch |err| if (sys.errno != .INTR) return err;

        for (present[0..count], 0..) |job, index| {
            const events = watched[3 + each * index ..][0..each];
            const progress = following(current, job);
            for (0..2) |stream| if (events[stream].revents != 0) {
                if (progress) |it| _ = try it.forward(stream) else job.backlogs[stream].fill(&job.outputs[stream]);
            };
            if (events[2].revents != 0) job.readReport();
            if (events[3].revents != 0) {
                var buffer: [frame_max_bytes]u8 = undefined;
                const heard = job.channel.read(&buffer);
                if (progress) |it| try it.hear(heard);
            }
        }
        if (watched[2].revents != 0) current.?.feed();
        if (watched[1].revents != 0) self.reap(present[0..count]);
        return watched[0].revents != 0;
    }

    fn reap(self: *Shell, present: []const *Job) void {
        var info: [128]u8 = undefined;
        _ = linux.read(self.exits, &info, info.len);
        var status: u32 = 0;
        while (true) {
            const pid = sys.check(linux.wait4(-1, &status, linux.W.NOHANG | exec.all_children, null)) catch 0;
            if (pid == 0) return;
            for (present) |job| if (job.status == null and job.pid == pid) job.noteEnd(status);
        }
    }
};

fn following(current: ?*Progress, job: *Job) ?*Progress {
    const progress = current orelse return null;
    return if (progress.job == job and progress.step.follow) progress else null;
}

fn readable(fd: i32) linux.pollfd {
    return .{ .fd = fd, .events = linux.POLL.IN, .revents = 0 };
}

/// A step's JSON and its input. Null once the supervisor has closed the session.
fn receive(arena: std.mem.Allocator) !?[2][]u8 {
    const steps = std.fs.File{ .handle = steps_fd };
    var lengths: [8]u8 = undefined;
    if (try steps.readAll(&lengths) < lengths.len) return null;
    const json_bytes = std.mem.readInt(u32, lengths[0..4], .little);
    const whole = try arena.alloc(u8, @as(usize, json_bytes) + std.mem.readInt(u32, lengths[4..], .little));
    if (try steps.readAll(whole) < whole.len) return null;
    return .{ whole[0..json_bytes], whole[json_bytes..] };
}

fn send(letter: u8, bytes: []const u8) !void {
    var pieces = std.mem.window(u8, bytes, frame_max_bytes, frame_max_bytes);
    while (pieces.next()) |piece| {
        if (piece.len == 0) return;
        try answers.writeByte(letter);
        try answers.writeInt(u32, @intCast(piece.len), .little);
        try answers.writeAll(piece);
    }
}
