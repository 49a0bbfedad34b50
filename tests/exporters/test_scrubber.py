"""A long text takes shortcuts, and must lose all that a short one does."""

from base64 import b64encode, encodebytes

import pytest

from flowtape._exporters.share.labelled import secrets_in_value
from flowtape._exporters.share.scrubber import Scrubber

FILLER = "Ordinary words, fooBar and under_score.\n" * 20
SECRET = "longsecretvalue0123456789"


@pytest.mark.parametrize(
    "private",
    [
        SECRET,
        SECRET[:18],
        "ghp_" + "x" * 24,
        "https://host/?api_key=abcdefgh12",
        "/srv/me/notes",
        r"C:\Users\Jo Doe\notes",
        "ann@example.com",
        "ANN\nLEE",
        "\u0130LKAY",
        "张伟明",
        "Signed-off-by: Jo Doe <",
        "ann%40example.com",
        "x=" + b64encode(b64encode(SECRET.encode())).decode(),
        # The secret lies across the end of the first line.
        encodebytes(b". " * 24 + SECRET.encode()).decode(),
    ],
)
def test_a_long_text_is_scrubbed_as_its_parts_are(private):
    scrubber = Scrubber([SECRET], ["/srv/me"], ["ann.lee", "ilkay", "张伟明"])
    assert (alone := scrubber.text(private)) != private
    for _ in range(2):
        assert scrubber.text(f"{FILLER}{private} {FILLER}") == f"{FILLER}{alone} {FILLER}"


def test_a_home_folder_may_end_a_line():
    assert Scrubber([], [], []).text("C:\\Users\\Jo Doe\\\nnext") == "~\\\nnext"


def test_a_label_counts_in_any_case_on_any_line():
    text = f"{FILLER}\u0130\nPA\u017f\u017fWORD=hunter2x9\n{FILLER}<token>zz99yy88</token>"
    assert set(secrets_in_value(text)) == {"hunter2x9", "zz99yy88"}
