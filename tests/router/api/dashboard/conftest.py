import pytest

from tests.support.browser import open_tab


@pytest.fixture
async def tab(rig):
    """Fails the test if the page raised an error, or asked for anything outside the addresses it opened."""
    async with open_tab() as tab:
        yield tab
        assert tab.faults() == []
