import io
import pickle
import sys

import pytest

from corral.training.progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "enabled"), [(Terminal, True), (Terminal, False), (io.StringIO, True)])
def test_only_the_outermost_bar_is_shown_and_only_on_a_terminal(monkeypatch, capsys, stream, enabled):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", errors := stream())
    with progress_bar("Outer", enabled=enabled) as bar, progress_bar("Inner") as inner:
        bar.update(0.5, note="[bold]loss")
        inner.advance()
        pickle.loads(pickle.dumps(bar)).advance()
        print("a result")
    shown = errors.getvalue()
    if stream is Terminal and enabled:
        assert all(text in shown for text in ("Outer", "50%", "[bold]loss"))
        assert "Inner" not in shown
    else:
        assert not shown
    assert capsys.readouterr().out == "a result\n"
