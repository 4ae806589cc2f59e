"""What an agent is shown of each kind of content that an MCP tool can return."""

import pytest

from evograft.agents.tool_runtime import connect_mcp_servers

pytestmark = pytest.mark.thorough


def test_resources_keep_their_text_and_links_their_address():
    from mcp import types
    from mcp.server import MCPServer

    def embed(kind, name, **fields):
        return types.EmbeddedResource(resource=kind(uri=f"file:///{name}", **fields))

    text, blob = types.TextResourceContents, types.BlobResourceContents
    content = [
        types.TextContent(text="Found:"),
        embed(text, "policy.md", text="Refund within 30 days."),
        embed(blob, "rows.csv", mime_type="text/csv", blob="YSxiCjEsMg=="),
        embed(blob, "scan.pdf", mime_type="application/pdf", blob="JVBERg=="),
        types.ResourceLink(name="faq", uri="file:///faq.md", description="Common questions"),
        types.ImageContent(data="AAAA", mime_type="image/png"),
    ]
    server = MCPServer("test", log_level="CRITICAL")

    @server.tool()
    def find() -> types.CallToolResult:
        return types.CallToolResult(content=content)

    with connect_mcp_servers([server]) as (tool,):
        assert tool.use({}).splitlines() == [
            "Found:",
            "[resource file:///policy.md]",
            "Refund within 30 days.",
            "[resource file:///rows.csv]",
            "a,b",
            "1,2",
            "[resource file:///scan.pdf: application/pdf, not shown]",
            "[link faq: file:///faq.md] Common questions",
            "[image: image/png, not shown]",
        ]
