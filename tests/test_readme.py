import re
from pathlib import Path
from urllib.error import HTTPError

from streams.kafka.topics import Topics
from tests.live import wait_until

ROOT = Path(__file__).parents[1]


def test_readme_examples_run_unmodified(start_worker, capsys):
    worker = start_worker()
    text = (ROOT / "README.md").read_text()
    for documented, actual in {
        "127.0.0.1:9092": worker.kafka.broker,
        "http://127.0.0.1:6066": worker.url,
        '"lowtide.': '"' + Topics(worker.kafka).jobs.removesuffix("jobs"),
    }.items():
        text = text.replace(documented, actual)
    produce, subscribe, query = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    namespace: dict = {}
    exec(produce + subscribe, namespace)
    assert re.search(r"^place urgent .*gpu-1", output := capsys.readouterr().out, re.MULTILINE)
    assert "defer train-42" in output

    def has_hybrid_forecast():
        try:
            exec(query, namespace)
        except HTTPError:
            return False
        return namespace["forecast"]["model"] == "hybrid"

    wait_until(has_hybrid_forecast)
    assert 0.25 < namespace["forecast"]["cpu"]["p50"][0] < 0.4


def test_markdown_links_and_anchors_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            linked_page = page.parent / target if target else page
            assert linked_page.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked_page.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"
