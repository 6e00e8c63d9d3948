"""A tool loop on the `openai` client. Nothing in it knows of grpoctl."""

import json
from typing import Any

from airport import INSTRUCTIONS, find_flight, find_gate
from openai import OpenAI


def schema(name: str, description: str, argument: str) -> Any:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


FUNCTIONS: dict[str, Any] = {"find_flight": find_flight, "find_gate": find_gate}
TOOLS = [
    schema("find_flight", "Give the flight of a booking.", "booking"),
    schema("find_gate", "Give the gate of a flight.", "flight"),
]


def agent(task: dict[str, Any], llm: Any) -> str:
    messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task["prompt"]}]
    with OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        while True:
            reply = client.chat.completions.create(model=llm.model, messages=messages, tools=TOOLS).choices[0].message
            if not reply.tool_calls:
                return reply.content or ""
            messages.append(reply)
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": run(call)})


def run(call: Any) -> str:
    try:
        return str(FUNCTIONS[call.function.name](**json.loads(call.function.arguments)))
    except (KeyError, TypeError) as error:  # The model's mistake, which it is shown.
        return json.dumps({"error": repr(error)})
