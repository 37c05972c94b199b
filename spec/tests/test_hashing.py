"""The canonical form, which every hash and signature rests on."""

import pytest
import rfc8785
from hypothesis import example, given
from hypothesis import strategies as st

from hw_spec.hashing import canonical

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(JSON)
@example({"\U0001f600": 1, "\ufb33": 2})
@example([2**53, 1.0])
@example("\x00\x7f\u2028\ud800")
def test_the_fast_path_gives_what_the_library_gives(value):
    try:
        expected = rfc8785.dumps(value)
    except ValueError:
        with pytest.raises(ValueError):  # noqa: PT011 - the two paths word it differently
            canonical(value)
    else:
        assert canonical(value) == expected
