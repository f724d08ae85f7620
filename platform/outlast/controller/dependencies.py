"""How a route gets at the controller."""

from typing import Annotated

from fastapi import Depends, Request

from outlast.controller.core import Controller


async def _controller(request: Request) -> Controller:
    return request.app.state.controller


Core = Annotated[Controller, Depends(_controller)]
