import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the shell completion script. It completes commands, flags, and job, node and queue names.

    \b
    eval "$(lowtide completion bash)"    # in ~/.bashrc; the same for zsh
    lowtide completion fish | source
    """
    from click.shell_completion import get_completion_class

    completion = get_completion_class(shell)
    assert completion
    root = click.get_current_context().find_root().command
    click.echo(completion(root, {}, "lowtide", "_LOWTIDE_COMPLETE").source())
