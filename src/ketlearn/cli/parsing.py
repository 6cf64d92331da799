"""Command-line parsing that discards no option."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand


class StrictCommand(TyperCommand):
    """A command that rejects a repeated option unless it takes a list. By default, Typer keeps only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, and fail with a usage error if a single-valued option occurs more than once."""
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        remaining_args = super().parse_args(ctx, args)
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple:
                option_name = "/".join([*parameter.opts, *parameter.secondary_opts])
                ctx.fail(f"{option_name} was given {count} times, but it takes one value. Give it once.")
        return remaining_args
