"""A LangGraph graph that goes between the model and its tools."""

import os
from typing import Any

os.environ["LANGSMITH_TRACING_V2"] = "false"  # Of the variables that turn tracing on, this one is read first.

from airport import INSTRUCTIONS, find_flight, find_gate
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

TOOLS = [tool(function, parse_docstring=True) for function in (find_flight, find_gate)]


def agent(task: dict[str, Any], llm: Any) -> str:
    model = ChatOpenAI(model=llm.model, base_url=llm.base_url, api_key=llm.api_key).bind_tools(TOOLS)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(TOOLS))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    state = graph.compile().invoke({"messages": [("system", INSTRUCTIONS), ("user", task["prompt"])]})
    return str(state["messages"][-1].text)
