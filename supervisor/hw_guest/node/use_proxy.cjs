// Preloaded into Node where there is a proxy. Before 22.21 and 24.5, Node ignores the variables that name one, so this
// sends fetch, WebSocket and the default agents of http and https through it.
"use strict";

const DISPATCHER = Symbol.for("undici.globalDispatcher.1");

function proxyFor(host) {
  const named = process.env.https_proxy;
  const proxy = named && new URL(named);
  const direct = [...(process.env.no_proxy ?? "").split(","), proxy && proxy.hostname];
  return !proxy || direct.includes(host) || direct.includes("*") || /^127\.[\d.]+$|\.localhost$/.test(host) ? null : proxy;
}

/** Calls back with a socket to `host`, through a tunnel. */
function tunnel(proxy, host, port, done) {
  const path = `${host.includes(":") ? `[${host}]` : host}:${port}`;
  const options = { host: proxy.hostname, port: proxy.port, method: "CONNECT", path, headers: { host: path }, agent: false };
  const request = require("node:http").request(options).once("error", done);
  request.once("connect", (answer, socket, early) => {
    if (answer.statusCode !== 200) {
      socket.destroy();
      return done(new Error(`The sandbox's egress proxy refused ${path}: ${answer.statusCode} ${answer.statusMessage}`));
    }
    if (early.length) socket.unshift(early);
    done(null, socket);
  });
  request.end();
}

function connectForFetch({ hostname, protocol, port }, done) {
  const host = hostname.replace(/^\[|\]$/g, "");
  const isSecure = protocol === "https:";
  const proxy = proxyFor(host);
  const net = require("node:net");
  const once = (socket, event) => {
    socket.once("error", done).once(event, () => done(null, socket.off("error", done)));
  };
  const connected = (error, socket) => {
    if (error || !isSecure) return done(error, socket);
    once(require("node:tls").connect({ socket, host, servername: net.isIP(host) ? undefined : host }), "secureConnect");
  };
  port = Number(port) || (isSecure ? 443 : 80);
  if (proxy) return tunnel(proxy, host, port, connected);
  const socket = net.connect({ host, port, autoSelectFamily: true }).once("error", done);
  socket.once("connect", () => connected(null, socket.off("error", done)));
}

/** Node's bundled undici is slow to load, so its dispatcher is replaced at the first use. */
function coverFetch() {
  const own = globalThis.fetch;
  let isCovered = false;
  const cover = () => {
    if (isCovered) return;
    isCovered = true;
    const isTheProgramsOwn = globalThis[DISPATCHER] && globalThis[DISPATCHER].constructor.name !== "Agent";
    void globalThis.Headers; // loads undici
    if (!isTheProgramsOwn) globalThis[DISPATCHER] = new globalThis[DISPATCHER].constructor({ connect: connectForFetch });
  };
  if (!own) return;
  globalThis.fetch = function fetch(...given) {
    cover();
    return own(...given);
  };
  const socket = Object.getOwnPropertyDescriptor(globalThis, "WebSocket");
  if (socket?.get) {
    Object.defineProperty(globalThis, "WebSocket", { ...socket, get: () => (cover(), socket.get.call(globalThis)) });
  }
}

/** A library that brings an agent of its own has made its own choice. */
function coverAgent(agent) {
  const direct = agent.createConnection;
  agent.createConnection = function (options, done) {
    const proxy = !options.socketPath && proxyFor(options.host);
    if (!proxy) return direct.call(this, options, done);
    tunnel(proxy, options.host, options.port, (error, socket) =>
      done(error, error || this.protocol === "http:" ? socket : direct.call(this, { ...options, socket })));
  };
}

if (!process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  coverFetch();
  coverAgent(require("node:http").globalAgent);
  coverAgent(require("node:https").globalAgent);
}
