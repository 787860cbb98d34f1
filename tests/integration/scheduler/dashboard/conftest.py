import pytest
from playwright.async_api import expect

from tests.support.browser import chromium, new_page


@pytest.fixture(scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture
async def page(browser, fleet):
    async with new_page(browser) as page:
        yield page


@pytest.fixture
def visit(cluster, page):
    """Open a page as the owner of an HTTP client's token."""

    async def visit(who, path=""):
        await page.goto(
            f"{cluster.servers[0].url}/dashboard/#/{path}{'&' if '?' in path else '?'}token={who.token.token}"
        )
        await expect(page.locator(".caller")).to_contain_text(who.token.tenant)

    return visit
