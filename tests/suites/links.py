"""Fails if a link in the Markdown files that it is given leads to no file, or to no heading."""

import re
import sys
from collections import Counter
from pathlib import Path


def prose(page):
    """The text of a page, with its code blocks left blank."""
    block = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
    return block.sub(lambda found: "\n" * found[0].count("\n"), page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them: a heading that comes again gets a number."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


links = [
    (page, number, link)
    for page in map(Path, sys.argv[1:])
    for number, line in enumerate(prose(page).splitlines(), 1)
    for link in re.findall(r"\]\(([^)\s]+)", line)
    if "://" not in link
]
broken = [place for place in links if not leads_somewhere(place[0], place[2])]
for page, number, link in broken:
    print(f"{page}:{number}: {link} leads nowhere")
print(f"{len(links)} links, {len(broken)} broken")
sys.exit(bool(broken) or not links)
