"""The page, in headless Chromium, against real servers."""

import json
import math
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import wait_until
from tests.server.scripts import ANSWER, CALLS, CHAT_TOOLS, GREETING, HI

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
COLUMNS = [
    "Algorithm",
    "Average",
    "Worst",
    "Auxiliary",
    "Stability",
    "Parallelism",
    "Implementation",
]
CODE = "if a < b:\n\n    pass"
RICH = [
    *["Let me", " think.", "</think>", "# Title\n", "Some **bold** ", "and _em_, `code`, "],
    *["2**10 and 2**20.\n\n", "- one\n  - inner\n", "- two\n\n  ```python\n", "  if a < b:\n\n"],
    *["      pass\n", "  ```\n\n", f"| {' | '.join(COLUMNS)} |\n{'|---' * 7}|\n", "| 1 || 3 |\n\n"],
    *["> said\n\n", HOSTILE, " [x](javascript:alert(1))", " [fish](https://e.test/a_(b))"],
]
# It never closes its thinking, so it streams there or, with Think off, into the answer.
ENDLESS = [
    "Some ",
    "**bold** ",
    "words.\n\n",
    "```python\n",
    *[f"x = {n}\n" for n in range(9)],
    "```\n\n",
]
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
expect.set_options(timeout=15000)


@pytest.fixture(scope="module")
def browser(network):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def page(browser, request):
    """With storage of its own. No script may fail on it, or break its security policy."""
    options = getattr(request, "param", DESKTOP)
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as tabs:
        errors = []
        tabs.on("weberror", lambda error: errors.append(error.error))
        tabs.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        yield tabs.new_page()
        assert errors == []


@pytest.fixture(scope="module")
def writer(serve):
    return serve(RICH)


@pytest.fixture(scope="module")
def streamer(serve):
    return serve(ENDLESS, endless=True, context=32768)


@pytest.fixture(scope="module")
def locked(serve):
    return serve(GREETING, api_key="sesame", context=512)


def box(page):
    return page.get_by_label("Message", exact=True)


def press(where, name):
    where.get_by_role("button", name=name, exact=True).last.click()


def send(page, text="Hello"):
    expect(page.locator("#send")).to_be_enabled()
    box(page).fill(text)
    press(page, "Send")
    return page.locator("article.reply").last


def finished(page):
    """The last reply, once it is whole and rendered."""
    expect(page.locator("article:last-child.reply")).to_have_attribute("aria-busy", "false")
    expect(page.locator("[aria-busy=true], #send:disabled")).to_have_count(0)
    return page.locator("article.reply").last


def reply_to(page, text="Hello"):
    send(page, text)
    expect(page.locator(".bubble").last).to_contain_text(text)
    return finished(page)


def set_options(page, **fields):
    press(page, "Settings")
    for name, value in fields.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    press(page, "Done")


def choose_from_menu(page, item):
    press(page, "Rename, export or delete")
    press(page, item)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def attach(page, name, data):
    page.locator("#chooser").set_input_files({"name": name, "mimeType": "", "buffer": data})


# Rendering


def test_markdown_is_rendered_thinking_is_folded_and_markup_stays_text(page, writer):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(writer.url)
    reply_to(page, HOSTILE)
    for _ in ("as it streamed", "after a reload"):
        reply = finished(page)
        for selector, texts in {
            "h2": ["Title"],
            "strong": ["bold"],
            "em": ["em"],
            "li li": ["inner"],
            "td": ["1", "", "3", "", "", "", ""],
            ".keyword": ["if", "pass"],
            "a[href='https://e.test/a_(b)']": ["fish"],
        }.items():
            assert reply.locator(selector).all_text_contents() == texts
        assert HOSTILE in reply.text_content() and "2**10 and 2**20" in reply.text_content()
        assert page.locator("#messages :is(script, img, a)").count() == 1
        expect(reply.locator(".thinking .markdown")).to_be_hidden()
        reply.get_by_text("Thinking").click()
        expect(reply.locator(".thinking p")).to_have_text("Let me think.")
        press(reply.locator("figure"), "Copy")
        expect(reply.locator("figure button")).to_have_text("Copied")
        assert clipboard(page) == CODE
        assert page.evaluate("window.ran") is None
        page.reload()
    assert all(url.startswith(writer.url) for url in fetched)


