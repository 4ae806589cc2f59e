"""Describe a network that tells two interleaved spirals apart, given a point's x and y."""

import json


# EVOLVE-BLOCK-START
def architecture():
    """Return the hidden layers, in order. The evaluator adds the output layer and trains it all."""
    return [
        {"width": 16, "activation": "relu"},
    ]


# EVOLVE-BLOCK-END

if __name__ == "__main__":
    print(json.dumps(architecture()))
