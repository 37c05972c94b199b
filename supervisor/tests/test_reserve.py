import os

from hw_supervisor.host.reserve import Reserve


def test_a_reserve_does_not_look_low_while_it_is_refilled(tmp_path, monkeypatch):
    """A closing that finds it low forgets the results of closed runs."""
    reserve = Reserve(tmp_path / "reserve")
    assert reserve.is_low
    reserve.refill()
    (tmp_path / "reserve" / "1").unlink()
    seen, allocate = [], os.posix_fallocate
    monkeypatch.setattr(os, "posix_fallocate", lambda *args: (seen.append(reserve.is_low), allocate(*args)))
    reserve.refill()
    assert seen == [False]
