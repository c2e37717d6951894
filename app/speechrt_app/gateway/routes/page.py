"""Serves the web page's files, which need no API key."""

from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

router = APIRouter(include_in_schema=False)
_FOLDER = Path(__file__).parents[1] / "page"
#: The page loads nothing from other hosts. A browser revalidates each file, so it never mixes two releases' scripts.
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; media-src blob:",
    "cache-control": "no-cache",
}


@router.get("/")
async def page() -> FileResponse:
    return FileResponse(_FOLDER / "index.html", headers=_HEADERS)


class PageFiles(StaticFiles):
    """The scripts and styles that the page loads."""

    def __init__(self) -> None:
        super().__init__(directory=_FOLDER)

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response
