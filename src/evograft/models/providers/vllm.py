"""The provider for a vLLM server that samples a model in training, and loads its adapters."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from evograft.core.artifact import ADAPTER_WEIGHTS, digest
from evograft.core.chat import Reply, Request
from evograft.core.errors import ProviderError
from evograft.core.retries import Retries
from evograft.models.hosted import DEFAULT_TIMEOUT, ErrorResponse, HostedModel
from evograft.models.open_weights import OpenWeightsModel, check_adapter, fatal_on_input_error
from evograft.models.providers.sdk import CONNECT_TIMEOUT, MALFORMED
from evograft.models.providers.services import take_server

DEFAULT_URL = "http://127.0.0.1:8000/v1"
KEPT_ADAPTERS = 4  # registered with the server. An older one is loaded again if it is needed.
# The server would otherwise apply the model's own defaults, and sample from another distribution
# than the one that is trained.
_PLAIN_SAMPLING = {
    "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}  # fmt: skip
_ALLOW_ADAPTERS = "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora."
_loading_lock = threading.Lock()


class VllmModel(OpenWeightsModel, HostedModel):  # type: ignore[override]
    """A model that a vLLM server samples, and that a learner trains on this machine.

    It uses the completions API, with token ids both ways and their log-probabilities. The server
    reads each adapter from its folder, so it needs the run's folder at the same path. To use a vLLM
    server with no training, `openai_compatible` is enough.

    Args:
        name: As for `local_model`: a name on the Hub, a model's folder or an adapter's.
        base_url: By default VLLM_BASE_URL, or else port 8000 of this machine.
        api_key: By default VLLM_API_KEY.
        headers: Added to every request.
        served_name: The base model's name on the server, if that differs.
        max_tokens: The limit on a reply.
        temperature: At 0, decoding is greedy.
        timeout: Seconds for one attempt.
        retries: How transient failures are retried.
        device: Where updates are made, as for `local_model`.
        precision: That of the copy which updates are made on, as for `local_model`.
        reasoning_effort: As for `local_model`.

    Example:
        model = model_from_spec("vllm:Qwen/Qwen2.5-7B-Instruct", max_tokens=512)
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        served_name: str | None = None,
        max_tokens: int = 1_024,
        temperature: float = 0.0,
        timeout: float = DEFAULT_TIMEOUT,
        retries: Retries | None = None,
        device: str | None = None,
        precision: str | None = None,
        reasoning_effort: str | None = None,
    ) -> None:
        super().__init__(
            os.fspath(name),
            max_tokens=max_tokens,
            temperature=temperature,
            timeout=timeout,
            retries=retries,
            device=device,
            precision=precision,
            reasoning_effort=reasoning_effort,
        )
        address = {"base_url": base_url, "api_key": api_key, "headers": headers}
        self._server = take_server("vllm", "VLLM", DEFAULT_URL, address)
        self._url = self._server.url.rstrip("/").removesuffix("/v1") + "/v1"
        base = str(self.checkpoint.source) if self.adapter else self.name
        self._served_name = served_name or base
        self._loaded: deque[str] = deque()  # the copies that have other adapters share it

    def generate(self, request: Request) -> Reply:
        log_probs: list[float] = []

        def write(prompt: list[int], limit: int) -> list[int]:
            response = self._post_completion(prompt, limit, request.temperature or 0.0)
            try:
                choice = response.json()["choices"][0]
                tokens = [*map(int, choice["token_ids"])]
                log_probs.extend(map(float, choice["logprobs"]["token_logprobs"]))
                if len(tokens) == len(log_probs):
                    return tokens
            except MALFORMED:
                pass
            raise ProviderError(
                f"The server for {self.name} sent no token ids with log-probabilities. It has to "
                "be a recent vLLM. For another server, use openai:NAME, which cannot train.",
                "fatal",
            )

        reply = self._complete(request, write)
        return replace(reply, log_probs=tuple(log_probs))

    def _post_completion(self, prompt: list[int], limit: int, temperature: float) -> Any:
        """An adapter is loaded when the server lacks it, so the server may be restarted."""
        name = _name_adapter(self.adapter) if self.adapter else self._served_name
        body = _PLAIN_SAMPLING | {
            "model": name,
            "prompt": prompt,
            "max_tokens": limit,
            "temperature": temperature,
            "seed": self.seed,
            "stop_token_ids": sorted(self.template.stop_tokens),
            "logprobs": 0,
            "return_token_ids": True,
        }
        response = self._post("completions", body)
        if response.status_code == 404 and self.adapter:
            self._load_adapter(name, self.adapter)
            response = self._post("completions", body)
        if response.status_code == 200:
            return response
        error = ErrorResponse.from_exception(response.status_code, response)
        failure = error.to_error(self.name, self._server.key_variable)
        if response.status_code == 404 and self.adapter:
            raise ProviderError(f"The server for {self.name} lost an adapter that it had loaded.")
        if response.status_code == 404:
            fix = "If the server has the model under another name, give that as served_name."
            raise ProviderError(f"{failure} {fix}", "fatal")
        raise failure

    def _load_adapter(self, name: str, folder: Path) -> None:
        with _loading_lock:
            response = self._post(
                "load_lora_adapter", {"lora_name": name, "lora_path": f"{folder}"}
            )
            if response.status_code != 200:
                said = ErrorResponse.from_exception(response.status_code, response)
                if "already been loaded" in said.message:
                    return
                failure = said.to_error(self.name, self._server.key_variable)
                if failure.kind == "transient" and said.status != 500:  # 500 is a bad adapter
                    raise failure
                raise ProviderError(
                    f"The server could not load the adapter in {folder}. It has to read that "
                    f"folder, and allow its rank with --max-lora-rank. {_ALLOW_ADAPTERS} {failure}",
                    "fatal",
                )
            with suppress(ValueError):  # it is there already if the server was restarted
                self._loaded.remove(name)
            self._loaded.append(name)
            if len(self._loaded) > KEPT_ADAPTERS:
                self._post("unload_lora_adapter", {"lora_name": self._loaded.popleft()})

    def _post(self, path: str, body: Mapping[str, Any]) -> Any:
        import httpx2

        server = self._server
        server.remember_secrets()  # this may be another process
        key = {"Authorization": f"Bearer {server.key}"} if server.key else {}
        timeout = httpx2.Timeout(self.timeout, connect=CONNECT_TIMEOUT)
        return _get_client().post(
            f"{self._url}/{path}", json=body, headers={**key, **server.headers}, timeout=timeout
        )


@cache
def _get_client() -> Any:
    import httpx2

    return httpx2.Client(limits=httpx2.Limits(max_connections=None))


def _name_adapter(folder: Path) -> str:
    """Other weights get another name, since the server keys its prefix cache by the name."""
    with fatal_on_input_error():
        file = (check_adapter(folder) / ADAPTER_WEIGHTS).stat()
    return f"evograft-{digest([str(folder), file.st_mtime_ns, file.st_size])}"
