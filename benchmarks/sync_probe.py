"""How often the sync probe stops a healthy run of 100 steps, and how often it passes a stale server.

python benchmarks/sync_probe.py [--runs 3000] [--gaps 0.04 0.06]    # simulated
python benchmarks/sync_probe.py --measure [--model ID]              # the rounding that the simulation imitates
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from probe_simulation import Rounding, alarmed_by_12_tokens, false_alarms, misses, server

from grpoctl.rollout.samplers.probes import TOKENS


def describe(name, errors):
    """`errors` has a row for each reply."""
    sizes = np.abs(errors)
    median, rare = np.quantile(sizes, [0.5, 0.99])
    tokens = f"mean {sizes.mean():.3f}, median {median:.3f}, 99th centile {rare:.3f}, largest {sizes.max():.3f}"
    print(f"{name}: {tokens}; deviation between replies {sizes.mean(1).std():.3f}")


def measure(name, replies=64):
    """Sample the probe's replies in bf16, and score them as a learner would."""
    from grpoctl.core.settings import LoraSettings, ModelSettings
    from grpoctl.models.base import describe_base
    from grpoctl.models.policy import Policy
    from grpoctl.rollout.samplers.sampler import Decoding, Request
    from grpoctl.rollout.samplers.server_sync import TEMPERATURE, _logprobs, _prompt
    from grpoctl.session.settings.sampling import local_sampler

    settings = {dtype: ModelSettings(name=name, device="cpu", dtype=dtype) for dtype in ("bf16", "fp32")}
    policies = {dtype: Policy(describe_base(model), model, None, LoraSettings()) for dtype, model in settings.items()}
    sampler, prompt = local_sampler(policies["bf16"]), _prompt(policies["bf16"])
    requests = [Request(object(), prompt, TOKENS, seed, Decoding(TEMPERATURE)) for seed in range(replies)]
    with sampler.serving():
        for request in requests:
            sampler.submit(request)
        while not all(request.finished for request in requests):
            sampler.advance()
    sampled, ids = np.array([request.logprobs for request in requests]), [request.ids for request in requests]
    for dtype, policy in policies.items():
        describe(f"bf16 against {dtype}", sampled - _logprobs(policy, ids))


def simulate(mean, runs):
    rounding = Rounding(mean)
    probes = server(np.random.default_rng(0), rounding)(range(64))
    describe(f"simulated at {mean}", np.array([np.subtract(probe.theirs, probe.ours) for probe in probes]))
    print(f"  judged by 12 tokens, {false_alarms(rounding, 200, alarmed_by_12_tokens)} of 200 runs are stopped")
    print(f"  by the probe, {false_alarms(rounding, runs)} of {runs}")
    print(f"  stale servers that pass: {misses(rounding, 500)} of 1000", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3000)
    parser.add_argument("--gaps", type=float, nargs="+", default=[0.04, 0.06])
    options = parser.parse_args()
    if options.measure:
        return measure(options.model)
    for mean in options.gaps:
        simulate(mean, options.runs)
    return None


if __name__ == "__main__":
    main()
