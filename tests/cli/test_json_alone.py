import json
import os

from grpoctl.cli.outcome import deliver


def test_what_a_subprocess_prints_stays_out_of_the_json(capfd):
    deliver(lambda: {"status": os.system("echo chatter")}, True, print)
    os.system("echo")
    out, err = capfd.readouterr()
    assert (json.loads(out), err) == ({"status": 0}, "chatter\n")
    assert out.count("\n") == 2
