"""A small environment, and agents that follow a script."""

from evograft import Environment, Task, ToolAgent, scripted, tool


class Tally(Environment):
    def tasks(self):
        return [Task(f"Reach {n}.", n) for n in range(1, 21)]

    def create(self, task):
        self.total = 0

    def observe(self):
        return f"The total is {self.total}."

    @tool
    def add(self, amount: int) -> int:
        """Add to the total."""
        if amount < 0:
            raise ValueError("It only goes up.")
        self.total += amount
        return self.total

    def evaluate(self, task, answer):
        return self.total == task.gold


def agent(replies, environment=Tally, **options):
    return ToolAgent(scripted(replies), environment, **{"tool_calls": "text", **options})


def sent(agent):
    """Each request, as one text."""
    return ["\n".join(str(m["content"]) for m in r.messages) for r in agent.model.requests]


def skill(name, body, more=""):
    return f"---\nname: {name}\ndescription: For {name}.\n{more}---\n{body}\n"
