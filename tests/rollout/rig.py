"""What the tests of the network, the rollout and the learner share: policies, episodes, and stock forward passes."""

import contextlib
import random

import torch
from peft import LoraConfig, get_peft_model
from tiny import IM_END, tokenizer
from transformers import AutoModelForCausalLM

from grpoctl.core.env import Env, Step
from grpoctl.core.episode import Episode, Turn
from grpoctl.core.messages import Message
from grpoctl.core.settings import (
    GrpoSettings,
    LoraSettings,
    ModelSettings,
    RolloutSettings,
    TeacherSettings,
    TrainSettings,
)
from grpoctl.core.task import Task
from grpoctl.learning.learner import Learner
from grpoctl.learning.objectives.grpo import Grpo, GrpoBatch, GrpoData
from grpoctl.models.base import describe_base
from grpoctl.models.policy import Policy
from grpoctl.rollout.chat import Chat
from grpoctl.rollout.engine import Engine, Setup
from grpoctl.rollout.players import Model
from grpoctl.rollout.samplers.row_sampler import RowSampler
from grpoctl.rollout.samplers.sampler import Decoding
from grpoctl.rollout.samplers.tree_sampler import TreeSampler

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(folder, share=True, lora=True, dtype="fp32"):
    """A trainable policy that has moved away from its start, the same way every time."""
    settings = ModelSettings(name=folder, device="cpu", dtype=dtype, share_prefixes=share)
    shape = LoraSettings(enabled=lora, r=4, alpha=8, targets=LAYERS)
    policy = Policy(describe_base(settings), settings, None, shape)
    stream = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in policy.trainable.values():
            parameter += 0.03 * torch.randn(parameter.shape, generator=stream)
    return policy


def stock(policy):
    """The same weights in stock transformers and PEFT, with eager attention, and those that train by our names."""
    model = AutoModelForCausalLM.from_pretrained(policy.base.name, attn_implementation="eager")
    wrapped = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=LAYERS)) if policy.peft else model
    weights = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert weights.keys() == policy.trainable.keys()
    with torch.no_grad():
        for name, parameter in weights.items():
            parameter.copy_(policy.trainable[name])
    return wrapped.eval(), weights


def stock_logprobs(model, rows, temperature=1.0):
    """Row by row, with nothing shared, padded or cached."""
    values = []
    for ids, positions in rows:
        logprobs = (model(input_ids=torch.tensor([ids]), use_cache=False).logits[0] / temperature).log_softmax(-1)
        values.append(logprobs[[p - 1 for p in positions], [ids[p] for p in positions]])
    return torch.cat(values)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def take_gradient(weights):
    gradient = flat(torch.zeros_like(w) if w.grad is None else w.grad for w in weights.values())
    for weight in weights.values():
        weight.grad = None
    return gradient


def assert_same(ours, theirs, tolerance=1e-5):
    """Relative to the whole tensor, which must not be 0: small gradients would pass any absolute bound."""
    assert ours.shape == theirs.shape
    assert theirs.norm() > 0
    assert float((ours.detach() - theirs.detach()).norm() / theirs.detach().norm()) < tolerance


def tokens(count, *seed):
    stream = random.Random(repr(seed))
    return tuple(stream.randrange(3, 259) for _ in range(count))


def episode(reward, *sizes, task=0, sample=0, restart=False, outcome="finished"):
    """`sizes` are each turn's (shown, sampled) lengths. The members of a task share the first prompt."""
    turns = []
    for index, (shown, sampled) in enumerate(sizes or [(9, 3 + (sample + 2 * task) % 5)]):
        prompt = tokens(shown, task, index, index and sample)
        reply = tokens(sampled, "reply", task, index, sample)
        turns.append(Turn(prompt, reply, (-5.0,) * sampled, restart or not index))
    return Episode(Task(str(task)), group=task, sample=sample, turns=tuple(turns), reward=reward, outcome=outcome)


