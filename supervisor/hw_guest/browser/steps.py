"""One page, and a method for each type of step."""

import base64
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from . import keys
from .console import Console
from .devtools import Browser, BrowserGone, Message, ProtocolError, StepError, TimedOut
from .outline import outline

_ELEMENT = (Path(__file__).parent / "element.js").read_text()
_SET_VALUE = """(value) => {
  Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value").set.call(document.activeElement, value);
  for (const type of ["input", "change"]) document.activeElement.dispatchEvent(new Event(type, { bubbles: true }));
}"""
_AS_JSON = """async (given) => {
  const text = JSON.stringify(await (typeof given === "function" ? given() : given));
  const within = (value, room) =>
    value === null || typeof value !== "object" || (room > 0 && Object.values(value).every((v) => within(v, room - 1)));
  if (text && !within(JSON.parse(text), 64)) throw new Error("its value is nested more than 64 deep");
  return text;
}"""
# DevTools says nothing of an `<a download>` until its server has answered, so the page is asked.
_WATCH_DOWNLOAD_LINKS = """navigation.addEventListener("navigate", (event) => {
  if (event.downloadRequest !== null) globalThis[Symbol.for("download link")] = event;
})"""
_FOLLOWED_A_DOWNLOAD_LINK = """new Promise((resolve) => setTimeout(resolve)).then(() => {
  const event = globalThis[Symbol.for("download link")];
  delete globalThis[Symbol.for("download link")];
  return event?.defaultPrevented === false;
})"""
_FOUND = 'globalThis[Symbol.for("found element")]'
_LIFECYCLE = {"domcontentloaded": "DOMContentLoaded", "load": "load", "networkidle": "networkIdle"}
_WITHOUT_CONTENT = (204, 205)
_POLL_SECONDS = 0.02
_DOWNLOAD_SECONDS = 30
_RESPONSIVE_SECONDS = 0.5


