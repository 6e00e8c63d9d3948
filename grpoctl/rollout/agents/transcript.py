"""An agent's exchanges as an episode. They form a tree, which is stored as branches that each have one context."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from ...core.episode import Episode, Turn
from ...core.messages import Message
from ...core.seeds import content_id
from ..gateway.history import Exchange, quoted

Branch = list[Exchange]


def with_exchanges(blank: Episode, waves: Mapping[Exchange, int], answer: str | None) -> Episode:
    """Fill in the messages and tokens. `waves` has each exchange after its earlier one, with its place in time.

    The messages go branch by branch, as the branches began, and end with the `answer` or else the last reply.
    The order of the tokens depends only on their content, so an update does not depend on which request came first.
    """
    if not waves:
        return blank
    branches = _branches(waves)
    tokens = sorted(map(_turns, branches), key=lambda turns: [(len(t.prompt_ids), *vars(t).values()) for t in turns])
    branches.sort(key=lambda branch: (waves[branch[0]], bool(branch[0].earlier), _content(branch[0])))
    messages: list[Message] = []
    starts = []
    for branch in branches:
        starts.append(len(messages))
        messages += branch[0].earlier.conversation() if branch[0].earlier else []
        messages += [message for exchange in branch for message in (*exchange.shown, exchange.message)]
    ending = last_of(waves).message if answer is None else Message("assistant", answer)
    if ending.content != messages[-1].content:
        messages.append(quoted(ending))
    return replace(
        blank,
        messages=tuple(messages),
        turns=tuple(turn for turns in tokens for turn in turns),
        prompt_messages=len(branches[0][0].shown),
        restarts=tuple(starts[1:]),
    )


def last_of(waves: Mapping[Exchange, int]) -> Exchange:
    """The last reply. Of several at once, the one with the longest conversation."""
    latest = max(waves.values())
    return max((e for e in waves if waves[e] == latest), key=lambda e: (len(e.lineage()), _content(e)))


def _branches(exchanges: Collection[Exchange]) -> list[Branch]:
    """Where several go on from one reply, the one that is followed furthest stays in its branch."""
    heights: Counter[Exchange | None] = Counter()
    children: defaultdict[Exchange | None, list[Exchange]] = defaultdict(list)
    for exchange in reversed(list(exchanges)):
        heights[exchange.earlier] = max(heights[exchange.earlier], heights[exchange] + 1)
        children[exchange.earlier].append(exchange)
    branches = [[root] for root in children[None]]
    for branch in branches:  # It grows by the forks that are found.
        while following := children[branch[-1]]:
            if len(following) > 1:
                following.sort(key=lambda exchange: (-heights[exchange], _content(exchange)))
            branch.append(following[0])
            branches += [[fork] for fork in following[1:]]
    return branches


def _turns(branch: Branch) -> list[Turn]:
    """A branch's tokens. What a fork shares with another branch is its prompt, and so is not trained twice."""
    turns = [exchange.turn for exchange in branch if exchange.turn]
    if turns and (earlier := branch[0].earlier):
        turns[0] = replace(turns[0], prompt_ids=(*earlier.context(), *turns[0].prompt_ids), restart=True)
    return turns


def _content(exchange: Exchange) -> tuple[str, str]:
    """An order for exchanges. What was asked comes first, so that the members of a group open alike."""
    reply_ids = exchange.turn.reply_ids if exchange.turn else ()
    return content_id([m.to_dict() for m in exchange.shown]), content_id(exchange.message.content, reply_ids)