def test_accepted_drafts_are_tinted_and_counted_after_a_reload_too(page, writer):
    page.goto(writer.url)
    reply_to(page)
    page.reload()
    tinted = "".join(finished(page).locator(".answer mark").all_text_contents())
    # Each round accepts seven drafts and adds a token of its own, so items 0, 8 and 16 are not.
    prose = "TitleSome bold and em, code, 2**10 and 2**20.oneinner"
    assert tinted == f"{prose}{CODE}\n{''.join(COLUMNS)}13said{HOSTILE} fish"
    stats = writer.requests[-1].stats
    accepted = int(100 * stats.accepted / stats.drafted + 0.5)
    expect(page.locator("#accepted")).to_have_text(f"{accepted}%")
    expect(page.locator("#prefill")).to_have_js_property("value", 1)
    expect(page.locator("#memory dt")).to_have_text(list(writer.llm.engine.memory()))


@pytest.mark.parametrize("page", [DESKTOP, PHONE], indirect=True, ids=["1280", "390"])
def test_a_wide_table_scrolls_with_its_words_whole_and_every_panel_is_in_reach(page, writer):
    page.goto(writer.url)
    reply = reply_to(page)
    lines = """(cells) => cells.map((cell) => {
        const range = new Range();
        range.selectNodeContents(cell);
        return new Set([...range.getClientRects()].map((box) => box.top)).size;
    })"""
    assert reply.locator("th").evaluate_all(lines) == [1] * 7
    for selector in ("html", "#log"):
        assert page.locator(selector).evaluate("(node) => node.scrollWidth - node.clientWidth") == 0
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    for opener, inside in (("#open-chats", "#list a"), ("#open-gauges", "#speed")):
        if page.viewport_size["width"] == 390:
            page.locator(opener).tap()
        expect(page.locator(inside)).to_be_in_viewport(ratio=1)
        page.keyboard.press("Escape")
    for scheme, paper in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(17, 23, 27)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", paper)


@pytest.mark.parametrize(
    ("opening", "line", "copies"),
    [("```\n", "one line of code 🦀\n", 3000), ("", f"{'word ' * 60}🦀\n\n", 800)],
    ids=["one block", "over a request's limit"],
)
def test_a_long_reply_is_rendered_in_linear_work(page, talker, opening, line, copies):
    page.goto(talker.url)
    sent, length, text, raw = page.evaluate(
        """async ([opening, line, copies]) => {
            const { MarkdownView } = await import("/page/markdown.js");
            const [view, source] = [new MarkdownView(), { text: opening, drafted: [] }];
            const fetched = fetch;
            let sent = 0;
            window.fetch = (path, options) => {
                sent += options.body?.length ?? 0;
                return fetched(path, options);
            };
            for (let step = 1; step <= 100; step++) {
                source.text += line.repeat(copies / 100);
                do {
                    view.update(source, step < 100);
                    await new Promise((resolve) => setTimeout(resolve));
                } while (view.node.ariaBusy === "true");
            }
            const raw = view.node.querySelectorAll(".raw").length;
            return [sent, source.text.length, view.node.textContent, raw];
        }""",
        [opening, line, copies],
    )
    assert sent < 20 * length  # sending it all at each step would be 50 times
    assert (text.count(line.strip()), raw) == (copies, 0)


# While a reply streams


def test_a_streaming_reply_can_be_selected_and_copied(page, streamer):
    page.goto(streamer.url)
    page.get_by_label("Think", exact=True).uncheck()
    with streamer.paused(after=3):
        reply = send(page)
        expect(reply.locator("code")).to_contain_text("x = 3")  # in a block that is still open
        page.get_by_text("x = 1").first.evaluate(
            "(node) => getSelection().selectAllChildren(node.closest('code'))"
        )
        selected = page.evaluate("getSelection().toString()")
        assert selected.startswith("x = 0\nx = 1")
    expect(reply).to_contain_text(re.compile("(words.*){4}", re.DOTALL))
    assert page.evaluate("getSelection().toString()").rstrip() == selected.rstrip()
    page.evaluate("getSelection().removeAllRanges()")
    expect(reply.locator("figure").nth(3)).to_be_attached()
    reply.locator("figure button").first.dispatch_event("click")
    expect(reply.locator("figure button").first).to_have_text("Copied")
    assert clipboard(page) == "\n".join(f"x = {n}" for n in range(9))
    press(page, "Stop")
    expect(finished(page).locator(".raw")).to_have_count(0)


