"""What a reader of the report sees, in a real browser."""

import numpy as np
import polars as pl
import pytest
import torch

from midstream.analyze import attention, features, lens, pca, probe, transfer, tune_lens
from midstream.analyze.common.drawing import titled, visible, with_layer_axis
from midstream.analyze.common.sentences import last_words
from midstream.extract import extract
from midstream.store import open_store
from midstream.studies import report
from midstream.studies.reports import page as pages
from support import models
from support.autoencoders import ANY_FIT, saelens


@pytest.fixture(scope="module")
def studied(llama, tmp_path_factory):
    """A label that is planted in layer 1, one that is noise, and each kind of result that needs no model."""
    folder, rng = tmp_path_factory.mktemp("page"), np.random.default_rng(0)
    prompts = pl.DataFrame({"prompt": [" ".join(map(str, row)) for row in rng.integers(10, size=(200, 4))]})
    first = extract(llama, prompts=prompts, out=folder / "first", predict=False).run()
    planted = first.activations("resid_post", 1, at="last").values[:, 0]
    prompts = prompts.with_columns(planted=planted, noise=rng.standard_normal(200), half=np.arange(200) % 2)
    sites = "resid_post,pattern"
    run = extract(llama, prompts=prompts, out=folder / "s", sites=sites, predict=False).run()
    pca(run, color="half"), attention(run, to="previous"), probe(run, target="noise")
    for manner in ({}, {"cv": "random"}, {"where": "half = 0"}):
        probe(run, target="planted", **manner)
    transfer(run, target="planted", across="half")
    lens(run, example=3, at="all", tuned=tune_lens(run, steps=1))
    return run, report(run.store, out=folder / "r.html", example="3,5")


@pytest.mark.slow
def test_it_leads_with_the_strongest_evidence_and_merges_repeats(studied, visit):
    page = visit(studied[1])
    cards = page.locator(".conclusion").all_inner_texts()
    supports = page.locator(".support").all_inner_texts()
    assert supports == sorted(supports, key=list(pages.SUPPORT.values()).index) and len(cards) == 5
    assert "A probe reads planted at last in layer 1, better than from the tokens' ids alone." in cards[0]
    assert "Asked in 2 other ways" in cards[0] and "random split" not in cards[0]
    assert sum("A probe reads planted" in card for card in cards) == 1
    assert any(card.startswith("Not shown") and "No probe is shown to read noise" in card for card in cards)
    assert page.locator(".conclusion figure").count() == 5 and page.locator("main details[open]").count() == 0
    contents = page.inner_text("nav")
    assert all(name in contents for name in ("PCA", "Transfer", "Tuning a lens", "Tuned lens", "Attention"))
    page.get_by_role("link", name="Transfer: planted").click()
    page.get_by_text("midstream transfer").wait_for(state="visible")


@pytest.mark.slow
def test_the_explorer_shows_what_plain_transformers_gives(studied, visit, llama):
    run, path = studied
    page, model, ids = visit(path), models.load(llama), models.token_ids(run)[5]
    model.set_attn_implementation("eager")
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_hidden_states=True, output_attentions=True)
    page.get_by_label("Prompt").select_option(index=1)

    def row(layer):
        return page.locator(f".explorer tr:has(th:text-is('layer {layer}')) td").all_inner_texts()

    early = model.lm_head(model.model.norm(output.hidden_states[1]))
    for layer, logits in ((0, early), (2, output.logits)):
        assert row(layer) == [visible(models.tokenizer().decode(token)) for token in logits[0].argmax(1)]

    scores = list(map(float, page.locator(".probe small").all_inner_texts()))
    assert scores == pytest.approx(
        probe(run, target="planted").fitted("resid_post", 1)(output.hidden_states[2][0].numpy()), rel=0.01
    )
    page.get_by_role("combobox", name="Head").select_option("1.2")
    page.locator(".attention button").nth(2).click()
    shares = [int(text[:-1]) for text in page.locator(".attention small").all_inner_texts() if text]
    assert shares == pytest.approx(100 * output.attentions[1][0, 2, 2, :3].numpy(), abs=0.6)


@pytest.mark.slow
def test_on_a_phone_nothing_is_wider_than_the_screen_and_titles_keep_their_words(studied, visit):
    page = visit(studied[1], width=375)
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    overflow = "(all) => all.map((each) => each.scrollWidth - each.clientWidth)"
    assert page.locator(".conclusion [data-chart]").evaluate_all(overflow) == [0] * 5
    lines = page.locator(".conclusion .role-title-text").first.locator("text, tspan").all_text_contents()
    assert "Linear probe for planted at last" in lines


