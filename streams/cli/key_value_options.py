"""A click parameter type for NAME=VALUE options."""

from typing import Any

import click


class KeyValueParamType(click.ParamType):
    name = "name=value"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, str]:
        name, equals, text = str(value).partition("=")
        if not name or not equals:
            self.fail("write it as NAME=VALUE", param, ctx)
        return name, text


KEY_VALUE = KeyValueParamType()
