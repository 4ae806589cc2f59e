"""Answers a bike shop's customers with a LangGraph agent that can search the price list."""

import re
import sys
from pathlib import Path

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

SYSTEM = "You answer the customers of a bike shop. Look every price up first."


@tool
def search_prices(query: str) -> str:
    """Searches the shop's price list by keyword.
    Give two or three search words.
    """
    words = re.findall(r"\w{4,}", query.lower())
    lines = Path("prices.txt").read_text().splitlines()
    found = [line for line in lines if any(word in line.lower() for word in words)]
    return found[0] if found else "Nothing was found."


model = ChatOpenAI(model="gpt-6.1-terra").bind_tools([search_prices])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([search_prices]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
state = graph.compile().invoke({"messages": [("system", SYSTEM), ("user", sys.stdin.read())]})
print(state["messages"][-1].content)
