"""The web page: plain files in `static/` that need no build, and the routes that feed them."""

from outlast.web.api import routes

__all__ = ["routes"]
