"""The client roles accepted by `acls` and `doctor`."""

import click

ROLE = click.Choice(["worker", "submitter", "executor", "collector", "reader", "operator"])

team_option = click.option("--team", metavar="NAME", help="The team whose topic a submitter writes to.")
