import pytest

from grpoctl.inputs.code.imports import imports_hash

FILES = {
    "main.py": "import json, plain\nfrom pack.inner import thing\n\ndef late():\n    from pack import named\n",
    "plain.py": "import main\nimport second\n",
    "second.py": "def broken(:\n",
    "pack/__init__.py": "",
    "pack/inner.py": "from . import near\nfrom ..above import *\n",
    "pack/near.py": "",
    "pack/named.py": "",
    "pack/unused.py": "",
    "above.py": "",
    "unused.py": "",
}


@pytest.mark.parametrize("edited", FILES)
def test_the_hash_changes_with_just_the_modules_that_are_imported(tmp_path, edited):
    (tmp_path / "pack").mkdir()
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    before = imports_hash([tmp_path / "main.py"])
    (tmp_path / edited).write_text(FILES[edited] + "# Edited.\n")
    assert (imports_hash([tmp_path / "main.py"]) == before) == (edited == "main.py" or "unused" in edited)


AGENT = """
import openai, {helper}
def agent(task, llm):
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    client.chat.completions.create(model=llm.model, messages=[dict(role="user", content="Hi")])
    return {helper}.SCALE
"""
REWARD = "import {helper}\ndef reward(completion):\n    return {helper}.SCALE\n"


@pytest.mark.parametrize(("kind", "source"), [("agent", AGENT), ("reward", REWARD)], ids=["agent", "reward"])
def test_runs_across_an_edited_helper_are_not_compared(cli, write, kind, source):
    write("my.py", source.format(helper=f"scale_of_{kind}"))
    write("rows.jsonl", '{"prompt": "a"}\n{"prompt": "b"}\n')
    for scale in (1, 10):
        write(f"scale_of_{kind}.py", f"SCALE = {scale}\n")
        cli("eval", "--data", "rows.jsonl", "--policy", "noop", f"--{kind}", f"my.py:{kind}")
    assert "the code that" in cli.json("compare", "run1", "run2", status=2)["error"]
