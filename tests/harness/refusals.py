"""Checks how a command refuses bad input."""


def assert_refused(result, *words):
    """Assert exit status 2, no output, and one line on stderr that has all the words."""
    assert result.returncode == 2
    assert result.stdout == ""
    (message,) = result.stderr.splitlines()
    assert all(word in message for word in words), message
