"""The providers for services that offer OpenAI's API under their own address and key.

Each takes the settings of `openai_compatible`, and reads none of OpenAI's variables for its address
or key.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qs, urlsplit

from evograft.core.errors import InputError
from evograft.models.base import Model
from evograft.models.prices import ListPrice, Price
from evograft.models.providers.openai import OpenAIModel
from evograft.models.providers.sdk import SdkModel, ServerConfig

GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"
OPENROUTER_URL = "https://openrouter.ai/api/v1"
AZURE_URL = "https://RESOURCE.openai.azure.com"
OLLAMA_PORT = 11434
# Those of Azure and AWS are left out, since anyone may rent a gateway under them.
_DOMAINS = {
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "googleapis.com": "gemini or vertex",
    "openrouter.ai": "openrouter",
    "ollama.com": "ollama",
}


def gemini(model: str, **settings: Any) -> Model:
    """Create a model on Google's Gemini API. The key is GEMINI_API_KEY or GOOGLE_API_KEY."""
    server = take_server("gemini", "GEMINI", GEMINI_URL, settings, other_key="GOOGLE_API_KEY")
    server.require_key()
    return ServiceModel(model, server, ListPrice(model, GEMINI_URL), **settings)


def openrouter(model: str, **settings: Any) -> Model:
    """Create a model, such as `anthropic/NAME`, on OpenRouter. The key is OPENROUTER_API_KEY."""
    server = take_server("openrouter", "OPENROUTER", OPENROUTER_URL, settings)
    server.require_key()
    return ServiceModel(model, server, ListPrice(model, OPENROUTER_URL), **settings)


def ollama(model: str, **settings: Any) -> Model:
    """Create a model on the Ollama server at OLLAMA_HOST. It is free, unless it is in the cloud."""
    host = os.environ.get("OLLAMA_HOST", "").strip()
    if "://" not in host:  # as Ollama reads it: the host and the port are both optional
        host = re.sub(r"^(0\.0\.0\.0|\[::\])?(?=:\d+$|$)", "127.0.0.1", host)
        host = f"http://{host}" + ("" if re.search(r":\d+(/|$)", host) else f":{OLLAMA_PORT}")
    server = take_server("ollama", "OLLAMA", host, settings)
    url = urlsplit(server.url)
    server = replace(server, url=url._replace(path=url.path.rstrip("/") or "/v1").geturl())
    in_cloud = model.endswith((":cloud", "-cloud")) or url.hostname == "ollama.com"
    return ServiceModel(model, server, None if in_cloud else Price(0, 0), **settings)


def azure(deployment: str, **settings: Any) -> Model:
    """Create a model for a deployment of Azure OpenAI, at AZURE_OPENAI_ENDPOINT.

    The key is AZURE_OPENAI_API_KEY or AZURE_OPENAI_AD_TOKEN. An `api-version` in the address, or
    OPENAI_API_VERSION, selects the older route that has the deployment in its path.
    """
    endpoint, token = os.environ.get("AZURE_OPENAI_ENDPOINT", ""), "AZURE_OPENAI_AD_TOKEN"
    server = take_server("azure", "AZURE_OPENAI", endpoint or AZURE_URL, settings, other_key=token)
    if server.url == AZURE_URL:
        raise InputError(f"Set AZURE_OPENAI_ENDPOINT, or base_url, to an address like {AZURE_URL}.")
    server.require_key()
    url = urlsplit(server.url)
    version = parse_qs(url.query).get("api-version", [os.environ.get("OPENAI_API_VERSION")])[0]
    is_dated = bool(version and version[0].isdigit()) and "/openai/v1" not in url.path
    path = re.sub(r"/openai(/.*)?$|/$", "", url.path) + ("/openai" if is_dated else "/openai/v1")
    server = replace(server, url=url._replace(path=path).geturl())
    model = AzureModel(deployment, server, ListPrice(deployment, AZURE_URL.lower()), **settings)
    model.api_version, model.has_token = version if is_dated else None, server.key_variable == token
    return model


def take_server(
    provider: str, prefix: str, usual_url: str, settings: dict[str, Any], other_key: str = ""
) -> ServerConfig:
    """Remove the address, key and headers from `settings`, and fill them in from the environment.

    `other_key` is a variable to read if PREFIX_API_KEY is not set.
    """
    url, key, headers = (settings.pop(name, None) for name in ("base_url", "api_key", "headers"))
    server = ServerConfig.resolve(prefix, usual_url, url, key, headers)
    if not server.key and (other := os.environ.get(other_key)):
        server = ServerConfig.resolve(prefix, usual_url, url, other, headers)
        server = replace(server, key_variable=other_key)
    host = urlsplit(server.url).hostname or ""
    owner = _DOMAINS.get(".".join(host.split(".")[-2:]), provider)
    if provider not in owner and not key:
        raise InputError(
            f"{host} is not an address of {provider}, and would be sent its credentials. "
            f"Name the model with the provider {owner}, or correct the base URL."
        )
    return server


class ServiceMixin(SdkModel):
    """Gives a model its service's price, and withholds the headers meant for the SDK's maker."""

    def __init__(
        self, name: str, server: ServerConfig, listed: Price | ListPrice | None, **settings: Any
    ) -> None:
        super().__init__(name, server, **settings)
        self._price = settings.get("price") or listed

    def _is_usual_account(self) -> bool:
        return False


class ServiceModel(ServiceMixin, OpenAIModel):
    pass


class AzureModel(ServiceModel):
    api_version: str | None = None
    has_token = False

    def _auth_headers(self) -> Mapping[str, str]:
        key = {} if self.has_token else {"api-key": self._server.key}
        return key if key and self.api_version else {**super()._auth_headers(), **key}

    def _create_client(self, sdk: Any, **options: Any) -> Any:
        if not self.api_version:
            return sdk.OpenAI(**options)
        if self.has_token:
            options["azure_ad_token"] = options.pop("api_key")
        return sdk.AzureOpenAI(api_version=self.api_version, **options)
