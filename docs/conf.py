"""Sphinx settings: `uv run --group docs sphinx-build -W docs docs/_build`."""

project = "sbmtl"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
napoleon_custom_sections = [("Attributes", "params_style")]
html_theme = "furo"
html_title = "sbmtl"
html_show_copyright = False
