"""Headless Chromium, which can reach loopback and nothing else."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.processes import scaled

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)<script>\"'&amp;"
_NAMES = "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost"
_FLAGS = ["--disable-gpu", "--no-proxy-server", f"--host-resolver-rules={_NAMES}"]


@asynccontextmanager
async def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH; on Debian, infra/test installs it")
    expect.set_options(timeout=scaled(30_000))
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=_FLAGS)


@asynccontextmanager
async def new_page(browser):
    """A page in a fresh profile. A script's error or a breach of the page's policy fails the test."""
    faults = []
    async with await browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(scaled(30_000))
        context.on("weberror", lambda failure: faults.append(failure.error))
        context.on(
            "console", lambda said: "Content Security Policy" in said.text and faults.append(said.text)
        )
        page = await context.new_page()
        page.urls = []
        context.on("request", lambda request: page.urls.append(request.url))
        yield page
    assert faults == []


async def downloaded(page, button):
    """The name and the bytes of the file that the button with this name saves."""
    async with page.expect_download() as started:
        await page.get_by_role("button", name=button).click()
    download = await started.value
    return download.suggested_filename, (await download.path()).read_bytes()


async def confirm(page, button, note=None):
    await page.get_by_role("main").get_by_role("button", name=button).click()
    if note:
        await page.get_by_label("Note for the audit trail").fill(note)
    await page.get_by_role("dialog").get_by_role("button", name=button).click()


def rows(page):
    return page.locator("tbody tr")


def state(page):
    return page.locator(".heading .badge")


def log_lines(page):
    return page.get_by_role("log").locator("div")
