import subprocess
import sys

import pytest
import torch
from rollout.rig import assert_same

from grpoctl.models import logprobs

PEAK_MEMORY = """
import re, sys
from pathlib import Path
sys.path[:] = sys.argv[2:]
from rollout.rig import load, take_gradient, tokens

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

policy = load(sys.argv[1])
before = kilobytes("VmRSS")
policy.network.logprobs([(tokens(4097), range(1, 4097))], 0.7).sum().backward()
print(kilobytes("VmHWM") - before, float(take_gradient(policy.trainable).norm()))
"""


@pytest.mark.parametrize("frozen", [True, False])
def test_chunks_give_the_values_and_gradients_of_one_softmax(frozen):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 50).requires_grad_(not frozen), torch.randn(23, 8, requires_grad=True)
    targets, upstream, sizes = torch.randint(50, (23,)), torch.randn(23), []
    expected = (head(hidden) / 0.7).log_softmax(-1)[range(23), targets]
    head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    ours = logprobs.chosen_logprobs(head, hidden, targets, 0.7, 50, frozen, chunk_logits=4 * 50)
    assert_same(ours, expected)
    for leaf in [hidden] if frozen else [hidden, head.weight]:
        assert_same(
            *(torch.autograd.grad(values @ upstream, leaf, retain_graph=True)[0] for values in (ours, expected))
        )
    assert max(sizes) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_a_large_vocabulary_and_4096_tokens_add_under_1_gb(tiny_models):
    command = [sys.executable, "-c", PEAK_MEMORY, tiny_models(vocab_size=151_936), *sys.path]
    added, gradient = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    print(f"Added {int(added) / 1000:.0f} MB")
    assert float(gradient) > 0
    assert int(added) < 1_000_000  # The logits alone would be 2.5 GB.
