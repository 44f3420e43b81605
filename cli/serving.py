"""The command that serves a store over HTTP."""

from contextlib import nullcontext

import click

from hashdb.errors import missing_extra

from .options import Connect, with_store


@click.command()
@click.option(
    "--host", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="Any but loopback needs a token."
)
@click.option(
    "--port", metavar="N", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."
)
@click.option("--writable", is_flag=True, help="Let requests write, and train on added rows.")
@click.option(
    "--token", metavar="SECRET", envvar="HASHDB_TOKEN", show_envvar=True, help="Require this bearer token of requests."
)
@click.option(
    "--allow-host",
    metavar="NAME",
    multiple=True,
    help="Also answer to this host name, as behind a proxy. Needs a token.",
)
@with_store
def serve(
    connect: Connect, host: str, port: int, writable: bool, token: str | None, allow_host: tuple[str, ...]
) -> None:
    """Serve a search page and an HTTP API.

    \b
    Example:
      hashdb serve --db photos.duckdb --port 8080
    """
    try:
        from hashdb.server import access, app, listening, training
    except ModuleNotFoundError as error:
        raise missing_extra("server", "hashdb serve", error) from error

    allowed = access.Access(token, ("localhost", host, *allow_host))
    if token is None and (outside := [name for name in allowed.names if not listening.is_loopback(name)]):
        raise click.ClickException(
            f"Other machines may reach {outside[0]!r}, so it needs a token. Set HASHDB_TOKEN, or pass --token."
        )
    with connect(read_only=not writable, hold=True) as store:
        name = store.info()["store"]
        with listening.listen(host, port) as listener, training.in_background(store) if writable else nullcontext():
            application = app.create(store, allowed, writable)
            mode = "writable" if writable else "read-only"
            click.echo(f"Serving {name} ({mode}) at {listening.url(listener)} until Ctrl-C.", err=True)
            listening.run(application, listener)


COMMANDS = (serve,)
