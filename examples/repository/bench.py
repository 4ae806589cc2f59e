import sys
from random import Random

from words import most_common

random = Random(int(sys.argv[1]) if sys.argv[1:] else 0)  # another seed gives other inputs
print(most_common(" ".join(f"w{random.randrange(1_500)}" for _ in range(20_000)), 10))
