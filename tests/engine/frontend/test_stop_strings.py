from hypothesis import given, settings
from hypothesis import strategies as st

from nibble.engine.frontend.text.stop_strings import StopStrings

WORDS = st.text("ab\n", min_size=1, max_size=4)


def cut_at_first_stop(text, stops, include):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


@settings(max_examples=400)
@given(st.lists(WORDS, max_size=8), st.lists(WORDS, min_size=1, max_size=3), st.booleans())
def test_any_split_stops_where_the_whole_text_does(pieces, stops, include):
    scanner, sent = StopStrings(stops, include), ""
    for piece in pieces:
        sent += scanner.feed(piece)
        if scanner.matched:
            break
    whole = cut_at_first_stop("".join(pieces), stops, include)
    assert (sent + scanner.flush(), scanner.matched) == whole


def test_only_what_may_become_a_stop_is_held_back():
    scanner = StopStrings(["\n\nUser:"], include=False)
    assert [scanner.feed(piece) for piece in ("a\n", "b\n\nUs", "ed")] == ["a", "\nb", "\n\nUsed"]
