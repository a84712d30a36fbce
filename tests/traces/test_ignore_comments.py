"""Parsing of `# tracerec: ignore` comments."""

from tracerec.traces import ignore_comments


def test_what_counts_as_a_comment():
    source = """\
# tracerec: ignore[alone]
text = "# tracerec: ignore[quoted]"
for x in (  # noqa  # tracerec: ignore[head]
    y
):
    f(x)  # tracerec: ignored
    g(x)  # tracerec: ignore[unclosed
"""
    found = ignore_comments.ignore_comments(source.splitlines(keepends=True))
    assert found == dict.fromkeys([3, 4, 5], "# tracerec: ignore[head]")
    assert ignore_comments.split(source.splitlines()[1])[1] == ""
