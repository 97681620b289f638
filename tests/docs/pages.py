"""Reads the manual's pages."""

import re

from tests.support import ROOT

FIRST = [ROOT / "README.md", ROOT / "docs/getting-started.md"]
PAGES = [*FIRST, *sorted({*ROOT.glob("docs/*.md"), ROOT / "CHANGELOG.md"} - {*FIRST})]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def blocks(page):
    """Each code block's language and text."""
    return BLOCK.findall(page.read_text())


def file_added_to(code):
    return next(iter(re.findall(r"\A# Add to (\S+)", code)), None)


def with_section(text, name, body):
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`."""
    before, opening, rest = text.partition(f"<!-- {name} -->\n")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    assert opening and closing, name
    return f"{before}{opening}{body}\n{closing}{after}"


def table(heading, rows):
    lines = [
        f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |" for row in (heading, *rows)
    ]
    return "\n".join([lines[0], "|" + "---|" * len(heading), *lines[1:]])
