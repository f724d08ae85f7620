from outlast.worker.output import LONGEST_LINE_BYTES, Lines


def test_lines_are_whole_however_the_bytes_arrive():
    lines = Lines()
    data = "one\r\ntwö\n\nlast".encode() + b"\xff"
    assert [line for byte in data for line in lines.feed(bytes([byte]))] == ["one", "twö", ""]
    assert lines.flush() == ["last\ufffd"]


def test_a_progress_bar_leaves_its_last_state():
    lines = Lines()
    assert [line for done in range(1000) for line in lines.feed(b"\r%d/999" % done)] == []
    assert lines.feed(b"\n") == ["999/999"]


def test_a_line_without_end_is_cut_and_not_lost():
    lines = Lines()
    pieces = [line for _ in range(100) for line in lines.feed(b"x" * 10_000)] + lines.flush()
    assert sum(map(len, pieces)) == 1_000_000
    assert max(map(len, pieces)) < 2 * LONGEST_LINE_BYTES
