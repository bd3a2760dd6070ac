"""The `[audit]` table."""

from typing import Annotated

from msgspec import Meta

from policies.settings.section import SettingsSection

Secret = Annotated[str, Meta(min_length=16)]


class AuditSettings(SettingsSection, frozen=True, kw_only=True):
    secret: Annotated[
        Secret | None,
        Meta(description="Key of the decisions' hash chain, needed to compute valid hashes.", extra={"secret": True}),
    ] = None
    old_secrets: Annotated[
        tuple[Secret, ...], Meta(description="Previous secrets, for `audit verify`.", extra={"secret": True})
    ] = ()
