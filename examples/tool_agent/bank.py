from evograft import Environment, tool


class Bank(Environment):
    def create(self, task):
        self.cents = 0

    @tool
    def pay(self, amount: int) -> str:
        """Pay a bill."""
        self.cents += amount
        return "Paid."

    def evaluate(self, task, answer):
        return self.cents == int(task.gold)
