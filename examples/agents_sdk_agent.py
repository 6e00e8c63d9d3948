"""An agent of the OpenAI Agents SDK, which speaks the Responses API."""

import os
from typing import Any

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # Else it uploads every episode to OpenAI.

from agents import Agent, ModelBehaviorError, OpenAIResponsesModel, Runner, function_tool
from airport import INSTRUCTIONS, find_flight, find_gate
from openai import AsyncOpenAI

TOOLS = [function_tool(function, strict_mode=False) for function in (find_flight, find_gate)]


async def agent(task: dict[str, Any], llm: Any) -> str:
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        clerk = Agent("clerk", instructions=INSTRUCTIONS, tools=TOOLS, model=OpenAIResponsesModel(llm.model, client))
        try:
            result = await Runner.run(clerk, task["prompt"], max_turns=None)  # --max-turns is the limit.
        except ModelBehaviorError:  # As for a reply that is cut off. Raising would leave that mistake unscored.
            return ""
    return str(result.final_output)
