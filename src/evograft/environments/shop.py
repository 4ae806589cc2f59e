"""A bundled environment: a shop's orders and stock, in SQLite."""

from __future__ import annotations

import sqlite3
from random import Random
from typing import Any

from evograft.core.errors import InputError
from evograft.core.task import Action, Score, Task
from evograft.environments.base import Environment, replayed, tool

PRODUCTS = ("kettle", "lamp", "mug", "rug", "stool", "vase")
STREETS = ("Mill Lane", "Quay Road", "Elm Street", "Station Way")
_TABLES = """
CREATE TABLE stock (product TEXT PRIMARY KEY, units INTEGER);
CREATE TABLE orders (
    id INTEGER PRIMARY KEY, customer TEXT, product TEXT, units INTEGER, status TEXT, address TEXT
);
"""
_random = Random(0)
_STOCK = [(product, _random.randint(3, 9)) for product in PRODUCTS]
_ORDERS = [
    (
        101 + n,
        f"C{1 + n // 2}",
        _random.choice(PRODUCTS),
        _random.randint(1, 4),
        ("pending", "delivered")[n % 2],
        f"{_random.randint(1, 40)} {_random.choice(STREETS)}",
    )
    for n in range(60)
]


class Shop(Environment):
    """A shop's back office. A task is solved if the tables end in the right state.

    A task's gold is a list of `[tool, arguments]` that reaches that state, but any calls may be
    used. One rule is not told to the agent: the units of a cancelled order go back into stock.
    """

    def tasks(self) -> list[Task]:
        tasks = []
        for number, customer, product, units, status, _ in _ORDERS:
            order = {"order_id": number}
            if status == "delivered":
                calls = [["receive_return", order], ["refund_order", order]]
                tasks.append(_task("refund", f"Refund the delivered order of {customer}.", calls))
                continue
            calls = [["cancel_order", order], ["add_stock", {"product": product, "units": units}]]
            tasks.append(_task("cancel", f"Cancel order {number}.", calls))
            address = f"{number - 50} {STREETS[number % 3]}"
            calls = [["set_address", {**order, "address": address}]]
            tasks.append(_task("address", f"Send order {number} to {address} instead.", calls))
        for product, units in _STOCK:
            for level in range(10, 35, 5):
                calls = [["add_stock", {"product": product, "units": level - units}]]
                tasks.append(_task("stock", f"Bring the {product} stock up to {level}.", calls))
        return tasks

    def create(self, task: Task) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        self._db.executescript(_TABLES)
        self._db.executemany("INSERT INTO stock VALUES (?, ?)", _STOCK)
        self._db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?)", _ORDERS)

    @tool
    def find_orders(self, customer: str) -> list[dict[str, Any]]:
        """List a customer's orders."""
        return self._query("SELECT * FROM orders WHERE customer = ?", customer)

    @tool
    def set_address(self, order_id: int, address: str) -> dict[str, Any]:
        """Change where a pending order is sent."""
        self._require_order(order_id, "pending")
        self._query("UPDATE orders SET address = ? WHERE id = ?", address, order_id)
        return self._require_order(order_id, "pending")

    @tool
    def cancel_order(self, order_id: int) -> dict[str, Any]:
        """Cancel a pending order."""
        return self._change_status(order_id, "pending", "cancelled")

    @tool
    def receive_return(self, order_id: int) -> dict[str, Any]:
        """Record that a delivered order has come back."""
        return self._change_status(order_id, "delivered", "returned")

    @tool
    def refund_order(self, order_id: int) -> dict[str, Any]:
        """Pay an order back."""
        return self._change_status(order_id, "returned", "refunded")

    @tool
    def get_stock(self, product: str) -> int:
        """Count the units of a product in stock."""
        if not (found := self._query("SELECT units FROM stock WHERE product = ?", product)):
            raise ValueError(f"The products are {', '.join(PRODUCTS)}.")
        return int(found[0]["units"])

    @tool
    def add_stock(self, product: str, units: int) -> int:
        """Add units of a product to the stock."""
        self._query("UPDATE stock SET units = units + ? WHERE product = ?", units, product)
        return self.get_stock(product)

    def evaluate(self, task: Task, answer: str) -> Score | None:
        if task.gold is None:
            return None
        try:
            actions = [Action(name, dict(arguments)) for name, arguments in task.gold]
        except (TypeError, ValueError):
            raise InputError(
                'The gold of a shop task is a list like [["cancel_order", {"order_id": 101}]], '
                f"not {task.gold!r:.60}."
            ) from None
        with replayed(Shop, task, actions) as wanted:
            assert isinstance(wanted, Shop)
            pairs = zip(self._all_rows(), wanted._all_rows(), strict=True)
            faults = [f"{row} should be {right}." for row, right in pairs if row != right]
        return Score(float(not faults), " ".join(faults[:5]))

    def release(self) -> None:
        self._db.close()

    def _all_rows(self) -> list[dict[str, Any]]:
        return [*self._query("SELECT * FROM stock"), *self._query("SELECT * FROM orders")]

    def _query(self, query: str, *values: Any) -> list[dict[str, Any]]:
        return [dict(row) for row in self._db.execute(query, values)]

    def _require_order(self, number: int, status: str) -> dict[str, Any]:
        if not (found := self._query("SELECT * FROM orders WHERE id = ?", number)):
            raise ValueError(f"There is no order {number}.")
        if found[0]["status"] != status:
            raise ValueError(f"Order {number} is {found[0]['status']}, not {status}.")
        return found[0]

    def _change_status(self, number: int, old: str, new: str) -> dict[str, Any]:
        self._require_order(number, old)
        self._query("UPDATE orders SET status = ? WHERE id = ?", new, number)
        return self._require_order(number, new)


def _task(category: str, prompt: str, calls: Any) -> Task:
    return Task(prompt, calls, fields={"category": category})
