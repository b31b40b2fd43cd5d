import ast
from pathlib import Path

import videoarray

PACKAGE = Path(videoarray.__file__).parent
# Each of these may import only from itself and from those before it.
LAYERS = (
    "_model",
    "_legacy",
    "_runtime",
    "_code",
    "_bitstream",
    "_io",
    "_stores",
    "_planning",
    "_pixels",
    "_decoding",
    "_tiff",
    "_scanning",
    "_reading",
    "_audio",
    "_expressions",
    "_views",
    "_array",
    "_sample",
    "_frame_source",
    "_video_sets",
    "_jobs",
    "_apply",
    "_table",
    "_writing",
    "_player",
    "__init__",
    "_apps",
    "pims",
    "sleap",
    "__main__",
)


def imports():
    """Module to the modules of the package that it imports, at any depth of the code."""
    modules = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, path in modules.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
        graph[module] = {name.removeprefix("videoarray.") for name in named if "." in name} & modules.keys()
    return graph


def test_imports_run_one_way():
    graph = imports()
    assert "_reading.opened_video" in graph["_array"]
    for module, used in graph.items():
        for other in used:
            assert LAYERS.index(other.split(".")[0]) <= LAYERS.index(module.split(".")[0]), (
                f"{module} imports {other}"
            )
    while leaves := [module for module, used in graph.items() if not used & graph.keys()]:
        graph = {module: used for module, used in graph.items() if module not in leaves}
    assert not graph, f"a cycle among {sorted(graph)}"


def test_nothing_is_public_by_accident():
    names = {
        "apply",
        "Clips",
        "imread",
        "imwrite",
        "show",
        "to_table",
        "Info",
        "Report",
        "VideoArray",
        "map_frames",
        "map_videos",
        "open_results",
        "sample_video",
        "VideoError",
        "DecodeError",
        "DecodeWarning",
    }
    assert (
        set(videoarray.__all__) - {"__version__"}
        == names
        == {name for name in vars(videoarray) if name[0] != "_"} - {"pims", "sleap"}
    )
    members = "shape dtype ndim size times frame_at locate keyframes fps info check close"
    members += " to_dask to_xarray to_virtual_zarr batches segments audio"
    assert {name for name in dir(videoarray.VideoArray) if name[0] != "_"} == set(members.split())
    assert (PACKAGE / "py.typed").exists()


def test_every_class_says_what_it_is():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py"))
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert classes and [node.name for node in classes if not ast.get_docstring(node)] == []
