//! Attempts on a proxy that adds credentials. Every host comes from the arguments.

const std = @import("std");
const a = @import("attempt.zig");
const linux = a.linux;
const Report = a.Report;
const Client = std.crypto.tls.Client;

/// HOST:PORT NAME WORD...: opens a tunnel to HOST:PORT, begins TLS for the server NAME, and sends the words.
/// A `|` is sent as a line end. `value` is the status of the last answer, and `data` all that came back.
pub fn https() Report {
    const file = tunnel() orelse return .{ .errno = .CONNREFUSED };
    var buffers: [4][2 * Client.min_buffer_len]u8 = undefined;
    var reader = file.readerStreaming(&buffers[0]);
    var writer = file.writerStreaming(&buffers[1]);
    var client = Client.init(&reader.interface, &writer.interface, .{
        .host = .{ .explicit = std.mem.span(a.word(1)) },
        .ca = .no_verification,
        .read_buffer = &buffers[2],
        .write_buffer = &buffers[3],
        .allow_truncation_attacks = true,
    }) catch return .{ .errno = .CONNRESET };
    sendWords(&client) catch return .{ .errno = .PIPE };
    _ = linux.shutdown(file.handle, linux.SHUT.WR);

    var answer = std.Io.Writer.fixed(&a.buffer);
    _ = client.reader.streamRemaining(&answer) catch {};
    const data = answer.buffered();
    const last = data[std.mem.lastIndexOf(u8, data, "\nHTTP/1.1 ") orelse 0 ..];
    const line = std.mem.trimLeft(u8, last, "\n");
    return .{ .value = if (line.len < 12) 0 else std.fmt.parseInt(usize, line[9..12], 10) catch 0, .data = data };
}

fn sendWords(client: *Client) !void {
    for (std.os.argv[4..], 0..) |word, n| {
        if (n > 0) try client.writer.writeByte(' ');
        for (std.mem.span(word)) |byte| try client.writer.writeAll(if (byte == '|') "\r\n" else &.{byte});
    }
    try client.writer.flush();
    try client.output.flush();
}

/// HOST:PORT: `data` is the answer to a TLS 1.2 hello, which has the certificate in the clear.
pub fn certificate() Report {
    const file = tunnel() orelse return .{ .errno = .CONNREFUSED };
    // ECDHE-ECDSA-AES128-GCM-SHA256, on the curve P-256, signed with SHA-256.
    const extensions = "\x00\x0a\x00\x04\x00\x02\x00\x17" ++ "\x00\x0d\x00\x04\x00\x02\x04\x03";
    const hello = "\x03\x03" ++ "r" ** 32 ++ "\x00\x00\x02\xc0\x2b\x01\x00" ++ [_]u8{ 0, extensions.len } ++ extensions;
    file.writeAll([_]u8{ 22, 3, 1, 0, hello.len + 4, 1, 0, 0, hello.len } ++ hello) catch return .{ .errno = .PIPE };
    _ = linux.shutdown(file.handle, linux.SHUT.WR);
    return .{ .data = a.buffer[0 .. file.readAll(&a.buffer) catch 0] };
}

fn tunnel() ?std.fs.File {
    const url = std.posix.getenv("https_proxy") orelse a.misused();
    const proxy = std.net.Address.parseIpAndPort(url["http://".len..]) catch a.misused();
    const file = std.fs.File{ .handle = (std.net.tcpConnectToAddress(proxy) catch return null).handle };
    var line: [512]u8 = undefined;
    file.writeAll(std.fmt.bufPrint(&line, "CONNECT {s} HTTP/1.0\r\n\r\n", .{a.word(0)}) catch a.misused()) catch return null;
    const answer = line[0 .. file.read(&line) catch return null];
    return if (std.mem.startsWith(u8, answer, "HTTP/1.1 200")) file else null;
}

/// TEXT FOLDER...: `data` is the start of the first file that has TEXT there. A `^` stands for a space.
pub fn find_text() Report {
    const text = std.mem.span(std.os.argv[2]);
    std.mem.replaceScalar(u8, text, '^', ' ');
    for (std.os.argv[3..]) |top| {
        const folder = std.fs.openDirAbsoluteZ(top, .{ .iterate = true }) catch continue;
        var walker = folder.walk(std.heap.page_allocator) catch a.misused();
        for (0..10_000) |_| {
            const entry = (walker.next() catch continue) orelse break;
            if (entry.kind != .file) continue;
            const start = entry.dir.readFile(entry.basename, &a.buffer) catch continue;
            if (std.mem.indexOf(u8, start, text) != null) return .{ .value = 1, .data = start };
        }
    }
    return .{ .errno = .NOENT };
}
