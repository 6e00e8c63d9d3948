"""A tiny model that has learnt by heart to answer anything with a call of `pick`, for a digit that it draws."""

import functools
import json
import random

from tiny import IM_END, make_model

PICK = {
    "name": "pick",
    "description": "Take one.",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
}
MIN_P = 0.05  # Sampled with this, it makes no slips.


@functools.cache
def make_tool_model(root):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from grpoctl import Message
    from grpoctl.rollout.chat import Chat
    from grpoctl.rollout.tools import with_tools

    start = make_model(root)
    model, words = AutoModelForCausalLM.from_pretrained(start), AutoTokenizer.from_pretrained(start)
    chat, stream = Chat(words, frozenset([IM_END]), 8192), random.Random(0)
    optimiser = torch.optim.AdamW(model.parameters(), 6e-3, betas=(0.9, 0.95))
    steps = 200
    for step in range(steps):
        asked = "".join(stream.choices("Pick a digit, 0123456789.", k=stream.randrange(1, 40)))
        ids = chat.prompt(with_tools([Message("user", asked)], [PICK]))
        labels = [-100] * len(ids)
        for _ in range(3):
            call = json.dumps({"name": "pick", "arguments": {"n": stream.randrange(10)}})
            reply = [*words.encode(f"<tool_call>{call}</tool_call>"), IM_END]
            shown = chat.continuation(reply, [Message(stream.choice(["tool", "user"]), str(stream.randrange(99)))]).ids
            ids, labels = [*ids, *reply, *shown], [*labels, *reply, *[-100] * len(shown)]
        optimiser.param_groups[0]["lr"] = 6e-3 * min(1, 2 - 2 * step / steps)
        model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.bfloat16().float().save_pretrained(root / "picker")
    words.save_pretrained(root / "picker")
    return str(root / "picker")
