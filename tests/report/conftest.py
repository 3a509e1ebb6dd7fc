import json
import random
import shutil
from html.parser import HTMLParser

import pytest

import minigpt
from minigpt import hub
from minigpt.tokenizer.pretrained import GPT2

MARKUP = "</script><script>document.title='ran'</script><img src=x onerror=alert(1)>"
HINDI, CHINESE = "राजा ने किसान से क्षमा माँगी।", "我们在春天的河边读书。"


@pytest.fixture(scope="session")
def texts():
    return {"markup": MARKUP, "hindi": HINDI, "chinese": CHINESE}


@pytest.fixture(autouse=True)
def hide_cached_gpt2(monkeypatch):
    """A report is the same whether or not this machine has GPT-2's vocabulary."""
    monkeypatch.setattr(
        hub,
        "find_cached_file",
        lambda name, file, real=hub.find_cached_file: None if name == GPT2 else real(name, file),
    )


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run on markup, Hindi and Chinese, with so few merges that tokens end inside characters."""
    root, rng = tmp_path_factory.mktemp("report"), random.Random(0)
    (root / "text").mkdir()
    for number in range(12):
        lines = (f"{rng.choice([MARKUP, HINDI, CHINESE])} {rng.randrange(10**6)}" for _ in range(40))
        (root / "text" / f"{number}.txt").write_text("\n".join([MARKUP, *lines]), encoding="utf-8")
    shutil.copy(root / "text" / "0.txt", root / "text" / "copy.txt")
    settings = {
        "tokenizer": {"kind": "bpe", "vocab_size": 280},
        "model": {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 160},
        "train": {"max_steps": 12, "eval_interval": 4, "batch_size": 2, "warmup_steps": 2, "lr": 1e-2},
        "train.device": "cpu",
        "train.precision": "fp32",
        "data.leak_words": 200,
        "auto": False,
    }
    minigpt.fit(root / "text", out=root / "run", settings=settings)
    return root / "run"


@pytest.fixture
def run(trained, tmp_path):
    """A copy to change."""
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def edit_metrics():
    def edit_rows(run, change):
        path = run / "metrics.jsonl"
        rows = change([json.loads(line) for line in path.read_text().splitlines()])
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    return edit_rows


class Page(HTMLParser):
    """A report's words, its section ids, and the data that it hands to its script."""

    def __init__(self, path):
        super().__init__()
        self.sections, self.data, self._text_parts, self._open_tag = [], [], [], (None, {})
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join("".join(self._text_parts).split())

    def handle_starttag(self, tag, attributes):
        self._open_tag = tag, dict(attributes)
        if tag == "section":
            self.sections.append(self._open_tag[1]["id"])

    def handle_endtag(self, tag):
        self._open_tag = None, {}

    def handle_data(self, data):
        tag, attributes = self._open_tag
        if attributes.get("type") == "application/json":
            self.data.append(json.loads(data))
        elif tag not in ("script", "style"):
            self._text_parts.append(data)

    def get_line_points(self, label):
        """The points of each chart line with this label."""
        return [
            line["points"] for each in self.data for line in each.get("lines", []) if line["label"] == label
        ]


@pytest.fixture
def report():
    return lambda *runs, **options: Page(minigpt.write_report(runs, **options))
