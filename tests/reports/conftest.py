from html.parser import HTMLParser

import pytest


class Page(HTMLParser):
    """A page's `tags` with their attributes, its `text` and its `style`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.style = [], "", ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag == "style":
            self.style += data
        else:
            self.text += data


@pytest.fixture
def read_page():
    return Page
