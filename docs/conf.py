"""Sphinx settings: `uv run --group docs sphinx-build -W docs docs/_build`."""

import shutil
from pathlib import Path

here = Path(__file__).parent  # Sphinx reads nothing outside it
shutil.copytree(here.parent / "notebooks", here / "notebooks", dirs_exist_ok=True)

project = "sbmtl"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
nb_execution_mode = "off"  # the notebooks hold their output
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
napoleon_custom_sections = [("Attributes", "params_style")]
html_theme = "furo"
html_title = "sbmtl"
html_show_copyright = False