def test_thinking_stays_folded_as_it_streams_and_a_reload_keeps_the_reply_so_far(page, streamer):
    page.goto(streamer.url)
    with streamer.paused(after=3):
        reply = send(page)
        expect(reply.locator(".thinking strong")).to_be_visible()
        reply.get_by_text("Thinking").click()
    expect(page.locator("#context-text")).to_have_text(re.compile(r"^([4-9]\d\d|\d+,\d+) of"))
    expect(reply.locator(".thinking")).not_to_have_attribute("open", "")
    page.reload()
    expect(reply).to_contain_text("The reply was interrupted.")
    expect(reply.locator(".thinking strong").first).to_be_visible()
    with streamer.paused():
        before = len(streamer.requests)
        press(reply, "Continue")
        wait_until(lambda: len(streamer.requests) > before)
        press(page, "Stop")
    thought = streamer.last_prompt.rpartition("<think>")[2]
    assert thought.startswith("".join(ENDLESS)) and "</think>" not in thought


def test_a_double_click_sends_once_and_the_map_shows_its_pages_until_stop(page, streamer):
    page.goto(streamer.url)
    before = len(streamer.requests)
    with streamer.paused(after=3):
        stop_at = streamer.steps + 3
        box(page).fill("Hello")
        page.locator("#send").dblclick(delay=60)
        wait_until(lambda: streamer.steps == stop_at)
        (request,) = streamer.requests[before:]
        pages = math.ceil((request.stats.prompt_tokens + request.stats.completion_tokens) / 64)
        expect(page.locator("#reading")).to_contain_text(re.compile(f"^{pages} of"))
        assert page.locator("#map .read").count() > 0
        assert streamer.llm.engine.busy
        press(page, "Stop")
        streamer.wait_until_idle()
    expect(page.locator("#map .read")).to_have_count(0)
    expect(page.locator(".note")).to_have_text("Stopped.")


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


# Conversations


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(page, talker):
    page.goto(talker.url)
    set_options(page, system="Be brief.", temperature=0.25, top_k=3, seed=7)
    page.get_by_label("Think", exact=True).uncheck()
    reply_to(page, "First")
    box(page).fill("Second")
    attach(page, "a.py", "é = 1\r\n```\r\n".encode("utf-16"))
    expect(page.locator("#files span")).to_have_text("a.py")
    page.reload()
    expect(page.locator(".answer")).to_have_text(ANSWER)
    expect(box(page)).to_have_value("Second")
    expect(page.locator("#files span")).to_have_text("a.py")
    press(page, "Send")
    expect(page.locator(".answer")).to_have_text([ANSWER, ANSWER])
    params, prompt = talker.requests[-1].params, talker.last_prompt
    assert (params.temperature, params.top_k, params.seed) == (0.25, 3, 7)
    assert re.search(
        f"Be brief.*First.*{ANSWER}.*a.py\n````\né = 1\n```\n````\n\nSecond", prompt, re.S
    )
    assert prompt.endswith("</think>")
    page.reload()
    expect(page.locator(".bubble summary")).to_have_text("a.py")
    expect(box(page)).to_have_value("")
    expect(page.locator("#files li")).to_have_count(0)


