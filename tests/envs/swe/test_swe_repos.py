import dataclasses
import subprocess
import tarfile
import textwrap
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpoctl.envs.swe.bundled import bundled_problems
from grpoctl.envs.swe.tasks import repos
from grpoctl.envs.swe.tasks.project import Project, read_folder
from grpoctl.envs.swe.tasks.requirements import for_tests

from grpoctl import UsageError

on_bubblewrap = pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:The repository has tasks in fewer")

LONE = {"lone.py": "def one():\n    return 1\n", "test_lone.py": "import lone\ndef test(): assert lone.one() == 1"}
LONG = "return sum(number for number in range(100) if number % 2 and number % 3 and number % 5 and number % 7)"
BACKEND = """
    import shutil
    def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
        shutil.copy("{wheel.name}", wheel_directory)
        return "{wheel.name}"
"""
OWN_BACKEND = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'


def names(env):
    return sorted(task.id.rpartition("-")[0] for split in ("train", "val", "test") for task in env.tasks(split))


def wheel(folder, name, files, *headers):
    path, info = folder / f"{name}-1.0-py3-none-any.whl", f"{name}-1.0.dist-info"
    files = files | {
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", *headers, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, text in (files | {f"{info}/RECORD": "".join(f"{member},,\n" for member in files)}).items():
            archive.writestr(member, text)
    return path


@on_bubblewrap
def test_only_stubs_that_import_and_fail_a_steady_test_become_tasks(make_env, make_repo, sandbox_context):
    functions = {"good": "return 1", "unchecked": "return 2", "flaky": "return 3", "wrong": "return 4", "copied": LONG}
    repo = make_repo(
        {
            "pkg/a.py": "".join(f"def {name}():\n    {body}\n" for name, body in functions.items()),
            "pkg/b.py": 'def early():\n    """\n    >>> early()\n    5\n    """\n    return 5\nFIVE = early()\n',
            "tools/aid.py": "def six():\n    return 6\n",
            "notes.txt": LONG,
            "pytest.ini": "[pytest]\naddopts = -x --doctest-modules",
            "tests/test_all.py": """
                import os
                from pkg import a, b
                from tools import aid
                def test_aid(): assert aid.six() == 6
                def test_frozen(): assert a.unchecked() and open(a.__file__).read().endswith('7)\\n')
                def test_wrong(): assert a.wrong() == 0
                def test_good(): assert a.good() == 1
                def test_copied(): assert a.copied()
                def test_early(): assert b.early() == 5
                def test_flaky():
                    os.mkdir("only-once")
                    assert a.flaky() == 3
            """,
        }
    )
    assert names(make_env(sandbox_context, repo=repo)) == ["pkg.a.good"]


@on_bubblewrap
def test_dependencies_are_installed_and_the_project_is_not(play, make_repo, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    source = "import needed\nfrom ._built import N\ndef answer():\n    return needed.N + N + 37\n"
    for name in ("needed", "for_tests", "asked_for"):
        wheel(tmp_path, name, {f"{name}.py": "N = 2"})
    headers = ["Requires-Dist: needed", "Provides-Extra: test", "Requires-Dist: for_tests; extra == 'test'"]
    (tmp_path / "repo").mkdir()
    built = wheel(tmp_path / "repo", "pkg", {"pkg/__init__.py": source, "pkg/_built.py": "N = 3"}, *headers)
    repo = make_repo(
        {
            "pyproject.toml": OWN_BACKEND,
            "backend.py": BACKEND.format(wheel=built),
            "src/pkg/__init__.py": source,
            "tests/test_pkg.py": """
                import asked_for, for_tests, importlib.metadata, pkg
                def test_answer(): assert (pkg.answer(), importlib.metadata.version("pkg")) == (42, "1.0")
                def test_never(): assert pkg.answer() == 0
            """,
        }
    )
    episode = play("pkg.answer", repo=repo, install="asked_for")
    found = episode.say(
        "import needed, pathlib\nfolder = pathlib.Path(needed.__file__).parent\n"
        "[*folder.glob('pkg/**')], search('N . 37'), search('N . 37', folder)"
    )
    assert found == "([], 'No match.', 'No match.')"
    expert = play("pkg.answer", repo=repo, install="asked_for")
    last = expert.step(expert.env.expert())
    assert (last.reward, last.messages[0].content) == (1, "1 passed")


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """Code that leaves the file `escaped` if it runs on the host. pip's only index is `tmp_path`."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return f"import os\nif os.path.isdir({str(tmp_path)!r}): open({str(tmp_path / 'escaped')!r}, 'w')\n"


@on_bubblewrap
def test_no_code_of_the_repository_runs_on_the_host(make_env, make_repo, sandbox_context, tmp_path, trap):
    repo = tmp_path / "repo"
    repo.mkdir()
    wheel(tmp_path, "tool", {"tool.py": ""})
    members = {"lone.py": "", f"lone-1.0.dist-info/{'../' * 20}{tmp_path}/escaped": ""}
    built = wheel(repo, "lone", members, f"Requires-Dist: inner @ {repo.as_uri()}/inner")
    backend = textwrap.dedent(BACKEND.format(wheel=built)).replace("shutil.copy", "import tool; shutil.copy")
    files = {
        "pyproject.toml": OWN_BACKEND,
        "backend.py": f"{trap}{backend}def get_requires_for_build_wheel(config_settings=None): return ['tool']",
        "pip.py": trap,
        "requirements.txt": "-e .\n./inner\n--no-binary :all:",
        "inner/pyproject.toml": OWN_BACKEND,
        "inner/backend.py": trap,
    }
    with pytest.warns(UserWarning) as warned:
        assert names(make_env(sandbox_context, repo=make_repo(LONE | files))) == ["lone.one"]
    assert not (tmp_path / "escaped").exists()
    assert sum("is left out" in str(warning.message) for warning in warned) == 3


@on_bubblewrap
def test_a_dependency_without_a_wheel_is_refused_and_not_built(make_env, make_repo, sandbox_context, tmp_path, trap):
    with tarfile.open(tmp_path / "needed-1.0.tar.gz", "w:gz") as archive:
        archive.add(make_repo({"pyproject.toml": OWN_BACKEND, "backend.py": trap}, "needed"), "needed-1.0")
    with pytest.raises(UsageError, match=r"needed(?s:.*)pip wheel"):
        make_env(sandbox_context, repo=make_repo(LONE | {"requirements.txt": "needed"})).tasks("train")
    assert not (tmp_path / "escaped").exists()


def test_requirement_files_and_extras_are_read_as_pip_reads_them():
    files = {
        "requirements.txt": b"# pinned\r\none==1 \\\r\n  --hash=sha256:00  # why\r\n-r more/base.txt\r\n",
        "more/base.txt": b"two>=2; python_version > '3'\n-r ../requirements.txt\n-e .[fast]",
        "dev.txt": "three\n".encode("utf-16"),
    }
    assert for_tests(Project(files), ["-r", "dev.txt", ".[dev]", "--pre", "four"]) == (
        ["one==1", 'two>=2; python_version > "3"', "three", "--pre", "four"],
        ["test", "tests", "testing", "fast", "dev"],
    )


@on_bubblewrap
def test_a_git_url_is_cloned_once_and_its_history_stays_out(play, make_repo, sandbox_context):
    repo = make_repo(LONE)
    for command in ("init -b other", "add .", "-c user.name=test -c user.email=test@localhost commit -m start"):
        subprocess.run(["git", *command.split()], cwd=repo, check=True, capture_output=True)
    url = f"{repo.as_uri()}#other"
    assert play("lone.one", repo=url).say("list_dir()") == "['lone.py', 'test_lone.py']"
    repo.rename(repo.with_name("gone"))
    later = play("lone.one", repo=url, context=dataclasses.replace(sandbox_context, owner="later"))
    assert later.step(later.env.expert()).reward == 1


@on_bubblewrap
def test_mining_happens_once_even_in_parallel_and_after_an_interruption(make_repo, sandbox_context, monkeypatch):
    repo, mine, calls = make_repo(LONE | {"own.txt": "parallel"}), repos.mine, []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return mine(*arguments)

    monkeypatch.setattr(repos, "mine", counted)
    with pytest.raises(KeyboardInterrupt):
        repos._cached(str(repo), (), sandbox_context)
    with ThreadPoolExecutor(3) as pool:
        indexes = [index for _, index in pool.map(lambda _: repos._cached(str(repo), (), sandbox_context), range(3))]
    assert len(calls) == 2 and [len(index.targets) for index in indexes] == [1, 1, 1]
    (repo / "lone.py").write_text("def one():\n    return 2 - 1\n")
    assert repos._cached(str(repo), (), sandbox_context)[1].targets[0].id != indexes[0].targets[0].id


@on_bubblewrap
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README": ""}, "no Python source"),
        (LONE | {"pyproject.toml": OWN_BACKEND, "backend.py": "1 / 0"}, "did not build.*ZeroDivisionError"),
        (LONE | {"test_lone.py": "import absent"}, r"No module named 'absent'(?s:.*)install=NAME"),
        (LONE | {"test_lone.py": "def test(): pass"}, "gave no task"),
        ({"this.py": LONE["lone.py"], "test_it.py": LONE["test_lone.py"].replace("lone", "this")}, "could copy"),
    ],
)
def test_a_project_that_cannot_be_mined_is_refused_with_the_reason(
    make_env, make_repo, sandbox_context, files, message
):
    with pytest.raises(UsageError, match=message):
        make_env(sandbox_context, repo=make_repo(files)).tasks("train")


def test_a_wrong_path_or_url_is_refused(listing, tmp_path):
    with pytest.raises(UsageError, match="neither a folder nor a git URL"):
        listing(repo=tmp_path / "absent").tasks("train")
    with pytest.raises(UsageError, match="could not clone"):
        listing(repo=(tmp_path / "absent").as_uri()).tasks("train")


def test_copies_of_the_source_secrets_and_links_stay_out_of_the_workspace(make_repo):
    hidden = ".git/HEAD .env a/__pycache__/b.pyc a/b.pyc build/lib/b.py env/pyvenv.cfg env/b.py home/registry.db home/x"
    repo = make_repo(dict.fromkeys([*hidden.split(), "a/b.py", "a/build/c.py"], ""))
    (repo / "link.py").symlink_to(repo / "a/b.py")
    assert [*read_folder(repo)] == ["a/b.py", "a/build/c.py"]


def test_one_project_is_split_by_module_or_else_warns():
    arith = [problem for problem in bundled_problems()["train"] if problem.target.id.startswith("arith.")]
    modules = {split: {item.target.path for item in part} for split, part in repos.split_problems(arith).items()}
    assert modules == {"train": {"arith/basic.py"}, "val": {"arith/compare.py"}, "test": {"arith/primes.py"}}
    with pytest.warns(UserWarning, match="split by task"):
        splits = repos.split_problems([problem for problem in arith if problem.target.path == "arith/basic.py"])
    assert {split: len(part) for split, part in splits.items()} == {"train": 9, "val": 2, "test": 3}