def test_a_full_page_keeps_to_its_size_and_says_what_it_leaves_out(store, tmp_path, monkeypatch):
    run = open_store(store).run()
    for target in ("a", "b", "c"):
        probe(run, target=target, layers=0)
    whole = report(store, out=tmp_path / "r.html").stat().st_size
    monkeypatch.setattr(pages, "DETAIL_BYTES", whole - 40_000)
    cut = report(store, out=tmp_path / "r.html")
    assert cut.stat().st_size < whole - 10_000 and "this is left out here" in cut.read_text()
    assert cut.read_text().count("<code>midstream probe") == 3


@pytest.mark.parametrize("site", ["resid_pre", "resid_mid", "resid_post", "mlp_out"])
def test_a_site_is_drawn_at_the_layer_that_the_flag_takes(site):
    frame, _ = with_layer_axis(pl.DataFrame({"site": site, "layer": [0, 12]}))
    assert frame["x"].to_list() == [0, 12]


def test_earlier_sites_stand_between_the_layer_before_and_their_own():
    sites = ["resid_pre", "resid_mid", "resid_post"]
    x = with_layer_axis(pl.DataFrame({"site": sites, "layer": 12}))[0]["x"]
    assert 11 < x[0] < x[1] < x[2] == 12


def test_long_titles_and_prompts_are_cut_between_words():
    import altair as alt

    words = [f"word{'s' * (n % 7)}" for n in range(40)]
    lines = titled(alt.Chart(), " ".join(words)).title.text
    assert len(lines) > 1 and " ".join(lines).split() == words
    for letters in range(20, 40):
        kept = last_words(" ".join(words), letters).removeprefix("…").split()
        assert kept and kept == words[-len(kept) :]


@pytest.mark.slow
def test_a_link_opens_its_fold_every_time(studied, visit):
    page = visit(studied[1])
    link = page.get_by_role("link", name="Details and cautions").first
    fold = page.locator(link.get_attribute("href"))
    for _ in range(2):
        link.click()
        assert fold.get_attribute("open") is not None
        fold.locator("summary").first.click()
        assert fold.get_attribute("open") is None


@pytest.mark.slow
@pytest.mark.parametrize("width", [375, 1280])
def test_tables_start_with_the_charts_rows_and_fit_the_page(width, studied, visit):
    page = visit(studied[1], width=width)
    page.evaluate("document.querySelectorAll('main details').forEach((each) => (each.open = true))")
    overflow = page.locator(".numbers").evaluate_all("(all) => all.map((e) => e.scrollWidth - e.clientWidth)")
    assert len(overflow) > 10
    assert max(overflow) == 0
    result = probe(studied[0], target="planted")
    fold = page.locator(f"#{result.id}")
    first = fold.locator("table").first
    legend = fold.locator("figure").first.locator(".role-legend-label").all_text_contents()
    assert first.locator("th").all_text_contents()[2:] == [legend[0], "95% interval", *legend[1:]]
    scores = first.locator("td[data-name=probe]").all_text_contents()
    assert list(map(float, scores)) == pytest.approx(result.table["score"], abs=0.005)
    assert fold.locator("td[data-name='p value']").count() == 0


@pytest.mark.slow
def test_the_explorer_has_both_answers_a_whole_prompt_and_cells_for_the_keyboard(llama, tmp_path, visit):
    prompts = [{"prompt": "one two six ten " * 8 + word, "answer": ["ten", "six"]} for word in ("one", "two")]
    run = extract(llama, prompts=prompts, answer_column="answer", out=tmp_path / "s").run()
    page = visit(report(run.store, out=tmp_path / "r.html", example=1), width=375)
    example = page.locator(".explorer .example")
    assert example.locator(".prompt").inner_text() == prompts[1]["prompt"]
    assert example.evaluate("(e) => e.scrollWidth - e.clientWidth") == 0
    said = run.examples["prediction"][1].strip()
    assert example.locator("strong").all_text_contents() == ["ten or six", f"{said} (not the right answer)"]
    page.get_by_label("Prompt").focus()
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.tagName") == "TD"
    assert page.inner_text(".tops").startswith("At resid_post of layer 2, after ·two")
    page.keyboard.press("ArrowDown"), page.keyboard.press("ArrowLeft")
    assert page.inner_text(".tops").startswith("At resid_post of layer 1, after ·ten")


def test_a_feature_has_a_page_on_which_its_examples_stay_text(llama, tmp_path, visit):
    prompts = [f"<img src=x onerror=alert({n})> & </li>{n}" for n in range(8)]
    run = extract(llama, prompts=prompts, out=tmp_path / "s", predict=False).run()
    top = features(run, sae=saelens(tmp_path / "sae"), **ANY_FIT)["feature_examples"].row(0, named=True)
    page = visit(report(run.store, out=tmp_path / "r.html", features=top["feature"]), width=390)
    page.get_by_text(f"Feature {top['feature']}", exact=True).last.click()
    first = page.locator(".excerpts li").first
    assert first.locator("mark").text_content() == top["token"] and first.is_visible()
    assert first.text_content().endswith(top["before"] + top["token"] + top["after"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
