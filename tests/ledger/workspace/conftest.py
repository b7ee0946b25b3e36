from contextlib import ExitStack, closing

import pytest

from tests.ledger.workspace.harness import Recorded


@pytest.fixture
def make_recorded(make_settings):
    with ExitStack() as opened:

        def make(*, watch=True, **variables):
            return opened.enter_context(closing(Recorded(make_settings(**variables), watch=watch)))

        yield make


@pytest.fixture
def recorded(make_recorded):
    return make_recorded()
