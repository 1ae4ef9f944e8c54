"""One HTML page that needs no other file, no network and no script."""

import base64
import html
from collections.abc import Iterable, Mapping
from typing import NewType

from normkit.report.table import Table, printable

# Only the functions here make Html, and each escapes the text that it is given.
Html = NewType("Html", str)

# All under one class, so that a fragment restyles nothing else in a notebook.
_STYLE = """
.normkit { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
  max-width: 68rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere; }
.normkit h1 { font-size: 1.6rem; margin-bottom: .3rem; }
.normkit h2 { font-size: 1.15rem; margin-top: 2rem; }
.normkit .scroll { overflow-x: auto; }
.normkit .scroll + .scroll { margin-top: 1.5rem; }
.normkit table { border-collapse: collapse; font-variant-numeric: tabular-nums;
  overflow-wrap: normal; }
.normkit th, .normkit td { padding: .35rem 1.3rem .35rem 0; text-align: left;
  border-bottom: 1px solid #dde1e8; }
.normkit th { border-bottom-color: #1c2330; }
.normkit .number { text-align: right; white-space: nowrap; }
.normkit .figures { display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); }
.normkit figure { margin: 0; }
.normkit img { width: 100%; }
.normkit figcaption, .normkit li, .normkit .card p { color: #4a5568; }
.normkit .card { border-left: 3px solid #d9822b; margin: 1rem 0; padding-left: 1rem; }
.normkit .card p { margin: .2rem 0; }
.normkit code { background: #f1f3f7; color: #1c2330; padding: .1rem .3rem; font-size: .9em; }
.normkit summary { cursor: pointer; font-weight: 600; margin: .6rem 0; }
"""


def _escape(text: str) -> str:
    return html.escape(printable(text))


def heading(text: str) -> Html:
    return Html(f"<h2>{_escape(text)}</h2>")


def paragraph(text: str) -> Html:
    return Html(f"<p>{_escape(text)}</p>")


def bullets(items: Iterable[str]) -> Html:
    return Html(f"<ul>{''.join(f'<li>{_escape(item)}</li>' for item in items)}</ul>")


def card(title: str, lines: Iterable[str], code: str) -> Html:
    body = "".join(map(paragraph, lines))
    body += f"<p><code>{_escape(code)}</code></p>" if code else ""
    return Html(f'<div class="card"><b>{_escape(title)}</b>{body}</div>')


def folded(title: str, parts: Iterable[Html]) -> Html:
    """Hide parts until the reader opens them."""
    return Html(f"<details><summary>{_escape(title)}</summary>{''.join(parts)}</details>")


def table(content: Table) -> Html:
    def row(tag: str, cells: Iterable[str]) -> str:
        parts = []
        for index, cell in enumerate(cells):
            kind = ' class="number"' if index in content.numeric else ""
            parts.append(f"<{tag}{kind}>{_escape(cell)}</{tag}>")
        return f"<tr>{''.join(parts)}</tr>"

    rows = [row("th", content.header), *(row("td", cells) for cells in content.rows)]
    return Html(f'<div class="scroll"><table>{"".join(rows)}</table></div>')


def figures(svg_by_caption: Mapping[str, str], *, wide: bool = False) -> Html:
    """Lay out SVG pictures. As images, they cannot share ids or styles with the page."""
    parts = [
        f'<figure><img alt="{_escape(caption)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'
        f"<figcaption>{_escape(caption)}</figcaption></figure>"
        for caption, svg in svg_by_caption.items()
    ]
    return Html("".join(parts) if wide else f'<div class="figures">{"".join(parts)}</div>')


def fragment(title: str, parts: Iterable[Html]) -> Html:
    """Return a page's content with its style, as a notebook takes it."""
    opening = f'<style>{_STYLE}</style><div class="normkit"><h1>{_escape(title)}</h1>'
    return Html("\n".join([opening, *parts, "</div>"]))


def document(title: str, parts: Iterable[Html]) -> str:
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_escape(title)}</title></head>",
        f"<body>{fragment(title, parts)}</body></html>\n",
    ]
    return "\n".join(lines)
