"""The base class of settings tables."""

from msgspec import Struct, inspect


class SettingsSection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An immutable settings table that rejects unknown keys."""

    def __repr__(self) -> str:
        """Redact secret fields, so that they cannot appear in logs or errors."""
        info = inspect.type_info(type(self))
        assert isinstance(info, inspect.StructType)
        fields = (
            f"{field.name}={'...' if _is_secret(field.type) else repr(getattr(self, field.name))}"
            for field in info.fields
        )
        return f"{type(self).__name__}({', '.join(fields)})"


def _is_secret(info: inspect.Type) -> bool:
    return isinstance(info, inspect.Metadata) and bool((info.extra or {}).get("secret"))
