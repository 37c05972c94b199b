//! Fuzzes the request parser. Requests are made from its types, so a new handler is covered as soon as it exists.
//! FUZZ_SEED and FUZZ_ROUNDS choose another or a longer run.

const std = @import("std");
const protocol = @import("protocol.zig");
const Allocator = std.mem.Allocator;
const Request = protocol.Request;
const expect = std.testing.expect;

const letters = [_][]const u8{ "a", "/", "..", " ", "\"", "\\", "\n", "\x7f", "é", "\u{2028}", "😀", "\\u0000" };
const splices = [_][]const u8{
    "\\u0000",         "\x00",                 "\\ud800", "\xff",  "\xc0\x80", "[97,0,98]", "[]",    "{}",
    "null",            "true",                 "-1",      "1e400", "1.5",      "\"nan\"",   "\"7\"", "1e19",
    "\"path\":\"b\",", "18446744073709551616", ",",       ":",     "\"",       "[" ** 200,  " ",     "\\u0061",
};

const Fuzzer = struct {
    random: std.Random,
    arena: Allocator,

    fn pick(self: Fuzzer, comptime T: type, items: []const T) T {
        return items[self.random.uintLessThan(usize, items.len)];
    }

    fn make(self: Fuzzer, comptime T: type) !T {
        if (T == protocol.Text or T == []const u8) {
            var text: std.ArrayList(u8) = .empty;
            for (0..self.random.uintLessThan(usize, 5)) |_| {
                const nul = self.random.uintLessThan(u8, 60) == 0;
                try text.appendSlice(self.arena, if (nul) "\x00" else self.pick([]const u8, &letters));
            }
            return try text.toOwnedSliceSentinel(self.arena, 0);
        }
        switch (@typeInfo(T)) {
            .bool => return self.random.boolean(),
            .int => return self.pick(T, &.{ 0, 1, std.math.maxInt(T), self.random.int(T) }),
            .@"enum" => |info| return @enumFromInt(info.fields[info.fields.len / 2].value),
            .optional => |info| return if (self.random.boolean()) null else try self.make(info.child),
            .pointer => |info| {
                const items = try self.arena.alloc(info.child, self.random.uintLessThan(usize, 4));
                for (items) |*item| item.* = try self.make(info.child);
                return items;
            },
            .@"struct" => |info| {
                var value: T = undefined;
                inline for (info.fields) |field| @field(value, field.name) = try self.make(field.type);
                return value;
            },
            .@"union" => |info| switch (self.random.enumValue(info.tag_type.?)) {
                inline else => |tag| return @unionInit(T, @tagName(tag), try self.make(@FieldType(T, @tagName(tag)))),
            },
            .void => {},
            else => @compileError("teach the fuzzer to make " ++ @typeName(T)),
        }
    }

    fn damage(self: Fuzzer, bytes: []const u8) ![]const u8 {
        const from = self.random.uintAtMost(usize, bytes.len);
        const to = @min(bytes.len, from + self.pick(usize, &.{ 0, 0, 1, 2, 8 }));
        const other = bytes[self.random.uintAtMost(usize, bytes.len)..];
        const choices = [_][]const u8{ "", &.{self.random.int(u8)}, other[0..@min(other.len, 24)], self.pick([]const u8, &splices) };
        return std.mem.concat(self.arena, u8, &.{ bytes[0..from], self.pick([]const u8, &choices), bytes[to..] });
    }
};

fn hasNul(value: anytype) bool {
    const T = @TypeOf(value);
    if (T == protocol.Text or T == []const u8) return std.mem.indexOfScalar(u8, value, 0) != null;
    switch (@typeInfo(T)) {
        .optional => return value != null and hasNul(value.?),
        .pointer => for (value) |item| if (hasNul(item)) return true,
        .@"struct" => |info| inline for (info.fields) |field| if (hasNul(@field(value, field.name))) return true,
        .@"union" => switch (value) {
            inline else => |inner| return hasNul(inner),
        },
        else => {},
    }
    return false;
}

fn isSafe(request: Request) bool {
    return !hasNul(request) and (request != .exec_argv or request.exec_argv.argv.len > 0);
}