def test_chats_are_listed_renamed_exported_and_deleted_and_other_tabs_follow(page, talker):
    other = page.context.new_page()
    other.goto(talker.url)
    page.goto(talker.url)
    reply_to(page, "About cats")
    page.get_by_role("link", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    reply_to(page, "About dogs")
    choose_from_menu(page, "Rename")
    expect(page.locator("#title")).to_be_focused()
    page.keyboard.type("<b>Pets")
    page.keyboard.press("Enter")
    expect(other.locator("#list a")).to_have_text(["<b>Pets", "About cats"])

    saved = {}
    for form in ("JSON", "Markdown"):
        with page.expect_download() as download:
            choose_from_menu(page, f"Export as {form}")
        saved[download.value.suggested_filename] = download.value.path().read_text("utf-8")
    assert (
        saved["b Pets.md"]
        == f"# <b>Pets\n\n## You\n\nAbout dogs\n\n## Reply\n\n> hmm?\n\n{ANSWER}\n"
    )
    body = json.loads(saved["b Pets.json"])
    assert [message["content"] for message in body["messages"]] == ["About dogs", ANSWER]
    assert talker.post("/v1/chat/completions", **body).status_code == 200

    page.on("dialog", lambda dialog: dialog.accept())
    choose_from_menu(page, "Delete")
    expect(other.locator("#list a")).to_have_text(["About cats"])
    page.reload()
    page.get_by_role("link", name="About cats").click()
    expect(page.locator(".bubble")).to_have_text("About cats")
    expect(page.locator("#list a")).to_have_count(1)


def test_edit_and_retry_keep_the_earlier_versions(page, talker):
    page.goto(talker.url)
    reply_to(page, "Original")
    reply_to(page, "Follow-up")
    press(page.locator(".user").first, "Edit")
    page.get_by_label("Edited text").fill("Changed")
    page.reload()
    press(page, "Save and send")
    expect(page.locator(".bubble")).to_have_text(["Changed"])
    reply = finished(page)
    assert "Changed" in talker.last_prompt and not re.search("Original|Follow", talker.last_prompt)
    press(reply, "Retry")
    expect(reply.locator(".versions")).to_contain_text("2 of 2")
    finished(page)
    assert ANSWER not in talker.last_prompt
    page.reload()
    press(page.locator(".user"), "Earlier version")
    expect(page.locator(".bubble")).to_have_text(["Original", "Follow-up"])


def test_a_reply_that_reached_its_limit_is_continued_after_a_reload(page, writer):
    page.goto(writer.url)
    set_options(page, max_tokens=5)
    reply = reply_to(page)
    page.reload()
    expect(reply).to_contain_text("reached its limit")
    press(reply, "Continue")
    # A scripted model cannot find its place in text that is spelled in bytes, so it starts again.
    expect(reply.locator(".answer")).to_contain_text(re.compile("bold ?Let me think"))
    assert writer.last_prompt.rstrip().endswith("Some **bold**")


def test_tool_calls_are_shown_and_their_results_sent(page, caller):
    page.goto(caller.url)
    set_options(page, tools="[{")
    expect(page.locator("#settings")).to_be_visible()
    page.locator("[name=tools]").fill(json.dumps(CHAT_TOOLS))
    press(page, "Done")
    reply_to(page)
    page.get_by_label("Result of write").fill("42 bytes")
    page.reload()
    expect(page.locator(".calls b")).to_have_text([name for name, _ in CALLS])
    shown = page.locator(".calls pre").all_text_contents()
    assert [json.loads(text) for text in shown] == [arguments for _, arguments in CALLS]
    press(page, "Send results")
    expect(page.locator(".answer").last).to_have_text("Done.")
    assert "42 bytes" in caller.last_prompt


def test_it_works_by_keyboard_alone(page, streamer):
    def tab_to(name, key="Tab"):
        for _ in range(30):
            page.keyboard.press(key)
            if (
                page.evaluate(
                    "document.activeElement.ariaLabel ?? document.activeElement.textContent"
                )
                == name
            ):
                return page.keyboard.press("Enter")
        raise AssertionError(f"{name} cannot be reached")

    page.goto(streamer.url)
    expect(box(page)).to_be_focused()
    with streamer.paused(after=3):
        for key in ("a", "Shift+Enter", "b", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".thinking")).to_contain_text("Some")
        page.keyboard.press("Escape")
        finished(page)
        assert "a\nb" in streamer.last_prompt
        tab_to("Edit", "Shift+Tab")
        page.keyboard.type("c")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".bubble")).to_contain_text("c")
        expect(page.locator("#stop")).to_be_visible()
        page.keyboard.press("Escape")
    expect(page.locator("#stop")).to_be_hidden()
    tab_to("Settings", "Shift+Tab")
    expect(page.get_by_label("System prompt")).to_be_focused()
    page.keyboard.press("Escape")
    tab_to("New chat", "Shift+Tab")
    expect(page.locator("#welcome")).to_be_visible()


# Attachments, when the disk is slower than the user

