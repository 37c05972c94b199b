"""A result that is written in pieces is the same JSON as one that is written whole."""

import base64
import codecs
import json
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hw_spec.hashing import canonical
from hw_spec.limits import MIB
from hw_supervisor.linux.spool import PIECE_BYTES, Spool
from hw_supervisor.operation import streamed
from hw_supervisor.store.index import EMPTY_FOLDER, Stored

TURN = threading.Lock()
AWKWARD = [b"\0", b'"', b"\\", b"\n", b"\x7f", "é".encode(), "\u2028".encode(), "😀".encode(), b"\xf0\x9f", b"\xff"]


@pytest.fixture(scope="module")
def spool_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spools")

    def make(*chunks):
        spool = Spool(folder)
        for chunk in chunks:
            spool.append(chunk)
        return spool

    return make


def assert_written_as(fields, expected):
    size, pieces = streamed.document(fields, TURN)
    whole = b"".join(pieces())
    assert (json.loads(whole), len(whole), b"\n" in whole) == (expected, size, False)
    for name, value in fields.items():
        assert b"".join(streamed.canonical(value, TURN)) == canonical(expected[name])


@given(
    st.sampled_from([0, PIECE_BYTES, 3 * PIECE_BYTES]),
    st.integers(0, 6),
    st.lists(st.sampled_from(AWKWARD), max_size=6),
    st.booleans(),
)
def test_output_is_the_same_wherever_a_piece_ends(spool_of, boundary, before, awkward, is_cut):
    chunks = [b"x" * max(0, boundary - before), *awkward]
    data = b"".join(chunks)
    try:
        expected = {"text": codecs.utf_8_decode(data, "strict", not is_cut)[0], "exact": None}
    except UnicodeDecodeError:
        expected = {"text": data.decode(errors="replace"), "exact": base64.b64encode(data).decode()}
    text, exact = streamed.text_and_base64(spool_of(*chunks), is_cut, TURN)
    assert_written_as({"text": text, "exact": exact}, expected)


@pytest.mark.parametrize("count", [0, 64, 65, 128, 200])
def test_a_list_of_files_inside_a_payload(count):
    files = {f'é"{n:03}': Stored("b", n, "sha256:0", False) for n in reversed(range(count))} | {"d/": EMPTY_FOLDER}
    rows = [{"path": f'é"{n:03}', "sha256": "sha256:0", "sizeBytes": n} for n in range(count)]
    payload = streamed.mapping({"more": False, "files": streamed.file_list(files)})
    assert_written_as({"payload": payload}, {"payload": {"files": rows, "more": False}})


def test_the_largest_output_is_never_in_memory(spool_of):
    tracemalloc.start()
    try:
        spool = spool_of(b"\xff", *[bytes(PIECE_BYTES)] * (8 * MIB // PIECE_BYTES))
        text, exact = streamed.text_and_base64(spool, False, TURN)
        size, _ = streamed.document({"stdout": text, "stdoutBase64": exact}, TURN)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size > 58 * MIB
    assert peak < MIB
