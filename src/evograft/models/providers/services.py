"""The providers for services that offer OpenAI's or Anthropic's API under their own address.

Each takes the settings of `openai_compatible`, and reads none of OpenAI's variables for its address
or key. On Bedrock and Vertex, Claude is called through Anthropic's SDK and every other model
through OpenAI's, and the clouds' own libraries find the user's credentials.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from urllib.parse import parse_qs, urlsplit

from evograft.core.chat import Reply, Request
from evograft.core.errors import EvograftError, InputError, ProviderError, missing_extra
from evograft.core.retries import list_class_names
from evograft.core.secrets import quote_error, remember_secret
from evograft.models.base import Model
from evograft.models.prices import ListPrice, Price
from evograft.models.providers.anthropic import ClaudeModel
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

_AWS_CREDENTIALS = "your AWS credentials (AWS_PROFILE, access keys or AWS_BEARER_TOKEN_BEDROCK)"
_GOOGLE_CREDENTIALS = (
    "your Google credentials (`gcloud auth application-default login`, or "
    "GOOGLE_APPLICATION_CREDENTIALS)"
)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# The base classes of what botocore, google-auth and OpenAI's SDK raise if they cannot sign in.
_SIGN_IN_ERRORS = {"BotoCoreError", "ClientError", "GoogleAuthError", "OpenAIError"}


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


def bedrock(model: str, *, region: str | None = None, **settings: Any) -> Model:
    """Create a model on Amazon Bedrock, by its id. It needs the `bedrock` extra.

    `region` defaults to AWS_REGION, or else to that of the AWS profile.
    """
    _require("bedrock", "anthropic", "boto3")
    with _signing_in(_AWS_CREDENTIALS):
        region = region or _read_env("AWS_REGION") or import_module("boto3").Session().region_name
    region = _check_region(region, "AWS_REGION", "us-east-1")
    url = f"https://bedrock-runtime.{region}.amazonaws.com"
    is_claude = "claude" in model or "application-inference-profile" in model
    prefix = "ANTHROPIC_BEDROCK" if is_claude else "AWS_BEDROCK"
    server = take_server("bedrock", prefix, url, settings, other_key="AWS_BEARER_TOKEN_BEDROCK")
    server = replace(server, key_variable=_AWS_CREDENTIALS)
    kind = BedrockClaude if is_claude else BedrockOpenAI
    made = kind(model, server, ListPrice(model, url), **settings)
    made.region = region
    return made


def vertex(
    model: str, *, region: str | None = None, project: str | None = None, **settings: Any
) -> Model:
    """Create a model on Google Vertex AI. It needs the `vertex` extra.

    `region` defaults to GOOGLE_CLOUD_LOCATION, or else "global". `project` defaults to
    GOOGLE_CLOUD_PROJECT, or else that of the credentials. `api_key` may be an access token.
    """
    _require("vertex", "anthropic", "google", "google.auth")
    region = region or _read_env("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION") or "global"
    region = _check_region(region, "GOOGLE_CLOUD_LOCATION", "us-east5")
    hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
    url = f"https://{hosts.get(region, f'{region}-aiplatform')}.googleapis.com/v1"
    is_claude = model.startswith("claude")
    server = take_server("vertex", "ANTHROPIC_VERTEX" if is_claude else "VERTEX", url, settings)
    server = replace(server, key_variable=_GOOGLE_CREDENTIALS)
    name = model if is_claude or "/" in model else f"google/{model}"
    kind = VertexClaude if is_claude else VertexOpenAI
    made = kind(name, server, ListPrice(name.removeprefix("google/"), url), **settings)
    made.region = region
    made.project = project or _read_env("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
    return made


class CloudMixin(ServiceMixin):
    """Stops the run if the credentials are missing or have expired, rather than fail each task."""

    region: str
    project: str | None = None

    def send(self, request: Request) -> Reply:
        try:
            with _signing_in(self._server.key_variable):
                return super().send(request)
        except InputError as error:
            raise ProviderError(str(error), "fatal") from None

    def _auth_headers(self) -> Mapping[str, str]:
        return {}  # the SDK signs each request

    def _find_aws_key(self) -> str | None:
        """Return the bearer token, or None if there are credentials to sign requests with."""
        if self._server.key:
            return self._server.key
        if not (credentials := import_module("boto3").Session().get_credentials()):
            raise InputError(f"No credentials were found. Set up {_AWS_CREDENTIALS}.")
        remember_secret(credentials.token)  # AWS repeats it when it refuses a signature
        return None

    def _find_google_login(self) -> tuple[Any, str]:
        """Return the credentials and the project."""
        if token := self._server.key:
            credentials, project = import_module("google.oauth2.credentials").Credentials(token), ""
        else:
            credentials, project = import_module("google.auth").default([_GOOGLE_SCOPE])
        if not (project := self.project or project):
            raise InputError("Vertex needs a project. Set GOOGLE_CLOUD_PROJECT, or pass project.")
        _read_token(credentials)
        return credentials, project


class BedrockClaude(CloudMixin, ClaudeModel):
    def _create_client(self, sdk: Any, **options: Any) -> Any:
        options["api_key"] = self._find_aws_key()
        return sdk.AnthropicBedrock(aws_region=self.region, **options)


class BedrockOpenAI(CloudMixin, OpenAIModel):
    def _create_client(self, sdk: Any, **options: Any) -> Any:
        url = options.pop("base_url").rstrip("/")
        del options["api_key"]
        provider = import_module("openai.providers").bedrock(
            endpoint="runtime",
            region=self.region,
            base_url=url if url.endswith("/v1") else f"{url}/openai/v1",
            api_key=self._find_aws_key(),
        )
        return sdk.OpenAI(provider=provider, **options)


class VertexClaude(CloudMixin, ClaudeModel):
    route = "/messages"  # unlike Anthropic's own, this base URL ends in /v1

    def _create_client(self, sdk: Any, **options: Any) -> Any:
        credentials, project = self._find_google_login()
        del options["api_key"]
        return sdk.AnthropicVertex(
            region=self.region, project_id=project, credentials=credentials, **options
        )


class VertexOpenAI(CloudMixin, OpenAIModel):
    def _create_client(self, sdk: Any, **options: Any) -> Any:
        credentials, project = self._find_google_login()
        path = f"/projects/{project}/locations/{self.region}/endpoints/openapi"
        del options["api_key"]
        provider = import_module("openai.providers").vertex(
            base_url=options.pop("base_url").rstrip("/") + path,
            token_provider=lambda: _read_token(credentials),
        )
        return sdk.OpenAI(provider=provider, **options)


def _read_token(credentials: Any) -> str:
    if not credentials.valid:
        credentials.refresh(import_module("google.auth.transport.requests").Request())
        remember_secret(credentials.token)
    return str(credentials.token)


@contextmanager
def _signing_in(credentials: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kinds = list_class_names(error)
        if isinstance(error, EvograftError) or not kinds & _SIGN_IN_ERRORS:
            raise
        hidden = error.__context__ if "OpenAIError" in kinds else None
        cause = quote_error(hidden or error, 300)
        raise InputError(f"Could not sign in. Check {credentials}. The cause: {cause}") from None


def _require(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise missing_extra(f"A model on {extra.title()}", extra)


def _read_env(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _check_region(region: str | None, variable: str, example: str) -> str:
    """The region becomes part of a host's name, so it must not be able to name another host."""
    if not (region and re.fullmatch(r"[a-z\d-]{2,40}", str(region))):
        raise InputError(f"Set {variable}, or pass region, to a region such as {example}.")
    return region
