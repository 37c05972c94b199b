"""What each tool takes. A model reads the docstrings and the descriptions."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema

from hw_spec.browser import STEPS
from hw_spec.names import check_relative_path
from hw_spec.tree import FOLDER_PATH


def _in_folder(path: str) -> str:
    """Takes the spellings that a model uses for a path in the folder. "." is the top."""
    if f"{path}/".startswith(f"{FOLDER_PATH}/"):
        path = path.removeprefix(FOLDER_PATH)
    elif path.startswith("/"):
        raise ValueError(f"is outside the sandbox's folder, {FOLDER_PATH}; give a relative path such as 'src/a.py'")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return check_relative_path("/".join(parts)) if parts else "."


FolderPath = Annotated[str, Field(max_length=4096), AfterValidator(_in_folder)]
Content = Annotated[str, Field(max_length=4_000_000)]
#: These go in one request, whatever their characters are.
Stdin = Annotated[str, Field(max_length=1_000_000)]
Excerpt = Annotated[str, Field(max_length=400_000)]
Seconds = Annotated[float, Field(ge=0.01, le=86_400)]
Timeout = Annotated[Seconds | None, WithJsonSchema({"type": "number"}), Field(description="Usually 120 by default.")]
#: A string gets as far as the gate, which records it and says what to send instead.
Argv = Annotated[list[str] | str, WithJsonSchema({"type": "array", "items": {"type": "string"}, "minItems": 1})]
_STRING = {"type": "string"}
_STEP = {
    "type": "object",
    "properties": {
        "type": {"type": "string", "enum": list(STEPS)},
        **dict.fromkeys(("url", "selector", "value", "key", "state", "expression", "path", "frame"), _STRING),
        "paths": {"type": "array", "items": _STRING},
        "fullPage": {"type": "boolean"},
        "timeoutMs": {"type": "integer"},
    },
    "required": ["type"],
}


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RunProgram(Arguments):
    """Run a program in the sandbox, and get its exit code, its output and the files that it changed.
    There is no shell, so no pipes, redirections or wildcards: use run_python for those.
    What the program has started ends with it, so start a server with background=true."""

    argv: Argv = Field(description='The program and its arguments, as in ["python3", "-m", "unittest"].')
    stdin: Stdin = ""
    cwd: FolderPath = "."
    env: dict[str, str] = Field(default_factory=dict, description="Only names that the runtime allows, such as CI.")
    timeout_seconds: Timeout = None
    background: bool = Field(default=False, description="Leave it running, and get a number for check_program.")


class CheckProgram(Arguments):
    """Get what a background program has printed since you last asked, wait for its end, or stop it."""

    process: int = Field(description="The number that run_program gave.")
    wait_seconds: Annotated[float, Field(ge=0, le=86_400)] = 0
    stop: bool = False


class RunPython(Arguments):
    """Run Python as a notebook's cell: variables and imports stay between calls, and the last expression is shown.
    Matplotlib figures come back as images. There are no %magics or !commands."""

    code: str
    timeout_seconds: Timeout = None


class ReadFile(Arguments):
    """Read a text file, or a part of a long one. A .png or .jpg file comes back as an image."""

    path: FolderPath
    start_line: int = Field(default=1, ge=1)
    max_lines: int = Field(default=400, ge=1)
    start_column: int = Field(default=1, ge=1, description="Only to go on in a line that was too long.")


class WriteFile(Arguments):
    """Create a file, with its folders, or replace all of it with exactly this text. To change one, use edit_file."""

    path: FolderPath
    content: Content


class EditFile(Arguments):
    """Replace exact text in a file. The rest stays as it is, as do the file's encoding and its line ends."""

    path: FolderPath
    old_text: Excerpt = Field(min_length=1, description="It must be in the file once, unless replace_all is set.")
    new_text: Excerpt
    replace_all: bool = False


class ListFiles(Arguments):
    """List a folder, level by level, with each file's size in bytes.
    It enters .git, node_modules, venv and the like only if path names them."""

    path: FolderPath = "."
    depth: int = Field(default=2, ge=1, le=128)
    skip: int = Field(default=0, ge=0, le=10**9, description="How many entries to pass over, to get the next page.")


class Browse(Arguments):
    """Use a headless browser, whose page stays between calls. It reaches your background servers on 127.0.0.1.
    With only url, it opens that and returns an outline of the page. Steps, each an object with a type:
    goto(url), click(selector), fill(selector, value), select(selector, value), press(key, selector?),
    hover(selector), upload(selector, paths), wait_for(selector, state?), read_text(selector?), outline,
    evaluate(expression), screenshot(path?, fullPage?), pdf(path). A screenshot comes back as an image.
    A selector is CSS, XPath, or text=Sign in."""

    url: str = Field(default="", description="An http or https address to open before the steps.")
    steps: list[Annotated[dict[str, Any], WithJsonSchema(_STEP)]] = Field(default_factory=list)
    timeout_seconds: Timeout = None
