"""Filling the template."""

from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from importlib.resources import files

import jinja2
from markupsafe import Markup

from planner.core.text import printable
from planner.report.render.document import Document
from planner.report.render.html.packing import Blobs, packed
from planner.report.render.html.view import TraceView
from planner.report.render.markup import as_html

_SCRIPTS = ("data", "charts", "groups", "memory", "flame", "blockmap", "arena", "heap", "main")


def as_page(
    title: str,
    document: Document,
    views: Sequence[TraceView],
    bars: Mapping[str, Sequence[tuple[str, int]]] | None = None,
) -> str:
    """`bars` has the charts of a difference: for each heading, labels with their growth."""
    own, blobs = files(__package__), Blobs()
    environment = jinja2.Environment(autoescape=True)
    template = environment.from_string(own.joinpath("page.html").read_text("utf-8"))
    data = {"views": [packed(view, blobs) for view in views], "bars": list((bars or {}).items())}
    plotly = distribution("plotly")
    return template.render(
        title=printable(title),
        summary=Markup(as_html(document)),
        views=[
            {
                "label": printable(view.label),
                "text": Markup(as_html(view.document)),
                "heap_caption": view.heap_caption,
            }
            for view in views
        ],
        data=data,
        blobs=blobs.texts,
        style=Markup(own.joinpath("page.css").read_text("utf-8")),
        library=Markup(files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")),
        licence=plotly.read_text("licenses/LICENSE.txt") or plotly.read_text("LICENSE.txt"),
        scripts=[Markup(own.joinpath(f"{name}.js").read_text("utf-8")) for name in _SCRIPTS],
    )