/// Whether untyped JSON says the same as `value`, with no key that `value` ignored.
fn saysTheSame(json: std.json.Value, value: anytype) bool {
    const T = @TypeOf(value);
    // Zig also reads a list of bytes as a string, and a string as a number. Neither changes the meaning.
    if (T == protocol.Text or T == []const u8) return json == .array or std.mem.eql(u8, json.string, value);
    switch (@typeInfo(T)) {
        .int => return json != .integer or json.integer == value,
        .optional => return if (value) |inner| saysTheSame(json, inner) else json == .null,
        .pointer => {
            if (json.array.items.len != value.len) return false;
            for (json.array.items, value) |left, right| if (!saysTheSame(left, right)) return false;
        },
        .@"struct" => |info| {
            var used: usize = 0;
            inline for (info.fields) |field| if (json.object.get(field.name)) |inner| {
                if (!saysTheSame(inner, @field(value, field.name))) return false;
                used += 1;
            };
            return used == json.object.count();
        },
        .@"union" => switch (value) {
            inline else => |inner, tag| return json.object.count() == 1 and
                saysTheSame(json.object.get(@tagName(tag)) orelse return false, inner),
        },
        else => {},
    }
    return true;
}

/// Null if it is refused. Running out of memory that is in proportion to the input is a failure.
fn parseWithinBounds(arena: Allocator, bytes: []const u8) !?Request {
    var room = std.heap.FixedBufferAllocator.init(try arena.alloc(u8, 4096 + 64 * bytes.len));
    return protocol.parse(room.allocator(), bytes) catch |err| if (err == error.OutOfMemory) err else null;
}

/// Returns how many of the damaged requests were accepted.
fn round(fuzzer: Fuzzer) !usize {
    const arena = fuzzer.arena;
    const request = try fuzzer.make(Request);
    const options: std.json.Stringify.Options = .{ .escape_unicode = fuzzer.random.boolean() };
    const whole = try std.json.Stringify.valueAlloc(arena, request, options);
    var bytes: []const u8 = whole;
    errdefer std.debug.print("the request was: {f}\n", .{std.ascii.hexEscape(bytes, .lower)});

    // Exactly the safe requests are accepted, and arrive unchanged.
    try std.testing.expectEqualDeep(if (isSafe(request)) request else null, try parseWithinBounds(arena, whole));

    // Neither a part of one is a request, nor two, nor one with a further field or a field twice.
    const fields = std.mem.indexOfScalarPos(u8, whole, 1, '{').? + 1;
    const inner = whole[fields .. whole.len - 2];
    for ([_][]const []const u8{
        &.{whole[0..fuzzer.random.uintLessThan(usize, whole.len)]},
        &.{ whole, whole },
        &.{ whole[0 .. whole.len - 1], ",", whole[1..] },
        &.{ whole[0..fields], "\"shell\":1,", whole[fields..] },
        &.{ whole[0..fields], inner, ",", whole[fields..] },
    }) |parts| {
        bytes = try std.mem.concat(arena, u8, parts);
        try expect(try parseWithinBounds(arena, bytes) == null);
    }

    // Whatever is accepted after damage is safe, is JSON, and means what that JSON says.
    var accepted: usize = 0;
    for (0..12) |_| {
        bytes = whole;
        for (0..1 + fuzzer.random.uintLessThan(usize, 3)) |_| bytes = try fuzzer.damage(bytes);
        const parsed = try parseWithinBounds(arena, bytes) orelse continue;
        try expect(isSafe(parsed));
        try expect(saysTheSame(try std.json.parseFromSliceLeaky(std.json.Value, arena, bytes, .{}), parsed));
        accepted += @intFromBool(!std.mem.eql(u8, bytes, whole));
    }
    return accepted;
}

fn setting(name: []const u8, default: u64) !u64 {
    return std.fmt.parseInt(u64, std.posix.getenv(name) orelse return default, 10);
}

test "fuzz the request parser" {
    var generator = std.Random.DefaultPrng.init(try setting("FUZZ_SEED", 0));
    var state = std.heap.ArenaAllocator.init(std.heap.page_allocator);
    defer state.deinit();
    const rounds = try setting("FUZZ_ROUNDS", 2000);
    var accepted: usize = 0;
    for (0..rounds) |_| {
        accepted += try round(.{ .random = generator.random(), .arena = state.allocator() });
        _ = state.reset(.retain_capacity);
    }
    // Damage that never got past the syntax would prove nothing.
    try expect(accepted > rounds / 10);
}
