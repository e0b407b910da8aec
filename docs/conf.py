"""Build the manual with `sphinx-build -W docs build/manual`."""

from sphinx.util.nodes import make_refnode

project = html_title = "jaxnb"
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3
smartquotes_action = "D"  # Convert dashes only, so that quoted values can be copied as code.
default_role = "py:obj"  # Render `name` as code, linked to its reference entry if one exists.

autodoc_member_order = "bysource"
autodoc_typehints = "none"  # Most hints are `Any`. The docstrings state the types and shapes.
toc_object_entries_show_parents = "hide"
# "Returns" sections are prose. By default, Napoleon parses the text before a colon as a type.
napoleon_custom_sections = ["Returns", ("Attributes", "params_style")]


def link_short_name(app, env, node, text):
    """Resolve an unqualified name to the only class with that name, in any module."""
    name = node["reftarget"]
    matches = [
        entry
        for path, entry in env.domains["py"].objects.items()
        if entry.objtype == "class" and not entry.aliased and path.endswith(f".{name}")
    ]
    if node.get("refdomain") == "py" and len(matches) == 1:
        return make_refnode(
            app.builder, node["refdoc"], matches[0].docname, matches[0].node_id, text
        )
    return None


def setup(app):
    app.connect("missing-reference", link_short_name)
