"""The trace page, in a real browser."""

import shutil
from xml.etree import ElementTree

import pytest
from commands import records, run
from denoisers import changing_its_mind, denoiser, scripted, tiny_masked
from fakes import Scripted, counting_model
from playwright.sync_api import sync_playwright

import pardec
from pardec.text.tokenizer import Tokenizer
from pardec.training import read_config, train

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!-- /*data*/"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or faults.append(request.url))
    yield page
    page.close()
    assert not faults


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_a_users_strategy_is_shown_pass_by_pass(page, tmp_path):
    script = Scripted((1, 2, 3, 9, 5, 6, 7, 8, 9, 10, 11, 12), length=4, right=4)
    pardec.trace(counting_model(), [1], script, max_new_tokens=9).save(tmp_path / "trace.html")
    page.goto((tmp_path / "trace.html").as_uri())

    assert texts(page, "#text span") == ["<2><3><4>", "<5><6><7><8><9>", "<10>"]
    assert texts(page, "#tree .root text") == ["<1>"]
    assert texts(page, "#tree .accepted text") == ["<2>", "<3>"]
    assert texts(page, "#tree .rejected text") == ["<9>", "<5>"]
    assert texts(page, "#tree .bonus text") == ["<4>"]
    assert (page.locator("#mask .seen").count(), page.locator("#mask .hidden").count()) == (15, 10)
    assert texts(page, "#sweeps .early title") == ["pass 1, position 3: <5>"]
    assert page.locator("#sweeps .bonus").count() == 9
    assert [figures.partition("→ ")[2] for figures in texts(page, "#tree .figures")] == [
        "1.00",
        "1.00",
        "5e-5",
        "5e-5",
        "1.00",
    ]

    page.click("#next")
    assert page.text_content("#status") == "pass 2 of 3: ran 5, gained 5"
    page.keyboard.press("ArrowLeft")
    assert texts(page, "#text .current") == ["<2><3><4>"]
    page.click("#text span >> nth=2")
    assert page.text_content("#status") == "pass 3 of 3: ran 1, gained 1"


def test_a_digit_is_drawn_as_it_fills_in(page, tmp_path):
    config = read_config("digits:quick", {"steps": "1", "examples": "40", "max_new_tokens": "2"})
    train(config, tmp_path / "digits")
    model = pardec.load(tmp_path / "digits")
    pardec.trace(model, "draw 7 =", "zipar:window=2", max_new_tokens=64, banned_tokens=range(4)).save(
        tmp_path / "t.html"
    )
    page.goto((tmp_path / "t.html").as_uri())
    page.fill("#slider", "12")
    counts = [page.locator(f"#picture .{kind}").count() for kind in ("settled", "now", "drafted", "masked")]
    assert counts == [11, 1, 2, 50]  # the third line has a token, and a stand-in before it


class MarkupTokenizer(Tokenizer):
    def decode(self, tokens):
        return MARKUP * len(tokens)


def test_text_stays_text_in_a_notebook(page):
    trace = pardec.trace(counting_model(tokenizer=MarkupTokenizer()), [1], "jacobi", max_new_tokens=2)
    page.set_content(trace._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator("#text span").first.wait_for()
    assert frame.locator("#text").text_content() == 2 * MARKUP
    assert frame.locator("img").count() == page.locator("img").count() == 0
    for picture, shapes in (("tree", "g"), ("mask", "rect"), ("sweeps", "rect:not(#cursor)")):
        with page.expect_download() as saved:
            frame.locator(f"[data-picture={picture}]").click()
        svg = ElementTree.parse(saved.value.path()).getroot()
        found = svg.findall(f".//{{*}}{shapes.partition(':')[0]}")
        assert len(found) == frame.locator(f"#{picture} {shapes}").count() > 0
        assert all(rect.get("fill", "rgb(0, 0, 0)") != "rgb(0, 0, 0)" for rect in svg.findall(".//{*}rect"))


def test_the_command_traces_a_batch_without_changing_it(page, chat_folder, tmp_path):
    prompts = ["abababab", "Hello"]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    files = ["--prompts", tmp_path / "in.txt", "--trace", tmp_path / "t.html", "--output", tmp_path / "out.jsonl"]
    done = run("decode", "--model", chat_folder, "--strategy=lookahead", "--batch_size=2", "--color", *files)
    expected = list(pardec.load(chat_folder).generate_many(prompts, "lookahead"))
    assert [record["token_passes"] for record in records(tmp_path / "out.jsonl")] == [r.token_passes for r in expected]
    several = sum(result.token_passes.count(number) > 1 for result in expected for number in set(result.token_passes))
    assert done.stdout.count("\x1b[0m") == several > 0

    page.goto((tmp_path / "t.html").as_uri())
    page.select_option("#runs", index=1)
    assert "Hello" in page.text_content("#prompt")
    assert page.text_content("#status").startswith(f"pass 1 of {expected[1].passes}:")
    assert page.locator("#tree .rejected, #tree .accepted").count() >= 3


def test_unmasking_is_shown_on_its_canvas(page, tmp_path):
    model = denoiser(scripted((1, 0.6), (2, 0.95), (3, 0.7), (4, 0.99)))
    pardec.trace(model, [0], max_new_tokens=4).save(tmp_path / "trace.html")
    page.goto((tmp_path / "trace.html").as_uri())
    assert texts(page, "#tree .bonus text") == ["<2>", "<4>"]
    assert texts(page, "#tree .figures") == ["0.95", "0.99"]
    page.click("#next")
    assert [texts(page, f"#tree .{kind} text") for kind in ("root", "bonus")] == [["<2>", "<4>"], ["<3>"]]
    assert [page.locator(each).count() for each in ("#tree .masked", "#sweeps .masked", "#mask .seen")] == [1, 3, 25]
    assert page.text_content("#status") == "pass 2 of 3: ran 5, gained 1"


def test_re_masked_and_rewritten_tokens_are_shown(page, tmp_path):
    spec = "lrd:refinements=0,settled=0,policy=second_thoughts:2"  # its passes show embeddings, and no tokens
    pardec.trace(denoiser(changing_its_mind), [0], spec, template=[1, 15, 15, 15]).save(tmp_path / "trace.html")
    page.goto((tmp_path / "trace.html").as_uri())
    assert [texts(page, f"#tree .{kind} text") for kind in ("root", "bonus")] == [["<1>"], ["<13>", "<3>", "<4>"]]
    page.click("#next")
    shown = [texts(page, f"#tree .{kind} text") for kind in ("root", "remasked", "rewritten")]
    assert shown == [["<1>", "<4>"], ["<13>"], ["<5>"]]
    assert page.text_content("#status") == "pass 2 of 4: ran 5, gained 0, re-masked 1, rewrote 1"
    assert texts(page, "#sweeps .remasked title") == ["pass 2, position 1: <13> re-masked"]
    assert texts(page, "#sweeps .rewritten title") == ["pass 2, position 2: <3> rewritten as <5>"]
    assert page.text_content("#text") == "<1><2><5><4>"


def test_a_strategy_without_a_canvas_is_shown_on_one(page, tmp_path):
    traced = pardec.trace(tiny_masked("diffusion", True, 2), [3, 9], "apd:trust=1,masks=5", max_new_tokens=7)
    traced.save(tmp_path / "trace.html")
    page.goto((tmp_path / "trace.html").as_uri())
    page.click("#next")
    labels = [f"<{token}>" for token in traced.result.token_ids]
    assert [texts(page, f"#tree .{kind} text") for kind in ("root", "bonus")] == [labels[:5], labels[5:]]
