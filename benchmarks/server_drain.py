"""Turns a second that the rollout engine takes from a server that answers at once.

    python benchmarks/server_drain.py [--episodes 512] [--turns 8] [--concurrency 64] [--reply 32]

The engine, the chat template, the sampler and HTTP are real. The server is a process that gives one fixed reply.
"""

import argparse
import json
import multiprocessing
import socket
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def answer_at_once(listener, tokens):
    choice = {"token_ids": [70] * (tokens - 1) + [2], "logprobs": {"token_logprobs": [-1.0] * tokens}}
    text = json.dumps({"data": [{"id": "base"}], "choices": [choice]})

    async def answer(request):
        await request.read()
        return web.Response(text=text)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None, backlog=1024)


def drain(url, options):
    from rollout.rig import blanks, play, talk
    from tiny import IM_END, tokenizer

    from grpoctl.rollout.chat import Chat
    from grpoctl.rollout.players import Model
    from grpoctl.rollout.samplers.sampler import Decoding
    from grpoctl.rollout.samplers.server_sampler import ServerSampler
    from grpoctl.rollout.samplers.servers import Vllm

    no_sync, stops = SimpleNamespace(adapter=None, update=lambda *_: None), frozenset({IM_END})
    with closing(Vllm(url, 60)) as server:
        sampler = ServerSampler([server], no_sync, lambda: None, nullcontext, local=None)
        model = Model(Chat(tokenizer(), stops, 8192), sampler, Decoding(stop_ids=stops), options.reply)
        wanted, began = blanks(samples=options.episodes), time.perf_counter()
        played = play(talk(options.turns), model, wanted, max_turns=options.turns, max_concurrency=options.concurrency)
        return sum(len(episode.turns) for episode in played), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"episodes": 512, "turns": 8, "concurrency": 64, "reply": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        multiprocessing.Process(target=answer_at_once, args=(listener, options.reply), daemon=True).start()
        turns, seconds = drain(f"http://127.0.0.1:{listener.getsockname()[1]}", options)
    print(f"{turns} turns in {seconds:.2f} s: {turns / seconds:.0f} a second")


if __name__ == "__main__":
    main()
