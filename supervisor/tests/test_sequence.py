"""The time and the number that each result signs."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from hw_client.run import Run
from hw_spec.errors import InputError
from hw_supervisor.host import sequence
from hw_supervisor.host.sequence import Sequence


def test_each_result_has_its_own_number_and_the_time_at_which_it_ended(run):
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    results = [run.exec(["true"]), run.exec(["true"], runtime="no-such-runtime"), run.exec(["false"])]
    times = [before, *(datetime.fromisoformat(each.finished_at) for each in results), datetime.now(UTC)]
    assert times == sorted(times)
    assert results[0].sequence < results[1].sequence < results[2].sequence < 2**53


def test_a_result_that_is_sent_again_is_the_same_result(run):
    prepared = run.prepare("exec_argv", {"argv": ["true"]})
    first, again = run.send(prepared), run.send(prepared)
    assert (first.sequence, first.finished_at) == (again.sequence, again.finished_at)


def test_a_crash_does_not_lower_it_though_the_clock_has_gone_back(own_stack):
    stack = own_stack(poolSize=0)
    stack.connect()
    numbers = []
    for ahead in (True, False):
        stack.processes["supervisor"].kill()
        stack.processes["supervisor"].wait()
        if ahead:
            (stack.root / "sequence").write_text(f'{{"sequenceVersion":1,"end":{2 * time.time_ns() // 1000}}}')
        stack.start("supervisor")
        numbers.append(Run(stack.connect(), "o").exec(["true"]).sequence)
    assert 1.5 * time.time_ns() // 1000 < numbers[0] < numbers[1]


def test_numbers_are_reserved_before_they_are_used(tmp_path, monkeypatch):
    monkeypatch.setattr(sequence, "_BLOCK", 7)
    monkeypatch.setattr(time, "time_ns", lambda: 1000)
    taken = []
    for count in (0, 1, 7, 8, 30):
        numbers = Sequence(tmp_path / "sequence")
        with ThreadPoolExecutor(4) as pool:
            taken += sorted(number for number, _ in pool.map(Sequence.take, [numbers] * count))
    assert taken == sorted(set(taken))


def test_a_key_that_moves_to_a_new_root_goes_on_from_the_clock(tmp_path):
    assert Sequence(tmp_path / "old").take()[0] < Sequence(tmp_path / "new").take()[0]


@pytest.mark.parametrize("text", ['{"sequenceVersion":1,"end":', '{"sequenceVersion":2,"end":5}'])
def test_a_file_that_cannot_be_read_is_refused_and_kept(tmp_path, text):
    (path := tmp_path / "sequence").write_text(text)
    with pytest.raises(InputError, match="check that the clock is right"):
        Sequence(path)
    assert path.read_text() == text
