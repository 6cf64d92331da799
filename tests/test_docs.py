"""The examples of the README and the manual run, each page as one program.

A `python` block is executed, and each line of a `console` block is run as a ketlearn command.
"""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
CODE_BLOCK_PATTERN = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGE_TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.mark.parametrize(
    "page", [page for page, text in PAGE_TEXTS.items() if CODE_BLOCK_PATTERN.search(text)], ids=lambda p: p.stem
)
def test_page_examples_run_without_error(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, block in CODE_BLOCK_PATTERN.findall(PAGE_TEXTS[page]):
        if language == "python":
            exec(compile(block, str(page), "exec"), namespace)
            plt.close("all")
            continue
        for program, *arguments in map(shlex.split, block.replace("\\\n", "").splitlines()):
            result = command(*arguments)
            assert (program, result.code) == ("ketlearn", 0), result.err
