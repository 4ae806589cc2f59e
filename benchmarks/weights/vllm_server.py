"""A loopback server that follows vLLM's protocol for completions and runtime LoRA, on a CPU.

    python -m benchmarks.weights.vllm_server MODEL [--port 8000]

It samples with plain `transformers` and `peft`, and shares no code with evograft. Its routes,
statuses and fields are those of vLLM 0.36.
"""

import argparse
import json
import queue
import threading
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NEUTRAL = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Refusal(Exception):
    pass


class VllmServer(ThreadingHTTPServer):
    """`requests` holds each path and body. `adapters` maps the loaded ones' names to folders."""

    request_queue_size = 256

    def __init__(self, source, name=None, port=0, runtime_lora=True, max_lora_rank=16):
        import torch
        from transformers import AutoModelForCausalLM

        super().__init__(("127.0.0.1", port), Handler)
        self.network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self.name, self.runtime_lora = name or str(source), runtime_lora
        self.max_lora_rank, self.url = max_lora_rank, f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.adapters = [], {}
        self.lock, self.waiting = threading.Lock(), queue.SimpleQueue()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        self.requests.append((path, body))
        if path == "/v1/completions":
            return self.complete(body)
        with self.lock:
            if path == "/v1/load_lora_adapter" and self.runtime_lora:
                return self.load(body["lora_name"], body["lora_path"])
            if path == "/v1/unload_lora_adapter" and self.runtime_lora:
                return self.unload(body["lora_name"])
        raise Refusal(404, {"detail": "Not Found"})

    def load(self, name, folder):
        from peft import PeftModel

        if not (name and folder):
            raise refusal(400, "A name and a path are needed.")
        if name in self.adapters:
            raise refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not (config := Path(folder, "adapter_config.json")).is_file():
            raise refusal(404, f"There is no adapter in {folder}.")
        if (rank := json.loads(config.read_text())["r"]) > self.max_lora_rank:
            raise refusal(500, f"The rank {rank} is above max_lora_rank.")
        if isinstance(self.network, PeftModel):
            self.network.load_adapter(folder, name)
        else:
            self.network = PeftModel.from_pretrained(self.network, folder, name)
        self.adapters[name] = folder
        return "Success"

    def unload(self, name):
        if not self.adapters.pop(name, None):
            raise refusal(404, f"The lora adapter '{name}' cannot be found.")
        self.network.set_adapter([*self.adapters][-1])
        self.network.delete_adapter(name)
        return "Success"

    def complete(self, body):
        """Whichever request gets the lock answers all that are waiting, in batches."""
        if any(body.get(name) != value for name, value in NEUTRAL.items()):
            raise refusal(400, "vLLM would apply the model's own sampling defaults.")
        self.waiting.put((body, result := Future()))
        with self.lock:
            batches = {}
            with suppress(queue.Empty):
                while not result.done():
                    job = self.waiting.get_nowait()
                    batches.setdefault(job[0]["model"], []).append(job)
            for name, jobs in batches.items():
                known = name == self.name or name in self.adapters
                written = self.generate(name, [each for each, _ in jobs]) if known else []
                for number, (_, future) in enumerate(jobs):
                    future.set_result(written[number] if known else None)
        if result.result() is None:
            raise refusal(404, f"The model `{body['model']}` does not exist.")
        tokens, logs = map(list, zip(*result.result(), strict=True))
        choice = {"index": 0, "text": "", "token_ids": body.get("return_token_ids") and tokens}
        choice["logprobs"] = None if body.get("logprobs") is None else {"token_logprobs": logs}
        choice["finish_reason"] = "stop" if tokens[-1] in body["stop_token_ids"] else "length"
        return {"object": "text_completion", "model": body["model"], "choices": [choice]}

    def generate(self, name, bodies):
        """Returns each reply's tokens, with their log-probabilities before the temperature."""
        import torch

        width = max(len(each["prompt"]) for each in bodies)
        padded = [[-1] * (width - len(each["prompt"])) + each["prompt"] for each in bodies]
        prompts, replies = torch.tensor(padded), [[] for _ in bodies]
        generators = [torch.Generator().manual_seed(each["seed"] or 0) for each in bodies]

        def is_done(row):
            body, reply = bodies[row], replies[row]
            has_stopped = bool(reply) and reply[-1][0] in body["stop_token_ids"]
            return has_stopped or len(reply) == body["max_tokens"]

        def choose(_, scores):
            forced = torch.full_like(scores, -torch.inf)
            for row, body in enumerate(bodies):
                token = int(scores[row].argmax())
                if body["temperature"]:
                    chances = (scores[row] / body["temperature"]).softmax(-1)
                    token = int(chances.multinomial(1, generator=generators[row]))
                if not is_done(row):
                    replies[row].append((token, scores[row].log_softmax(-1)[token].item()))
                forced[row, token] = 0
            return forced

        if name in self.adapters:
            self.network.set_adapter(name)
        is_base = self.adapters and name == self.name
        with self.network.disable_adapter() if is_base else nullcontext():
            self.network.generate(
                input_ids=prompts.clamp(min=0),
                attention_mask=prompts >= 0,
                max_new_tokens=max(each["max_tokens"] for each in bodies),
                do_sample=False,
                pad_token_id=0,
                logits_processor=[choose],
                stopping_criteria=[lambda *_: torch.tensor([*map(is_done, range(len(bodies)))])],
            )
        return replies


def refusal(status, message):
    return Refusal(status, {"error": {"message": message, "param": None, "code": status}})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            status, answer = 200, self.server.answer(self.path, body)
        except Refusal as error:
            status, answer = error.args
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    server = VllmServer(options.model, port=options.port)
    print(server.url, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
