"""Where `hw-host` starts."""

from hw_spec import command


def main() -> None:
    command.exit_at_once_on_interrupt()
    from hw_host import cli

    cli.main()


if __name__ == "__main__":
    main()
