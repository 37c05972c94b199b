"""Folders as plain tar archives. It runs inside the sandbox for a lasting folder, and in the client for a local one."""


class Refused(Exception):
    """Says in one sentence what is wrong. Nothing has been changed."""


class NoRoom(Refused):
    pass


class TooMany(Refused):
    pass


class NotAFolder(Refused):
    pass


class Unreadable(Refused):
    pass


def shown(path: str) -> str:
    return ascii(path[:200])
