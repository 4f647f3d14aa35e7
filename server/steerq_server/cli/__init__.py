"""The `steerq` command."""


def main() -> None:
    from steerq_server.cli.serving import serve
    from steerq_server.config import Config

    serve(Config.load())
