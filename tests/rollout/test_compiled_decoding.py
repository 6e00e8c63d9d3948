import contextlib
import gc
import logging
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rollout.rig import load, tokens

from grpoctl.core.settings import LoraSettings, ModelSettings
from grpoctl.models.base import describe_base
from grpoctl.models.decoding import proof, step
from grpoctl.models.decoding.compiled import CompiledDecoder
from grpoctl.models.decoding.pool import Pool, PoolStore
from grpoctl.models.decoding.proof import prove_step
from grpoctl.models.devices.half_lora import compute_lora_in_base_precision
from grpoctl.models.policy import Policy
from grpoctl.models.snapshot import catch_up, snapshot
from grpoctl.rollout.samplers.sampler import Decoding, Request
from grpoctl.rollout.samplers.tree_sampler import TreeSampler
from grpoctl.session.settings.sampling import local_sampler


@pytest.fixture
def tiny_model(tiny_models):
    return tiny_models(num_hidden_layers=1)  # Tracing takes seconds for each.


@pytest.fixture(autouse=True)
def fresh_compiler(caplog):
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "grpoctl")


class Device:
    """A compiler back end, and CUDA graphs on a CPU: a capture computes nothing, and a replay has its very tensors."""

    def __init__(self, monkeypatch, backend="eager"):
        self.compiles, self.replays, self.capturing, self.refusal, self.backend = 0, 0, None, None, backend
        stream = SimpleNamespace(wait_stream=lambda other: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
        monkeypatch.setattr(torch.cuda, "graph", self.capture)
        self.stream = stream

    def __call__(self, graph, examples):
        assert self.capturing is None
        self.compiles += 1
        compiled = torch._dynamo.lookup_backend(self.backend)(graph, examples)

        def run(*arguments):
            if self.capturing is None:
                return compiled(*arguments)

            def replay():
                self.replays += 1
                compiled(*arguments)

            self.capturing.replay = replay
            return ()

        return run

    @contextlib.contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        if self.refusal:
            raise self.refusal
        self.capturing = graph
        yield
        self.capturing = None

    def sampler(self, network):
        proven = prove_step(network, self)
        assert proven.step.obstacle is None
        proven.step._stream = self.stream
        return TreeSampler(network, CompiledDecoder(network, proven.step))


def converse(sampler, steps, prompt_lengths=(1, 30, 240, 500)):
    """Groups come at random, and their members go on for several turns. Gives the requests and the tokens computed."""
    draw, requests, before = random.Random(0), [], sampler.network.tokens_computed

    def submit(stream, context):
        decoding = draw.choice([Decoding(), Decoding(temperature=0.7, top_p=0.9)])
        requests.append(Request(stream, context, draw.randint(1, 30), len(requests), decoding))
        sampler.submit(requests[-1])

    with sampler.serving():
        for number in range(steps):
            if number % 23 == 0 or all(request.finished for request in requests):
                prompt = tokens(prompt_lengths[number % len(prompt_lengths)], number)
                for _ in range(draw.randint(1, 14)):
                    submit(object(), prompt)
            for request in sampler.advance():
                if draw.random() < 0.4:
                    submit(request.stream, [*request.context, *request.ids, *tokens(draw.randint(0, 9), number)])
                else:
                    sampler.release(request.stream)
    return requests, sampler.network.tokens_computed - before


def assert_as_plain(sampler, steps):
    (ours, computed), (plain, needed) = converse(sampler, steps), converse(TreeSampler(sampler.network), steps)
    assert [request.ids for request in ours] == [request.ids for request in plain]
    logprobs = [[value for request in requests for value in request.logprobs] for requests in (ours, plain)]
    np.testing.assert_allclose(*logprobs, atol=5e-5)
    assert computed == needed  # So prefixes are shared as much.
    return logprobs[0]


def test_one_graph_gives_the_plain_tokens_over_200_steps_and_after_an_update(tiny_models, monkeypatch, caplog):
    policy, device, shapes = load(tiny_models("qwen3")), Device(monkeypatch, "aot_eager"), set()
    sampler, send = device.sampler(policy.network), CompiledDecoder._step
    monkeypatch.setattr(
        CompiledDecoder, "_step", lambda self, nodes: shapes.add(step.lay_out(nodes).shape) or send(self, nodes)
    )
    assert_as_plain(sampler, 200)
    assert device.replays > 150
    assert len({rows for rows, _ in shapes}) > 1
    assert len({length for _, length in shapes}) > 2
    before = assert_as_plain(sampler, 8)
    with policy.training():
        policy.assign({name: weight.detach() * 2 for name, weight in policy.trainable.items()})
    with ThreadPoolExecutor() as other_thread:
        assert other_thread.submit(assert_as_plain, sampler, 8).result() != pytest.approx(before, abs=1e-2)
    assert device.compiles == 1
    assert "not compiled" not in caplog.text


def test_turning_on_gradient_checkpointing_keeps_the_compiled_step(tiny_model, monkeypatch, caplog):
    policy, device = load(tiny_model), Device(monkeypatch)
    sampler = device.sampler(policy.network)
    policy.enable_gradient_checkpointing()
    assert_as_plain(sampler, 8)
    assert device.replays
    assert "not compiled" not in caplog.text


@pytest.mark.parametrize(("model", "lora"), [({"dtype": "bf16"}, False), ({"load_in_4bit": True}, True)], ids=str)
def test_the_step_proves_itself_in_half_precision_and_in_4_bits(tiny_model, model, lora):
    settings = ModelSettings(name=tiny_model, device="cpu", **{"dtype": "fp32"} | model)
    policy = Policy(describe_base(settings), settings, None, LoraSettings(enabled=lora))
    weights = {name: weight.clone() for name, weight in policy.trainable.items()}
    proven = prove_step(policy.network, "eager")
    assert proven.step.obstacle is None
    assert proven.gap < 0.03
    torch.testing.assert_close(policy.trainable, weights, atol=0, rtol=0)


def test_the_step_follows_a_snapshot_whose_lora_computes_as_on_a_gpu(tiny_model, monkeypatch):
    policy = load(tiny_model, dtype="bf16")
    compute_lora_in_base_precision(policy.network.model)
    older, device = snapshot(policy), Device(monkeypatch)
    sampler = device.sampler(older.network)
    before = converse(sampler, 4)[0][0].logprobs
    policy.assign({name: weight.detach() * 3 for name, weight in policy.trainable.items()})
    assert converse(sampler, 4)[0][0].logprobs == before
    catch_up(older, policy)
    assert converse(sampler, 4)[0][0].logprobs[1:] != before[1:]
    assert device.compiles == 1


def no_compiler(graph, examples):
    raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


def freezing(graph, examples):
    frozen = {}

    def run(*arguments):
        weights = {n: value.clone() for n, value in enumerate(arguments) if isinstance(value, torch.nn.Parameter)}
        return graph(*(frozen.setdefault(n, weights[n]) if n in weights else a for n, a in enumerate(arguments)))

    return run


@pytest.mark.parametrize(("backend", "cause"), [(no_compiler, "C compiler"), (freezing, "away from the plain step")])
def test_a_step_that_fails_its_proof_is_dropped_with_one_line(tiny_model, monkeypatch, caplog, backend, cause):
    policy = load(tiny_model)
    monkeypatch.setattr(proof, "prove_step", lambda network: prove_step(network, backend))
    for _ in range(2):
        assert_as_plain(local_sampler(policy, True), 4)
    (line,) = [message for message in caplog.messages if "not compiled" in message]
    assert cause in line
    assert "\n" not in line
    network = weakref.ref(policy.network)
    del policy
    gc.collect()
    assert network() is None


def test_a_capture_that_is_refused_later_loses_no_token(tiny_model, monkeypatch, caplog):
    device = Device(monkeypatch)
    sampler = device.sampler(load(tiny_model).network)
    device.refusal = RuntimeError("operation not permitted when stream is capturing")
    assert_as_plain(sampler, 12)
    assert caplog.text.count("not compiled") == 1


def test_a_cpu_compiles_nothing_unless_asked(tiny_model, monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    assert converse(local_sampler(load(tiny_model), None), 2)[0][0].ids


def test_long_paths_are_spread_over_steps_with_ancestors_first():
    lengths = [40_000, *[100] * 64, *range(5000, 5070)]
    batches = list(step.batches([(0, np.zeros(length, dtype=np.int64)) for length in lengths]))
    assert [len(path) for batch in batches for _, path in batch] == sorted(lengths)
    assert [len(batch) for batch in batches] == [64, 32, 32, 7]


def test_the_pool_reuses_the_slots_of_trees_that_are_gone_and_stays_near_its_need():
    pool, draw, stores, peak = Pool(), random.Random(0), [], 0
    for _ in range(400):
        stores = [*stores[-7:], PoolStore(pool)]
        stores[draw.randrange(len(stores))].add(draw.randrange(2000))
        slots = np.concatenate([store.slots for store in stores])
        peak = max(peak, len(slots))
        assert len(set(slots.tolist()) - {0}) == len(slots)
    assert peak < pool.size <= 1.26 * peak


@pytest.mark.parametrize("wanted", [True, False])
def test_sampler_compile_decides_whether_a_run_asks_for_the_compiled_step(cli, letters, monkeypatch, wanted):
    asked = []
    monkeypatch.setattr("grpoctl.models.decoding.proof.proven_decoder", asked.append)
    cli("collect", *letters, "--set", "rollout.max_tasks=1", "--set", f"sampler.compile={wanted}")
    assert bool(asked) == wanted
