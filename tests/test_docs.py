"""The documentation's first examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """Each relative one's file and anchor."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for path, _, anchor in (target.partition("#") for target in targets if "://" not in target):
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    """As GitHub makes them from headings."""
    names = [re.sub(r"[^\w\- ]", "", title).lower() for title in re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)]
    numbered = (f"{name} {n}" if (n := names[:place].count(name)) else name for place, name in enumerate(names))
    return {name.replace(" ", "-") for name in numbered}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_every_page():
    assert not {page.resolve() for page in PAGES[1:]} - {path for path, _ in links(PAGES[0])}


@pytest.fixture
def small_model(monkeypatch):
    """Stands for any checkpoint, so that nothing is downloaded."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(vocab_size=16, hidden_size=64, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = AutoModelForCausalLM.from_config(config).eval()
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name: model)


@pytest.mark.usefixtures("small_model")
@pytest.mark.parametrize("name", ["README.md", "docs/migration.md"])
def test_the_examples_run(name):
    """A page's blocks share their variables."""
    text, variables = (ROOT / name).read_text(encoding="utf-8"), {}
    for block in FENCE.finditer(text):
        if block[1] == "python":
            lines_before = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback points into the page
            exec(compile(lines_before + block[2], ROOT / name, "exec"), variables)
    assert "out" in variables
