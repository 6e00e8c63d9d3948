import torch

from grpoctl.rollout.samplers.picking import pick_tokens
from grpoctl.rollout.samplers.sampler import Decoding, Request

DECODINGS = [
    Decoding(),
    Decoding(temperature=0),
    Decoding(temperature=0.5),
    Decoding(top_k=2),
    Decoding(top_p=0.1),
    Decoding(min_p=0.5),
]


def test_requests_in_one_batch_each_get_what_their_own_decoding_gives_alone():
    logits = torch.randn(4, 700, generator=torch.Generator().manual_seed(0))
    together, alone = ([Request(None, (), 1, seed, DECODINGS[seed % 6]) for seed in range(24)] for _ in range(2))
    rows = [seed // 6 for seed in range(24)]
    pick_tokens(logits, rows, together)
    for row, request in zip(rows, alone, strict=True):
        pick_tokens(logits[row, None], [0], [request])
    assert [(r.ids, r.logprobs) for r in together] == [(r.ids, r.logprobs) for r in alone]
    assert [request.ids for request in together[1::6]] == logits.argmax(-1, keepdim=True).tolist()