def groups_of(rewards, *sizes, **options):
    return [
        [episode(reward, *sizes, task=task, sample=sample, **options) for sample, reward in enumerate(group)]
        for task, group in enumerate(rewards)
    ]


def rows_of(episodes):
    return [row for member in episodes for row in member.contexts()]


def sampled_logprobs(episodes):
    return torch.tensor([logprob for member in episodes for turn in member.turns for logprob in turn.logprobs])


def make_learner(policy, temperature=1.0, max_length=16, **settings):
    grpo = {name: settings.pop(name) for name in list(settings) if name in GrpoSettings.model_fields}
    rollout = RolloutSettings(temperature=temperature, max_new_tokens=max_length, max_turns=1)
    return Learner(policy, Grpo(GrpoSettings(**grpo), rollout, TeacherSettings()), TrainSettings(**settings))


def update(learner, groups, learning_rate, beta, off_policy=False):
    return learner.update(GrpoData(groups, beta, off_policy), learning_rate).metrics


def batch_of(learner, groups, beta=0.0, off_policy=False):
    return GrpoBatch(learner.objective, GrpoData(groups, beta, off_policy), learner)


def accumulate(learner, batch):
    """Add the whole batch's gradient to the parameters, and give its loss."""
    return learner.backward(batch.needed(batch.samples), batch.loss)


def loss_and_gradient(learner, groups, beta=0.0, off_policy=False):
    return accumulate(learner, batch_of(learner, groups, beta, off_policy)), take_gradient(learner.policy.trainable)


def talk(turns=1, restart=False, observation="Go on."):
    """An environment that shows its task's id, then `observation` after each of `turns` replies but the last."""

    class Talk(Env):
        def reset(self, task):
            self.left = turns
            return [Message("user", task.id)]

        def step(self, reply):
            self.left -= 1
            if not self.left:
                return Step(reward=sum(map(str.isalpha, reply.content)), done=True)
            return Step([Message("user", observation)], restart=restart)

    return Talk


def blanks(tasks=("Hi",), samples=1):
    return [Episode(Task(t), group=g, sample=s) for g, t in enumerate(tasks) for s in range(samples)]


def engine_of(make_env, player, limits, seed=0):
    return Engine({None: Setup(make_env, player, limits)}, seed)


def play(make_env, player, wanted=None, seed=0, **limits):
    played = engine_of(make_env, player, RolloutSettings(**limits), seed).play(wanted or blanks())
    return sorted(filter(None, played), key=lambda member: (member.group, member.sample))


def local(policy, max_new_tokens=6, **decoding):
    network, chat = policy.network, Chat(policy.base.tokenizer, policy.base.stop_ids, 8192)
    sampler = TreeSampler(network) if network.shares_prefixes else RowSampler(network)
    return Model(chat, sampler, Decoding(**{"stop_ids": chat.stop_ids} | decoding), max_new_tokens)


class Dictated:
    """A sampler that gives each episode's turns the ids in `replies`, and keeps the contexts that it was shown."""

    def __init__(self, replies):
        self.replies, self.contexts, self.waiting, self.streams = replies, [], [], {}

    def serving(self):
        return contextlib.nullcontext()

    def submit(self, request):
        self.contexts.append(list(request.context))
        self.waiting.append(request)

    def advance(self):
        finished, self.waiting = self.waiting, []
        for request in finished:
            turn = self.streams[request.stream] = self.streams.get(request.stream, -1) + 1
            reply = iter(self.replies[turn % len(self.replies)])
            while not request.finished:
                request.ids.append(next(reply))
                request.logprobs.append(-1.0)
        return finished

    def release(self, stream):
        del self.streams[stream]


def dictated(*replies, words=None, stop_ids=(IM_END,), max_context=8192, max_new_tokens=64):
    chat = Chat(words or tokenizer(), frozenset(stop_ids), max_context)
    return Model(chat, Dictated(replies or [[70, IM_END]]), Decoding(stop_ids=chat.stop_ids), max_new_tokens)
