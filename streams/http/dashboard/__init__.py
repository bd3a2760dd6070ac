"""The dashboard's static files. They contain no data: the browser requests it from the API."""

import hashlib
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

DASHBOARD_DIRECTORY = Path(__file__).parent
CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# No inline or cross-origin content. With Trusted Types, the browser refuses to parse any string as HTML.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)


def get_routes() -> list[web.RouteDef]:
    assets = [file for file in sorted((DASHBOARD_DIRECTORY / "assets").rglob("*")) if file.suffix in CONTENT_TYPES]
    files = {"/": DASHBOARD_DIRECTORY / "index.html"} | {
        f"/{file.relative_to(DASHBOARD_DIRECTORY).as_posix()}": file for file in assets
    }
    return [web.get(path, _build_file_handler(file)) for path, file in files.items()]


def _build_file_handler(file: Path) -> Handler:
    async def serve_file(request: web.Request) -> web.Response:
        body = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()[:20]}"', "Cache-Control": "no-cache"}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
        return web.Response(body=body, content_type=CONTENT_TYPES[file.suffix], charset="utf-8", headers=headers)

    return serve_file
