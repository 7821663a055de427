"""Opening a page in headless Chromium."""

import subprocess
import tempfile
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

from tests.support.common import needs_program

VOID_TAGS = {"br", "col", "hr", "img", "input", "link", "meta", "wbr"}


@dataclass
class Element:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)  # elements and strings

    @property
    def text(self):
        return "".join(c if isinstance(c, str) else c.text for c in self.children)

    def find_all(self, tag=None, css_class=None, **attributes):
        """The descendants that have this tag, this class and these attributes."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                classes = (child.attributes.get("class") or "").split()
                has_attributes = attributes.items() <= child.attributes.items()
                if tag in (None, child.tag) and css_class in (None, *classes) and has_attributes:
                    found.append(child)
                found += child.find_all(tag, css_class, **attributes)
        return found

    def find(self, tag=None, css_class=None, **attributes):
        return self.find_all(tag, css_class, **attributes)[0]


class TreeBuilder(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attrs):
        element = Element(tag, dict(attrs))
        self.open[-1].children.append(element)
        if tag not in VOID_TAGS:
            self.open.append(element)

    def handle_endtag(self, tag):
        if tag not in VOID_TAGS:
            self.open.pop()

    def handle_data(self, data):
        self.open[-1].children.append(data)


@dataclass
class Page:
    dom: Element  # as the browser built it
    screenshot: Path  # a PNG beside the page
    console: list  # the page's messages, among them anything that its policy blocked


def open_page(path, *, size=(1280, 1600), dark=False):
    path = Path(path).resolve()
    screenshot = path.with_suffix(".png")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            needs_program("chromium"),
            "--headless",
            "--no-sandbox",  # its sandbox refuses root, which CI containers run as
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--no-first-run",
            "--hide-scrollbars",
            "--enable-logging=stderr",
            f"--blink-settings=preferredColorScheme={0 if dark else 1}",
            f"--user-data-dir={profile}",
            f"--window-size={size[0]},{size[1]}",
            f"--screenshot={screenshot}",
            "--dump-dom",
            path.as_uri(),
        ]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    builder = TreeBuilder()
    builder.feed(done.stdout)
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return Page(builder.open[0], screenshot, console)
