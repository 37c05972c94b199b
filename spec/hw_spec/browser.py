"""`browser_action`: a list of typed steps, and what each of them gave."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, JsonValue

from hw_spec.errors import refuse
from hw_spec.names import RelativePath
from hw_spec.text import suggest
from hw_spec.wire import ExtendedModel, WireModel

Selector = Annotated[str, Field(min_length=1, max_length=4096)]
Text = Annotated[str, Field(max_length=1 << 20)]


def _check_url(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("use a full URL that begins with http:// or https://")
    return url


class Step(WireModel):
    type: str
    timeout_ms: int = Field(default=10_000, ge=10, le=600_000)


class Goto(Step):
    url: Annotated[str, Field(max_length=16384), AfterValidator(_check_url)]
    wait_until: Literal["domcontentloaded", "load", "networkidle"] = "load"


class FrameStep(Step, ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = ("frame",)

    #: The selector of the iframe that it acts in, or those of several that lie inside each other.
    frame: Selector | Annotated[list[Selector], Field(min_length=1, max_length=8)] | None = None


class Click(FrameStep):
    selector: Selector


class Fill(FrameStep):
    selector: Selector
    value: Text


class Press(FrameStep):
    key: Annotated[str, Field(min_length=1, max_length=64)]
    selector: Selector | None = None


class WaitFor(FrameStep):
    selector: Selector
    state: Literal["attached", "detached", "visible", "hidden"] = "visible"


class ReadText(FrameStep):
    selector: Selector = "body"


class Evaluate(FrameStep):
    expression: Text


class Hover(FrameStep):
    selector: Selector


class Select(FrameStep):
    selector: Selector
    #: The value or the label of an option, or those of several.
    value: Selector | Annotated[list[Selector], Field(max_length=1000)]


class Upload(FrameStep):
    selector: Selector
    paths: Annotated[list[RelativePath], Field(max_length=100)]


class Outline(FrameStep):
    """The page as a screen reader would have it: a line for each heading, link, control and text."""


class Console(Step):
    """The console's messages and the page's uncaught errors, since they were last asked for."""


class Screenshot(Step):
    path: RelativePath
    full_page: bool = False


class Pdf(Step):
    path: RelativePath


STEPS: dict[str, type[Step]] = {
    "goto": Goto,
    "click": Click,
    "fill": Fill,
    "press": Press,
    "wait_for": WaitFor,
    "read_text": ReadText,
    "evaluate": Evaluate,
    "screenshot": Screenshot,
    "pdf": Pdf,
    "hover": Hover,
    "select": Select,
    "upload": Upload,
    "outline": Outline,
    "console": Console,
}


def _with_defaults(step: dict[str, Any]) -> dict[str, Any]:
    kind = step.get("type")
    if not isinstance(kind, str) or kind not in STEPS:
        raise refuse("type", f"is not a type of step; {suggest(kind if isinstance(kind, str) else '', STEPS)}")
    return STEPS[kind].from_wire(step).to_wire()


class Viewport(WireModel):
    width: int = Field(default=1280, ge=100, le=4096)
    height: int = Field(default=720, ge=100, le=4096)


class BrowserAction(WireModel):
    steps: list[Annotated[dict[str, Any], AfterValidator(_with_defaults)]] = Field(min_length=1, max_length=200)
    keep_cookies: bool = False
    viewport: Viewport = Field(default_factory=Viewport)


class StepOutcome(WireModel):
    status: Literal["ok", "error", "skipped"]
    value: JsonValue = None
    error: Annotated[str, Field(max_length=2000)] | None = None