class Page:
    def __init__(self, browser: Browser, viewport: Message, files: Path, output: Path) -> None:
        self._browser = browser
        self._files, self._output = files, output
        self.console = Console()
        #: The id of each frame's script context.
        self._contexts: dict[str, int] = {}
        #: The selectors of the frames that this step acts in, the frame that they last led to, and its element.
        self._frame_path: list[str] = []
        self._inner_frame: str | None = None
        self._frame_element = ""
        self._frame = browser.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = browser.call("Target.attachToTarget", targetId=self._frame, flatten=True)["sessionId"]
        self._url = "about:blank"
        self._response: Message = {}
        self._committed: set[str] = set()
        #: The lifecycle events of the document that is showing now.
        self._reached: set[str] = set()
        self._navigating = False
        self._downloads: set[str] = set()
        #: Whether a download or a new document has begun during this step.
        self._answered = False
        browser.on_event = self._notice
        browser.send(
            "Browser.setDownloadBehavior", behavior="allow", downloadPath=str(output / "downloads"), eventsEnabled=True
        )
        browser.send("Page.enable", self._session)
        browser.send("Page.addScriptToEvaluateOnNewDocument", self._session, source=_WATCH_DOWNLOAD_LINKS)
        for domain in ("Network", "Runtime", "Log"):
            browser.send(f"{domain}.enable", self._session)
        browser.send("Page.setLifecycleEventsEnabled", self._session, enabled=True)
        browser.send("Emulation.setFocusEmulationEnabled", self._session, enabled=True)
        self.resize(viewport)

    def disable_cache(self) -> None:
        self._call("Network.setCacheDisabled", cacheDisabled=True)

    def resize(self, viewport: Message) -> None:
        self._call("Emulation.setDeviceMetricsOverride", **viewport, deviceScaleFactor=1, mobile=False)

    def _call(self, method: str, **params: Any) -> Message:
        return self._browser.call(method, self._session, **params)

    def _notice(self, method: str, event: Message) -> None:
        ours = event.get("frameId", event.get("frame", {}).get("id")) == self._frame
        self.console.notice(method, event)
        match method:
            case "Runtime.executionContextCreated" if event["context"]["auxData"].get("isDefault"):
                self._contexts[event["context"]["auxData"]["frameId"]] = event["context"]["id"]
            case "Page.frameDetached":
                self._contexts.pop(event["frameId"], None)
            case "Page.javascriptDialogOpening":
                self._browser.send("Page.handleJavaScriptDialog", self._session, accept=event["type"] == "beforeunload")
            case "Inspector.targetCrashed":
                raise BrowserGone("the page crashed")
            case "Browser.downloadWillBegin":
                self._downloads.add(event["guid"])
                self._answered = True
            case "Browser.downloadProgress" if event["state"] != "inProgress":
                self._downloads.discard(event["guid"])
            case _ if ours:
                self._follow_navigation(method, event)

    def _follow_navigation(self, method: str, event: Message) -> None:
        match method:
            case "Page.frameRequestedNavigation" if event["disposition"] == "currentTab":
                self._navigating = True
            case "Page.frameNavigated":
                self._url = event["frame"].get("unreachableUrl") or event["frame"]["url"] + event["frame"].get(
                    "urlFragment", ""
                )
                self._committed.add(event["frame"]["loaderId"])
                self._reached, self._navigating, self._answered = set(), False, True
            case "Page.navigatedWithinDocument":
                self._url, self._navigating = event["url"], False
            case "Page.frameStoppedLoading" | "Page.downloadWillBegin":
                self._navigating = False
            case "Page.lifecycleEvent":
                self._reached.add(event["name"])
            case "Network.responseReceived" if event["type"] == "Document":
                self._response = event["response"]

    def allow(self, seconds: float) -> None:
        self._browser.deadline = time.monotonic() + seconds

    def perform(self, step: Message) -> Any:
        self.allow(step["timeoutMs"] / 1000)
        self._response, self._answered, self._inner_frame = {}, False, None
        self._frame_path = _as_list(step.get("frame") or [])
        try:
            return getattr(self, f"_{step['type']}")(step)
        except TimedOut as error:
            cause = "interrupted" if self._browser.is_interrupted else f"timed out after {step['timeoutMs']} ms"
            raise StepError(f"{cause}: {error}") from None

    def revive(self) -> None:
        """After a step has failed: stops a navigation that hangs, and a script that has kept the page busy."""
        self._browser.send("Page.stopLoading", self._session)
        self.allow(_RESPONSIVE_SECONDS)
        try:
            with contextlib.suppress(ProtocolError):
                self._call("Runtime.evaluate", expression="0")
        except TimedOut:
            self._browser.send("Runtime.terminateExecution", self._session)

    def finish_downloads(self) -> None:
        self.allow(_DOWNLOAD_SECONDS)
        self._browser.wait(lambda: not self._downloads, "a download")

    def _run(self, expression: str, by_value: bool = True) -> Message:
        """In the frame that this step has entered, if any."""
        if self._inner_frame and self._inner_frame not in self._contexts:
            raise ProtocolError("the frame has no document")
        where = {"contextId": self._contexts[self._inner_frame]} if self._inner_frame else {}
        answer = self._call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=by_value, **where
        )
        if details := answer.get("exceptionDetails"):
            thrown = details.get("exception", {})
            raise StepError(
                str(thrown.get("description") or thrown.get("value") or details["text"]).split("\n    at")[0]
            )
        return dict(answer["result"])

    def _element(self, selector: str, purpose: str, wanted: object = None) -> Any:
        """Waits until the element is ready for `purpose`, across navigations of the page and of its frames."""
        state = {"waiting": "the page did not answer"}
        with contextlib.suppress(TimedOut):
            while self._browser.has_time():
                with contextlib.suppress(ProtocolError):
                    state = self._enter_frames() or self._look(selector, purpose, wanted)
                    if "waiting" not in state:
                        return state.get("value")
                self._browser.pause(_POLL_SECONDS)
        raise TimedOut(f"waiting for {selector!r}, but {state['waiting']}")

    def _look(self, selector: str, purpose: str, wanted: object = None) -> Message:
        return dict(self._run(f"({_ELEMENT})(...{json.dumps([selector, purpose, wanted])})")["value"])

    def _enter_frames(self) -> Message | None:
        """Returns what it is still waiting for, if it cannot."""
        self._inner_frame = None
        for selector in self._frame_path:
            if "waiting" in (state := self._look(selector, "frame")):
                return {"waiting": f"for its frame {selector!r} {state['waiting']}"}
            self._frame_element = self._run(_FOUND, by_value=False)["objectId"]
            if not (frame := self._call("DOM.describeNode", objectId=self._frame_element)["node"].get("frameId")):
                return {"waiting": f"its frame {selector!r} is empty"}
            self._inner_frame = frame
        return None

    def _await_frame(self) -> None:
        """For a step that looks for no element of its own."""
        if self._frame_path:
            self._element(":root", "text")

    def _point(self, selector: str, purpose: str) -> Message:
        """Moves the mouse to the middle of the element."""
        point = dict(self._element(selector, purpose))
        if self._inner_frame:
            left, top, *_ = self._call("DOM.getBoxModel", objectId=self._frame_element)["model"]["content"]
            point = {"x": point["x"] + left, "y": point["y"] + top}
        self._call("Input.dispatchMouseEvent", type="mouseMoved", **point)
        return point

    def _settle(self) -> Message:
        """If the input has started a navigation or a download, waits for the new page or for the download to begin."""
        with contextlib.suppress(ProtocolError):
            # This also lets one task pass, since a form is submitted in a task of its own.
            if self._run(_FOLLOWED_A_DOWNLOAD_LINK).get("value"):
                self._wait_for_answer()
        self._browser.wait(lambda: not self._navigating, "the navigation that it started")
        # A navigation that turns into a download is reported as ended before the download is reported as begun.
        if self._response and self._response["status"] not in _WITHOUT_CONTENT:
            self._wait_for_answer()
        return {"url": self._url}

    def _wait_for_answer(self) -> None:
        self._browser.wait(lambda: self._answered, "the page or the download that it asked for")

    def _goto(self, step: Message) -> Message:
        answer = self._call("Page.navigate", url=step["url"])
        if answer.get("isDownload"):
            self._wait_for_answer()
            return {"url": step["url"], "status": None, "title": None}
        if error := answer.get("errorText"):
            hint = "; the result's egress.refused says why" if "TUNNEL" in error else ""
            if error != "net::ERR_HTTP_RESPONSE_CODE_FAILURE":
                raise StepError(f"{error} at {step['url']}{hint}")
        if loader := answer.get("loaderId"):
            event = _LIFECYCLE[step["waitUntil"]]
            self._browser.wait(lambda: loader in self._committed and event in self._reached, f"the {event} event")
        headers = {name.lower(): value for name, value in self._response.get("headers", {}).items()}
        if refusal := headers.get("x-humanwork-refused"):
            raise StepError(f"the egress proxy refused {self._url}: {refusal}")
        return {"url": self._url, "status": self._response.get("status"), "title": self._element(":root", "title")}

    def _click(self, step: Message) -> Message:
        point = self._point(step["selector"], "click")
        for kind in ("mousePressed", "mouseReleased"):
            self._call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)
        return self._settle()

    def _hover(self, step: Message) -> None:
        self._point(step["selector"], "hover")

    def _select(self, step: Message) -> Any:
        chosen = self._element(step["selector"], "select", _as_list(step["value"]))
        self._settle()
        return chosen

    def _upload(self, step: Message) -> None:
        """What the browser or a program has left comes before the run's file of the same name."""
        paths = []
        for name in step["paths"]:
            if not (found := [top / name for top in (self._output, self._files) if (top / name).is_file()]):
                raise StepError(f"the run has no file {name!r}")
            paths.append(str(found[0]))
        self._element(step["selector"], "upload", len(paths))
        self._call("DOM.setFileInputFiles", objectId=self._run(_FOUND, by_value=False)["objectId"], files=paths)
        self._settle()

    def _outline(self, _: Message) -> str:
        self._element(":root", "text")
        return outline(self._call("Accessibility.getFullAXTree", frameId=self._inner_frame or self._frame)["nodes"])

    def _console(self, _: Message) -> Message:
        self._run("new Promise((resolve) => setTimeout(resolve))")  # so that what is due has been logged
        return self.console.take()

    def _fill(self, step: Message) -> None:
        if self._element(step["selector"], "fill"):
            self._run(f"({_SET_VALUE})({json.dumps(step['value'])})")
        elif step["value"]:
            self._call("Input.insertText", text=step["value"])
        else:
            self._press({"key": "Delete", "selector": None})

    def _press(self, step: Message) -> Message:
        events = keys.events(step["key"])
        if step["selector"]:
            self._element(step["selector"], "focus")
        for event in events:
            self._call("Input.dispatchKeyEvent", **event)
        return self._settle()

    def _wait_for(self, step: Message) -> None:
        self._element(step["selector"], step["state"])

    def _read_text(self, step: Message) -> Any:
        return self._element(step["selector"], "text")

    def _evaluate(self, step: Message) -> Any:
        """As in Playwright, a function is called and a promise is awaited."""
        self._await_frame()
        source = f"({_AS_JSON})((0, eval)({json.dumps(step['expression'])}))"
        return json.loads(self._run(source).get("value", "null"), parse_int=_exact)

    def _screenshot(self, step: Message) -> Message:
        options: Message = {"format": "jpeg" if step["path"].lower().endswith((".jpg", ".jpeg")) else "png"}
        if step["fullPage"]:
            size = self._call("Page.getLayoutMetrics")["cssContentSize"]
            options |= {"clip": size | {"scale": 1}, "captureBeyondViewport": True}
        return self._save(step["path"], self._call("Page.captureScreenshot", **options))

    def _pdf(self, step: Message) -> Message:
        return self._save(step["path"], self._call("Page.printToPDF", printBackground=True))

    def _save(self, name: str, answer: Message) -> Message:
        path = self._output / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return {"path": name, "sizeBytes": path.write_bytes(base64.b64decode(answer["data"]))}


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _exact(digits: str) -> int | float:
    """JavaScript has only floats, and a result can hold no integer from 2^53 up."""
    return int(digits) if abs(int(digits)) < 2**53 else float(digits)
