"""Orders of DevTools events that a real Chromium gives only now and then, played back to the adapter."""

import pytest

from hw_guest.browser.devtools import Browser
from hw_guest.browser.steps import Page

RESPONSE = {"frameId": "main", "type": "Document", "response": {"status": 200}}
ANSWERS = {
    "Target.createTarget": {"targetId": "main"},
    "Target.attachToTarget": {"sessionId": "session"},
    "Runtime.evaluate": {"result": {"value": False}},
    "Page.navigate": {"isDownload": True},
}


class LateDownload(Browser):
    """Says that a download has begun only after the navigation to it has ended, and only to someone who waits."""

    def __init__(self):
        self.unsaid = [("Browser.downloadWillBegin", {"guid": "file"})]

    def send(self, *_, **__):
        pass

    def call(self, method, *_, **__):
        if method == "Input.dispatchKeyEvent":
            self.on_event("Network.responseReceived", RESPONSE)
            self.on_event("Page.frameStoppedLoading", {"frameId": "main"})
        return ANSWERS.get(method, {})

    def _receive(self, deadline):
        self.on_event(*self.unsaid.pop())
        return {}


@pytest.mark.parametrize(
    "step", [{"type": "goto", "url": "http://site.test/file"}, {"type": "press", "key": "Enter", "selector": None}]
)
def test_a_step_that_turns_into_a_download_lasts_until_that_has_begun(step, tmp_path):
    Page(browser := LateDownload(), {}, tmp_path, tmp_path).perform(step | {"timeoutMs": 1000})
    assert browser.unsaid == []
