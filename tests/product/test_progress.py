"""Progress goes to standard error: as a bar in a terminal, and as at most ten lines elsewhere."""

import sys

from ketlearn.progress import show_progress, show_progress_if_interactive


def test_redirected_progress_logs_each_tenth_with_the_remaining_time(capsys):
    assert list(show_progress(range(100), "Fitting")) == list(range(100))
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 10)
    assert err.splitlines()[-1].startswith("Fitting: 91 of 100, about ")


def test_default_progress_is_silent_when_redirected(capsys):
    assert list(show_progress_if_interactive(range(3), "Fitting")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_terminal_progress_draws_a_bar_and_leaves_standard_output_alone(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for step in show_progress_if_interactive(range(2), "Fitting [bold]"):
        print(step)
    out, err = capsys.readouterr()
    assert out == "0\n1\n"
    assert "Fitting [bold]" in err
    assert "2/2" in err
