from random import Random

from words import most_common

random = Random(0)
print(most_common(" ".join(f"w{random.randrange(1_500)}" for _ in range(20_000)), 10))
