"""Train the architecture that a candidate describes. It never touches the data or the weights."""

import json
import subprocess
import sys
from itertools import pairwise

import numpy as np

MAX_LAYERS, MAX_WIDTH, MAX_PARAMETERS = 4, 64, 3000
STEPS, BATCH, LEARNING_RATE = 400, 64, 0.03
COPIES = 16  # trained side by side and averaged, so that one lucky initialisation cannot win
ACTIVATIONS = {  # each function, and its slope
    "relu": (lambda z: np.maximum(z, 0), lambda z: z > 0),
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "sin": (np.sin, np.cos),
    "abs": (np.abs, np.sign),
    "linear": (lambda z: z, np.ones_like),
}


def evaluate(path):
    layers = [*checked(run(path)), {"width": 1, "activation": "linear"}]
    shapes = list(pairwise([2, *(layer["width"] for layer in layers)]))
    parameters = sum((inputs + 1) * outputs for inputs, outputs in shapes)
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"The network has {parameters} parameters; the limit is {MAX_PARAMETERS}.")

    rng = np.random.default_rng()  # unseeded, so there is no fixed data to fit the design to
    network = Network(shapes, [layer["activation"] for layer in layers], rng)
    network.train(*spirals(2000, rng), rng)
    validation, test = (network.accuracies(*spirals(4000, rng)) for _ in range(2))
    return {
        "accuracy": float(validation.mean()),
        "parameters": parameters,
        "objectives": {"accuracy": "max", "parameters": "min"},
        "private": {"test_accuracy": float(test.mean())},
        "feedback": f"Over {COPIES} initialisations, validation accuracy ran from "
        f"{validation.min():.3f} to {validation.max():.3f}. Guessing scores 0.5.",
    }


def run(path):
    """The candidate gets a process of its own, and only its last line of JSON comes back."""
    done = subprocess.run(
        [sys.executable, path],
        input="",
        capture_output=True,
        text=True,
        timeout=5,
    )
    if done.returncode:
        raise ValueError(f"The program exited with {done.returncode}:\n{done.stderr[-2000:]}")
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise ValueError("The last line that the program prints must be JSON.") from None


def checked(layers):
    if not isinstance(layers, list) or not 1 <= len(layers) <= MAX_LAYERS:
        raise ValueError(f"Return a list of 1 to {MAX_LAYERS} layers.")
    for i, layer in enumerate(layers):
        if not isinstance(layer, dict) or set(layer) != {"width", "activation"}:
            raise ValueError(f"Layer {i} must have a width, an activation and nothing else.")
        # isinstance would let True pass as 1.
        if type(layer["width"]) is not int or not 1 <= layer["width"] <= MAX_WIDTH:
            raise ValueError(f"The width of layer {i} must be an integer from 1 to {MAX_WIDTH}.")
        if layer["activation"] not in list(ACTIVATIONS):
            raise ValueError(f"The activation of layer {i} must be one of {list(ACTIVATIONS)}.")
    return layers


def spirals(count, rng):
    labels = rng.integers(2, size=(count, 1))
    radius = 4.5 * np.sqrt(rng.random((count, 1)))
    angle = np.pi * (radius + labels)
    points = radius * np.hstack([np.cos(angle), np.sin(angle)]) + rng.normal(0, 0.1, (count, 2))
    return points.astype(np.float32), labels.astype(np.float32)


class Network:
    """Dense layers. The first axis of every weight runs over the independent copies."""

    def __init__(self, shapes, activations, rng):
        self.activations = [ACTIVATIONS[name] for name in activations]
        self.weights = [
            rng.standard_normal((COPIES, inputs, outputs), np.float32) / inputs**0.5
            for inputs, outputs in shapes
        ]
        self.biases = [np.zeros((COPIES, 1, outputs), np.float32) for _, outputs in shapes]

    def forward(self, x):
        """Return the logits, and each layer's input and weighted sum."""
        trace = []
        for w, b, (function, _) in zip(self.weights, self.biases, self.activations, strict=True):
            z = x @ w + b
            trace.append((x, z))
            x = function(z)
        return x, trace

    def gradients(self, points, labels):
        """Of the logistic loss: first for the weights, then for the biases."""
        logits, trace = self.forward(points)
        error = ((1 + np.tanh(logits / 2)) / 2 - labels) / BATCH
        weights, biases = [], []
        for i, (x, z) in reversed(list(enumerate(trace))):
            _, slope = self.activations[i]
            error = error * slope(z)
            weights.insert(0, x.swapaxes(1, 2) @ error)
            biases.insert(0, error.sum(axis=1, keepdims=True))
            error = error @ self.weights[i].swapaxes(1, 2)
        return weights + biases

    def train(self, points, labels, rng):
        """Adam, with a learning rate that falls to zero."""
        state = [(p, np.zeros_like(p), np.zeros_like(p)) for p in self.weights + self.biases]
        for step in range(1, STEPS + 1):
            batch = rng.integers(len(points), size=(COPIES, BATCH))
            gradients = self.gradients(points[batch], labels[batch])
            rate = LEARNING_RATE * (1 - step / STEPS) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            for (values, mean, square), gradient in zip(state, gradients, strict=True):
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient**2 - square)
                values -= rate * mean / (np.sqrt(square) + 1e-8)

    def accuracies(self, points, labels):
        logits, _ = self.forward(points)
        return ((logits > 0) == labels).mean(axis=(1, 2))
