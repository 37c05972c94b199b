"""The conditions by which rows are chosen."""

from datetime import datetime

import sqlalchemy as sa

from hw_spec.errors import refuse


def filters(table: sa.Table, **wanted: str | int | None) -> list[sa.ColumnElement[bool]]:
    """Returns the conditions that each column that is given a value has it."""
    given = {name: value for name, value in wanted.items() if value is not None}
    if any(isinstance(value, str) and not (value.isascii() and value.isprintable()) for value in given.values()):
        return [sa.false()]  # no id is like that, and a driver may refuse to ask
    return [table.c[name] == value for name, value in given.items()]


def period(column: sa.Column[datetime], since: datetime | None, until: datetime | None) -> list[sa.ColumnElement[bool]]:
    """Returns the conditions that a time is `since` or later, and before `until`."""
    conditions = []
    if since:
        conditions.append(column >= checked_time("since", since))
    if until:
        conditions.append(column < checked_time("until", until))
    if since and until and since > until:
        raise refuse("since", "is later than until, so no row can match; swap them")
    return conditions


def checked_time(name: str, moment: datetime) -> datetime:
    if moment.utcoffset() is None:
        raise refuse(name, "has no time zone; give it one, as in datetime.now(UTC)")
    if not 1970 <= moment.year <= 9998:
        raise refuse(name, "is out of range; name a year from 1970 to 9998")
    return moment
