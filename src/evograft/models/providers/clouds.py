"""The providers for Amazon Bedrock and Google Vertex AI, whose SDKs find the user's credentials.

Claude is called through Anthropic's SDK, and every other model through OpenAI's. Each provider
takes the settings of `openai_compatible`.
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

from evograft.core.chat import Reply, Request
from evograft.core.errors import EvograftError, InputError, ProviderError, missing_extra
from evograft.core.secrets import redact_error, remember_secret
from evograft.core.text import one_line
from evograft.models.base import Model
from evograft.models.prices import ListPrice
from evograft.models.providers.anthropic import ClaudeModel
from evograft.models.providers.compatible import ServiceMixin, take_server
from evograft.models.providers.openai import OpenAIModel

_AWS_CREDENTIALS = "your AWS credentials (AWS_PROFILE, access keys or AWS_BEARER_TOKEN_BEDROCK)"
_GOOGLE_CREDENTIALS = (
    "your Google credentials (`gcloud auth application-default login`, or "
    "GOOGLE_APPLICATION_CREDENTIALS)"
)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# The base classes of what botocore, google-auth and OpenAI's SDK raise if they cannot sign in.
_SIGN_IN_ERRORS = {"BotoCoreError", "ClientError", "GoogleAuthError", "OpenAIError"}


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
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if isinstance(error, EvograftError) or not kinds & _SIGN_IN_ERRORS:
            raise
        hidden = error.__context__ if "OpenAIError" in kinds else None
        cause = one_line(redact_error(str(hidden or error)), 300)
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
