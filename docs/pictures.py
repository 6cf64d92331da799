"""Draw the manual's pictures from its own examples: `python docs/pictures.py [PAGE ...]`.

A page's Python blocks run as one program, up to the last that saves a figure. Each figure goes to docs/images.
"""

import re
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SAVED = re.compile(r'savefig\("(.+?\.png)"')
STYLE = {"figure.figsize": (6.4, 3.2), "figure.constrained_layout.use": True, "font.size": 9}


def draw_page_figure(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    while blocks and not SAVED.search(blocks[-1]):
        blocks.pop()
    program = "\n".join(blocks)
    with TemporaryDirectory() as directory, chdir(directory), plt.rc_context(STYLE):
        exec(compile(program, str(page), "exec"), {"__name__": "__main__"})
        for name in SAVED.findall(program):
            # A palette makes the file a third of the size.
            with Image.open(name) as picture:
                picture.quantize(128, Image.Quantize.FASTOCTREE).save(DOCS / "images" / name, optimize=True)
    plt.close("all")


if __name__ == "__main__":
    plt.switch_backend("agg")
    for page in sorted(DOCS.rglob("*.md")):
        if page.stem in sys.argv[1:] or len(sys.argv) == 1:
            draw_page_figure(page)
