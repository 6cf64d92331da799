"""Corrupt a few tokens of a small file, to test the readers of graphs and markets."""

import re
import tracemalloc
import warnings

from hypothesis import strategies as st

from ketlearn import ResourceError

_TOKENS = st.one_of(
    st.sampled_from(["", "0", "-1", "1e300", "1e-300", "1e999", "nan", "9" * 400, "4000000000", "\n", ",", ";", '"']),
    st.integers(-3, 10**20).map(str),
    st.text(max_size=3),
)


@st.composite
def corrupt_text(draw, text):
    tokens = re.split(r"([\s,])", text)
    for index, token in draw(st.lists(st.tuples(st.integers(0, len(tokens) - 1), _TOKENS), min_size=1, max_size=3)):
        tokens[index] = token
    return "".join(tokens)


def read_unless_rejected(read, path):
    """Return `read(path)`, or None if it raises an error that locates the cause. Assert that it uses little memory."""
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            return read(path)
    except (ValueError, ResourceError) as error:
        # The message must name a file, line or column.
        if not re.search(rf"{re.escape(str(path))}|[Ll]ine \d|[Cc]olumn '", str(error)):
            raise
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20e6
