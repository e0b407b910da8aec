"""HTML rendering for notebook displays. Arguments are untrusted plain text, and are escaped."""

from collections.abc import Iterable, Sequence
from html import escape


def render_html(
    *,
    title: str = "",
    preformatted: str = "",
    header: Sequence[str] = (),
    rows: Iterable[Sequence[str]] = (),
    notes: Iterable[str] = (),
) -> str:
    """Escape and render the given elements, in the order of the parameters."""
    elements = [render_element("p", title)] if title else []
    if preformatted:
        elements.append(render_element("pre", preformatted))
    if header:
        head, body = render_row("th", header), "".join(render_row("td", row) for row in rows)
        elements.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
    elements += [render_element("p", note) for note in notes]
    # These classes stop MathJax 2 and 3 from typesetting the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(elements)}</div>'


def render_row(tag: str, values: Sequence[str]) -> str:
    return f"<tr>{''.join(render_element(tag, value) for value in values)}</tr>"


def render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"
