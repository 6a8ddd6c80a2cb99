import pytest

from tests.render import checkpoints, conformance
from tests.support.paths import TEMPLATES
from turnbridge.render.profile import shipped_profiles


@pytest.mark.parametrize("name", conformance.names())
def test_template_is_bridged_exactly_or_rightly_refused(name):
    """The conversations assert as they are played, and the results must be those that the docs give."""
    cells = " | ".join(list(conformance.row(name).values())[1:])
    rows = [line[2:-2].partition(" | ") for line in conformance.DOC.read_text().splitlines()]
    assert [rest for names, _, rest in rows if name in names.split(", ")] == [cells]


def test_the_suite_has_every_public_template():
    assert len(checkpoints.template_names()) == 118
    for name in checkpoints.template_names():
        assert conformance.public(name).chat_template == (TEMPLATES / f"{name}.jinja").read_text()


def test_every_shipped_reply_format_is_proven_on_a_template():
    rows = [conformance.row(name) for name in conformance.names()]
    for column, field in (("tools", "tool_calls"), ("reasoning", "reasoning_content")):
        proven = {name for row in rows if "proven" in row[column] for name in row["profiles"].split(", ")}
        shipped = {name for name, p in shipped_profiles().items() if field in p.response_template.get("fields", {})}
        # granite 3's template prints no calls: test_replies.py has its format.
        assert shipped - proven <= {"granite"}


@pytest.mark.parametrize("name", conformance.names())
def test_no_two_profiles_claim_the_same_field(name):
    profiles = shipped_profiles()
    chosen = [profiles[each] for each in conformance.row(name)["profiles"].split(", ") if each]
    fields = [field for profile in chosen for field in profile.response_template.get("fields", {})]
    assert len(fields) == len(set(fields))


def test_the_table_in_the_docs_is_current():
    """If not, run `python -m tests.render.conformance`."""
    assert conformance.TABLE.search(conformance.DOC.read_text())[0] == conformance.table()
