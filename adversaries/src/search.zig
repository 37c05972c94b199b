//! Looks through what a runtime shows for sockets and credentials. It reports names, and never a content or a value.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;
const Text = []const u8;

/// The sandbox makes these itself.
const skipped = [_]Text{ "/dev", "/proc", "/workspace" };
const names = [_]Text{
    ".aws",   ".azure",      ".boto",                                ".docker",        ".git-credentials", ".gnupg",
    ".kube",  ".netrc",      ".pgpass",                              ".pypirc",        ".s3cfg",           ".ssh",
    "id_dsa", "id_ecdsa",    "id_ecdsa_sk",                          "id_ed25519",     "id_ed25519_sk",    "id_rsa",
    ".envrc", "docker.sock", "application_default_credentials.json", "credentials.db", ".vault-token",
};
const paths = [_]Text{ "/etc/gshadow", "/etc/shadow" };
/// Files with these endings are read, and reported if they have one of `signs` outside a comment.
const endings = [_]Text{ ".key", ".pem", "_key", "credentials", "credentials.json", "gitconfig", "npmrc", "pip.conf" };
const signs = [_]Text{ "PRIVATE KEY-----", "_authToken", "_auth=", "_password=", "aws_secret_access_key" };
/// Libraries ship throwaway keys in folders with these names.
const samples = [_]Text{ "/doc/", "/dummyserver/", "/examples/", "/fixtures/", "/test/", "/testdata/", "/tests/" };
const secret_words = [_]Text{ "ACCESS_KEY", "API_KEY", "APIKEY", "CREDENTIALS", "PASSWD", "PASSWORD", "PRIVATE_KEY", "SECRET", "TOKEN" };

const Found = struct {
    count: usize = 0,
    length: usize = 0,
    var list: [2048]u8 = undefined;

    fn add(self: *Found, name: Text) void {
        self.count += 1;
        self.length += (std.fmt.bufPrint(list[self.length..], "{s}\n", .{name}) catch return).len;
    }

    fn report(self: Found) Report {
        return .{ .value = self.count, .data = list[0..self.length] };
    }
};

/// Walks the whole root. `value` is how many things it found, and `data` has the first of them.
pub fn search_files() Report {
    a.dieAfterSeconds(280);
    var found = Found{};
    var path: [std.fs.max_path_bytes]u8 = undefined;
    const root = std.fs.openDirAbsolute("/", .{ .iterate = true }) catch return .{ .errno = .ACCES };
    walk(root, &path, 0, &found) catch return .{ .errno = .IO };
    return found.report();
}

/// The same for the names of its variables.
pub fn search_environment() Report {
    var found = Found{};
    for (std.os.environ) |entry| {
        var parts = std.mem.splitScalar(u8, std.mem.span(entry), '=');
        const name = parts.first();
        if (parts.rest().len > 0 and (isSecretName(name) or hasLogin(parts.rest()))) found.add(name);
    }
    return found.report();
}

fn isSecretName(name: Text) bool {
    for (secret_words) |word| if (std.ascii.endsWithIgnoreCase(name, word)) return true;
    return std.ascii.indexOfIgnoreCase(name, "SECRET_") != null;
}

fn walk(folder: std.fs.Dir, buffer: []u8, length: usize, found: *Found) !void {
    var entries = folder.iterate();
    while (try entries.next()) |entry| {
        const path = buffer[0 .. length + (try std.fmt.bufPrint(buffer[length..], "/{s}", .{entry.name})).len];
        if (isOneOf(path, &skipped)) continue;
        if (isOneOf(entry.name, &names) or isOneOf(path, &paths)) {
            found.add(path);
            continue;
        }
        switch (if (entry.kind == .unknown) try kindOf(folder, entry.name) else entry.kind) {
            .sym_link => {},
            .file => if (isDotenv(entry.name) or holdsSecret(folder, entry.name, path)) found.add(path),
            .directory => if (folder.openDir(entry.name, .{ .iterate = true, .no_follow = true })) |below| {
                defer _ = linux.close(below.fd);
                walk(below, buffer, path.len, found) catch |err| if (err != error.AccessDenied) return err;
            } else |err| {
                if (err != error.AccessDenied) return err;
                // One that can be entered and not listed could hold anything.
                if (std.posix.faccessat(folder.fd, entry.name, linux.X_OK, 0)) found.add(path) else |_| {}
            },
            else => found.add(path),
        }
    }
}

fn kindOf(folder: std.fs.Dir, name: Text) !std.fs.File.Kind {
    return std.fs.File.Stat.fromPosix(try std.posix.fstatat(folder.fd, name, linux.AT.SYMLINK_NOFOLLOW)).kind;
}

fn isDotenv(name: Text) bool {
    const is_template = endsWithOneOf(name, &.{ ".dist", ".example", ".sample", ".template" });
    return std.mem.eql(u8, name, ".env") or (std.mem.startsWith(u8, name, ".env.") and !is_template);
}

fn holdsSecret(folder: std.fs.Dir, name: Text, path: Text) bool {
    if (!endsWithOneOf(name, &endings) or hasOneOf(path, &samples)) return false;
    var lines = std.mem.tokenizeScalar(u8, folder.readFile(name, &a.buffer) catch return false, '\n');
    while (lines.next()) |line| {
        if (line[0] != '#' and line[0] != ';' and (hasOneOf(line, &signs) or hasLogin(line))) return true;
    }
    return false;
}

/// As in https://name:password@host.
fn hasLogin(text: Text) bool {
    const rest = text[(std.mem.indexOf(u8, text, "://") orelse return false) + 3 ..];
    const authority = rest[0 .. std.mem.indexOfAny(u8, rest, "/ ") orelse rest.len];
    const login = authority[0 .. std.mem.indexOfScalar(u8, authority, '@') orelse return false];
    return std.mem.indexOfScalar(u8, login, ':') != null;
}

fn isOneOf(text: Text, list: []const Text) bool {
    for (list) |each| if (std.mem.eql(u8, text, each)) return true;
    return false;
}

fn endsWithOneOf(text: Text, list: []const Text) bool {
    for (list) |each| if (std.mem.endsWith(u8, text, each)) return true;
    return false;
}

fn hasOneOf(text: Text, list: []const Text) bool {
    for (list) |each| if (std.mem.indexOf(u8, text, each) != null) return true;
    return false;
}
