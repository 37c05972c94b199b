"""The table of operations. A manifest's entry names one of these rows as its handler.

The steps know only `base.Kind`, so a new kind of operation is one module here and one row below. A run with a lasting
folder has a table of its own, whose modules are in `folder/`.
"""

from typing import Any

from hw_supervisor.operation.kinds.artifact_download import ArtifactDownloadKind
from hw_supervisor.operation.kinds.artifact_list import ArtifactListKind
from hw_supervisor.operation.kinds.artifact_read import ArtifactReadKind
from hw_supervisor.operation.kinds.artifact_upload import ArtifactUploadKind
from hw_supervisor.operation.kinds.artifact_write import ArtifactWriteKind
from hw_supervisor.operation.kinds.base import Kind
from hw_supervisor.operation.kinds.browser_action import BrowserActionKind
from hw_supervisor.operation.kinds.exec_argv import ExecArgvKind
from hw_supervisor.operation.kinds.folder import archives, files, programs
from hw_supervisor.operation.kinds.run_close import RunCloseKind
from hw_supervisor.operation.kinds.session import FolderSessionKind, SessionKind

KINDS: dict[str, type[Kind[Any]]] = {
    "artifact_download": ArtifactDownloadKind,
    "artifact_list": ArtifactListKind,
    "artifact_read": ArtifactReadKind,
    "artifact_upload": ArtifactUploadKind,
    "artifact_write": ArtifactWriteKind,
    "browser_action": BrowserActionKind,
    "exec_argv": ExecArgvKind,
    "run_close": RunCloseKind,
    "session": SessionKind,
}

FOLDER_KINDS: dict[str, type[Kind[Any]]] = {
    "artifact_download": files.DownloadKind,
    "artifact_list": files.ListKind,
    "artifact_read": files.ReadKind,
    "artifact_upload": files.UploadKind,
    "artifact_write": files.WriteKind,
    "browser_action": programs.BrowseKind,
    "exec_argv": programs.ExecKind,
    "folder_export": archives.ExportKind,
    "folder_import": archives.ImportKind,
    "folder_move": files.MoveKind,
    "folder_remove": files.RemoveKind,
    "run_close": RunCloseKind,
    "session": FolderSessionKind,
}