# After `hold(kind)`, no file's reading or no use of the storage ends until `release()`.
SLOW_DISK = """
    const gates = {};
    window.hold = (kind) => (gates[kind] = new Promise((resolve) => (window.release = resolve)));
    const { readAsText } = FileReader.prototype;
    FileReader.prototype.readAsText = async function (file) {
        await gates.files;
        readAsText.call(this, file);
    };
    Object.defineProperty(IDBTransaction.prototype, "oncomplete", {
        set(listener) {
            this.addEventListener("complete", async () => listener(await gates.storage));
        },
    });
    if (sessionStorage.slowStart) hold("storage");
"""


@pytest.fixture
def slow_page(page, talker):
    page.add_init_script(SLOW_DISK)
    page.goto(talker.url)
    expect(page.locator("#welcome")).to_be_visible()
    return page


def test_a_file_attached_while_the_page_loads_joins_the_stored_ones(slow_page, talker):
    page = slow_page
    attach(page, "a.txt", b"stored")
    expect(page.locator("#files span")).to_have_text(["a.txt"])
    page.evaluate("sessionStorage.slowStart = true")
    page.reload()
    attach(page, "b.txt", b"early")
    send(page, "Both")
    page.evaluate("release()")
    finished(page)
    assert re.search("stored.*early.*Both", talker.last_prompt, re.S)
    expect(page.locator("#problem")).to_be_hidden()


def test_send_waits_for_a_file_that_is_being_read(slow_page, talker):
    page = slow_page
    page.evaluate("void hold('files')")
    attach(page, "a.txt", b"notes")
    send(page)
    page.evaluate("release()")
    finished(page)
    assert "notes" in talker.last_prompt
    expect(page.locator("#files li")).to_have_count(0)


def test_a_message_is_not_sent_without_the_file_that_it_waited_for(slow_page):
    page = slow_page
    page.evaluate("void hold('files')")
    attach(page, "a.png", b"\x89PNG\0")
    send(page, "See this")
    page.evaluate("release()")
    expect(page.get_by_role("alert")).to_contain_text("a.png is not UTF-8 text")
    expect(box(page)).to_have_value("See this")
    expect(page.locator(".bubble")).to_have_count(0)


