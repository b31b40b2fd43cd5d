"""The manual as a site: sphinx-build -W docs build/site"""

import videoarray

project, release = "videoarray", videoarray.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxarg.ext",
    "sphinxcontrib.mermaid",
]
html_theme, html_title, html_show_copyright = "furo", f"videoarray {release}", False
myst_ref_domains = ["py", "std"]
default_role = "py:obj"  # a name in backticks is a link where it can be one
html_static_path, html_css_files = ["static"], ["command.css"]
myst_heading_anchors, myst_fence_as_directive = 3, ["mermaid"]
autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_mock_imports = ["sleap_io", "sleap_nn"]  # they need torch
napoleon_use_ivar = True
