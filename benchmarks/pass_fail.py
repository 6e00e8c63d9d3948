"""The starter's task in one exact format, with no partial credit. The starter model earns no reward on it."""

import json

from grpoctl.envs.extract import Extract

from grpoctl import Message, Step


class PassFail(Extract):
    def step(self, reply: Message) -> Step:
        right = reply.text.strip() == self.expert()
        return Step(reward=float(right), done=True, success=right)

    def expert(self) -> str:
        return json.dumps({"age": str(self.answer["age"]), "name": self.answer["name"]})