def test_a_file_stays_with_the_chat_that_it_was_attached_in(slow_page):
    page = slow_page
    reply_to(page, "First")
    page.evaluate("void hold('files')")
    attach(page, "a.txt", b"notes")
    page.get_by_role("link", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    attach(page, "b.txt", b"more")
    page.evaluate("release()")
    expect(page.locator("#files span")).to_have_text(["b.txt"])
    page.get_by_role("link", name="First").click()
    expect(page.locator("#files span")).to_have_text(["a.txt"])


def test_a_file_attached_while_a_message_is_stored_is_kept_for_the_next(slow_page):
    page = slow_page
    reply_to(page, "First")
    page.evaluate("void hold('storage')")
    send(page, "Second")
    expect(box(page)).to_have_value("")
    attach(page, "a.txt", b"notes")
    page.evaluate("release()")
    expect(page.locator(".answer")).to_have_text([ANSWER, ANSWER])
    finished(page)
    page.reload()
    expect(page.locator("#files span")).to_have_text(["a.txt"])


# Failures


def expect_refusal(page, text, words):
    """The message is back in the box, and nowhere else, and the whole error can be read."""
    send(page, text)
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(box(page)).to_have_value(text)
    expect(page.locator(".bubble", has_text=text)).to_have_count(0)


@pytest.mark.parametrize("page", [DESKTOP, PHONE], indirect=True, ids=["1280", "390"])
def test_a_message_that_fails_returns_to_the_box_with_what_to_do(page, locked):
    page.goto(locked.url)
    attach(page, "a.txt", b"notes")
    expect_refusal(page, "No key", "needs its API key")
    expect(page.locator("#list a")).to_have_count(0)
    for key, words in (("wrong", "That key is wrong"), ("ключ", "only ASCII"), (" sesame ", "")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#problem-text")).to_contain_text(words)
    expect(page.locator("#problem, #unlock").filter(visible=True)).to_have_count(0)
    expect(reply_to(page, "Fine").locator(".answer")).to_have_text(ANSWER)
    assert "notes" in locked.last_prompt

    expect_refusal(page, "x" * 600, re.compile("maximum context length is 512.*start a new chat"))
    page.context.set_offline(True)
    expect_refusal(page, "Anyone there?", "Check that shoal serve is running")
    page.context.set_offline(False)
    page.reload()
    expect(box(page)).to_have_value("Anyone there?")
    expect(page.locator(".bubble")).to_have_count(1)


def test_a_stream_that_breaks_keeps_its_text_and_shows_it_without_the_renderer(page, talker):
    chunk = {"id": "x", "choices": [{"delta": {"content": "**Half**"}}]}
    page.route(
        "**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n")
    )
    page.route("**/markdown", lambda route: route.abort())
    page.goto(talker.url)
    expect(reply_to(page).locator(".answer")).to_have_text("**Half**")
    expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
    expect(page.get_by_role("button", name="Continue")).to_be_enabled()
    page.unroute("**/markdown")
    expect(page.locator(".answer strong")).to_have_text("Half")


def test_a_file_that_is_not_text_or_is_too_large_is_refused_by_name(page, talker):
    page.goto(talker.url)
    for name, data, words in (
        ("a.png", b"\x89PNG\0", "a.png is not UTF-8 text"),
        ("big.log", b"x" * (2**20 + 1), "big.log is over the limit of 1 MiB"),
    ):
        attach(page, name, data)
        expect(page.get_by_role("alert")).to_contain_text(words)
    expect(page.locator("#files li")).to_have_count(0)


STORE = """async ([version, stores]) => {
    const opening = indexedDB.open("shoal", version);
    opening.onupgradeneeded = ({ target: { result } }) => {
        for (const [name, records] of Object.entries(stores)) {
            const keyPath = name === "attachments" ? null : "id";
            const store = result.createObjectStore(name, { keyPath });
            if (name === "messages") store.createIndex("chat", "chat");
            for (const record of records) store.put(record);
        }
    };
    await new Promise((resolve) => (opening.onsuccess = resolve));
    opening.result.close();
    localStorage.setItem("shoal.1.c.draft", "Unsent");
}"""
FORMAT_1 = {
    "chats": [{"id": "c", "title": "Kept", "updated": 2, "leaf": "r"}],
    "messages": [
        {"id": "q", "chat": "c", "parent": None, "created": 1, "role": "user", "files": []}
        | {"content": {"text": "Hi", "drafted": []}},
        {"id": "r", "chat": "c", "parent": "q", "created": 2, "role": "assistant", "calls": []}
        | {"content": {"text": "one two", "drafted": [4]}, "reasoning": {"text": "", "drafted": []}}
        | {"finish": "stop"},
    ],
    "attachments": [],
}


def test_what_format_1_stored_opens_whole(page, talker):
    page.goto(f"{talker.url}/health")
    page.evaluate(STORE, [1, FORMAT_1])
    page.goto(f"{talker.url}/#c")
    expect(page.locator(".bubble, .answer mark, #list a")).to_have_text(["Kept", "Hi", "two"])
    expect(box(page)).to_have_value("Unsent")


def test_a_later_format_is_left_alone_and_the_page_still_chats(page, talker):
    page.goto(f"{talker.url}/health")
    page.evaluate(STORE, [2, FORMAT_1])
    page.goto(talker.url)
    expect(page.get_by_role("alert")).to_contain_text("A later version of shoal")
    expect(reply_to(page).locator(".answer")).to_have_text(ANSWER)
    assert page.evaluate("indexedDB.databases()") == [{"name": "shoal", "version": 2}]


# Pages on other origins


class EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


def test_a_page_on_an_allowed_origin_streams_a_reply_and_one_on_another_cannot(page, serve):
    stream = """async ([url, body, mode]) => {
        const usual = { "content-type": "application/json", authorization: "Bearer k" };
        const headers = mode === "cors" ? usual : {};
        const response = await fetch(url, { method: "POST", body, headers, mode });
        return response.text();
    }"""
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        allowed, another = (
            f"http://{host}:{site.server_port}" for host in ("localhost", "127.0.0.1")
        )
        server = serve(GREETING, allow_origins=[allowed])
        call = [f"{server.url}/v1/chat/completions", json.dumps({"messages": HI, "stream": True})]
        page.goto(allowed)
        events = re.findall(r"data: (\{.*)", page.evaluate(stream, [*call, "cors"]))
        deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
        assert "".join(delta.get("content", "") for delta in deltas) == ANSWER
        page.goto(another)
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate(stream, [*call, "cors"])
        assert page.evaluate(stream, [*call, "no-cors"]) == ""  # sent with no preflight
        assert len(server.requests) == 1
        page.close()
        site.shutdown()
