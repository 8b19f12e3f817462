"""The page, in headless Chromium."""

import math
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import PATIENCE_S, wait_until
from tests.server.scripts import ANSWER, GREETING, RAMBLE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
SCRIPT = [
    *["Let me", " think.", "</think>", "# Title\n", "Some **bold** ", "and `code`.\n\n"],
    *["- one\n  - inner\n", "- two\n\n", "| a | b |\n|---|---|\n", "| 1 | 2 |\n\n", "> said\n\n"],
    *["```python\n", "if a < b:\n", "    pass\n", "```\n", HOSTILE, " [x](javascript:alert(1))"],
]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def browser(network):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


@pytest.fixture(scope="module")
def writer(serve):
    return serve(SCRIPT)


def send(page, text="Hello"):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator("article[aria-busy]").last


def reply_to(page, text="Hello"):
    expect(reply := send(page, text)).to_have_attribute("aria-busy", "false")
    return reply


def test_markdown_is_rendered_thinking_is_folded_and_markup_stays_text(page, writer):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(writer.url)
    reply = reply_to(page, HOSTILE)
    for selector, texts in {
        "h2": ["Title"],
        "strong": ["bold"],
        "li li": ["inner"],
        "td": ["1 ", "2 "],
        "blockquote": ["said"],
        "code": ["code", "if a < b:\n    pass"],
        "details:not([open]) p": ["Let me think."],
    }.items():
        assert reply.locator(selector).all_text_contents() == texts
    assert HOSTILE in reply.text_content()
    assert page.locator("#log :is(script, img, a)").count() == 0
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(writer.url) for url in fetched)


def test_accepted_drafts_are_tinted_and_counted(page, writer):
    page.goto(writer.url)
    tinted = "".join(reply_to(page).locator("mark").all_text_contents())
    stats = writer.requests[-1].stats
    # Each round accepts seven drafts and adds a token of its own, so items 0, 8 and 16 are not.
    assert (
        tinted == f" think.TitleSome bold and code.oneinnertwo1 2 saidif a < b:\n    pass{HOSTILE}"
    )
    expect(page.locator("#accepted")).to_have_text(
        f"{int(100 * stats.accepted / stats.drafted + 0.5)}%"
    )
    expect(page.locator("#prefill")).to_have_js_property("value", 1)
    assert page.locator("#memory dt").all_text_contents() == list(writer.llm.engine.memory())


def test_the_map_shows_the_pages_being_read_until_stop_is_pressed(page, serve):
    server = serve(RAMBLE, endless=True)
    page.goto(server.url)
    with server.paused(after=3):
        send(page)
        wait_until(lambda: server.steps == 3)
        stats = server.requests[-1].stats
        pages = math.ceil((stats.prompt_tokens + stats.completion_tokens) / 64)
        expect(page.locator("#reading")).to_contain_text(re.compile(f"^{pages} of"))
        assert page.locator("#map .read").count() > 0
        page.get_by_role("button", name="Stop").click()
        server.wait_until_idle()
    expect(page.locator("#map .read")).to_have_count(0)


def test_the_page_asks_for_the_key_and_shows_errors(page, serve):
    page.goto(serve(GREETING, api_key="sesame", context=512).url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(reply_to(page, "x" * 600)).to_contain_text("maximum context length is 512")
    expect(reply_to(page).locator(".answer")).to_have_text(ANSWER)


@pytest.mark.parametrize(
    ("recent", "bright", "words"), [(False, 20, "the best 256"), (True, 4, "the latest, 256")]
)
def test_the_map_says_what_a_long_context_reads(page, talker, recent, bright, words):
    page.goto(talker.url)
    attend = {"dense": 256, "budget": 256, "recent": recent}
    status = {"attend": attend, "page_tokens": 64, "pages_total": 32, "context": 2048}
    shown = page.evaluate(
        """async (status) => {
            const stats = { prefilled_tokens: 1280, completion_tokens: 0, cached_tokens: 0 };
            (await import("/page/gauges.js")).showContext({ ...status, requests: [] }, stats, "x");
            const text = document.querySelector("#reading").textContent;
            return [document.querySelectorAll("#map .read").length, text];
        }""",
        status,
    )
    assert shown[0] == bright and shown[1].startswith(f"{bright} of 32") and words in shown[1]
