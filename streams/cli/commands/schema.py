import click


@click.command()
@click.argument("what", type=click.Choice(["events", "decisions", "http"]))
def command(what: str) -> None:
    """Print a JSON Schema or the OpenAPI document."""
    import json

    from policies.contract.schemas import build_decision_schema, build_event_schema

    if what == "http":
        from streams.http.openapi import build_openapi_document

        schema = build_openapi_document()
    else:
        schema = build_event_schema() if what == "events" else build_decision_schema()
    click.echo(json.dumps(schema, indent=2))
