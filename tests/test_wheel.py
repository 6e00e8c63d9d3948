"""The other tests run on an editable install, which finds files that a wheel may lack."""

import shutil
import subprocess
import sys
import zipfile

from pages import ROOT

PLACES = {"grpoctl": "grpoctl", "envs": "grpoctl/envs", "rewards": "grpoctl/rewards", "templates": "grpoctl/templates"}


def test_the_wheel_holds_every_module_recipe_and_part_of_the_page_and_nothing_else(tmp_path):
    unshipped = shutil.ignore_patterns("__pycache__", ".*", "ruff.toml")
    wanted = set()
    for folder, place in PLACES.items():
        copy = shutil.copytree(ROOT / folder, tmp_path / folder, ignore=unshipped)
        wanted |= {f"{place}/{file.relative_to(copy)}" for file in copy.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
    assert {"grpoctl/templates/page/main.js", "grpoctl/templates/recipes/demo.toml"} <= wanted
