"""The mirror with a later release's ledger, and a mirror that the first release made."""

import pytest

from ledger.errors import BadInput
from projections.mirror.push import set_up
from tests import later_release
from tests.postgres import ADMIN
from tests.support import ROOT, term_mcp


@pytest.mark.parametrize("with_private", [False, True])
def test_a_later_releases_ledger_is_pushed_verified_and_replayed(mirror, home, with_private):
    plans = later_release.write(home)
    mirror.push(with_private=with_private)
    (report,) = mirror.reports()
    assert report.ok, report.error
    replayed = term_mcp("fleet", "replay", mirror.url("auditor"), "--json")
    assert len(replayed.stdout.splitlines()) == len(plans) - 1, replayed.stderr


def test_a_mirror_that_would_keep_erased_text_must_be_upgraded_first(empty, home):
    with empty.connect() as admin, admin.transaction():
        admin.execute((ROOT / "projections/mirror/schema.sql").read_bytes())
    later_release.write(home)
    with pytest.raises(BadInput, match="--schema-only"):
        empty.push(with_private=True)
    assert not set_up(empty.url(ADMIN))
    assert empty.push(with_private=True).private_bodies
    assert [report.ok for report in empty.reports()] == [True]
