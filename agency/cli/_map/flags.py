"""The flags that `agency map` and `agency eval` share: how rows are read, and how they are asked."""

import argparse
import json
from pathlib import Path
from typing import Any

from agency._schemas.checker import SchemaChecker
from agency.cli._options import add_limit_arguments, check_counts


def add_row_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", required=True, metavar="TEMPLATE", help="a Jinja text, such as 'Rate {{ review }}'"
    )
    parser.add_argument("--schema", type=Path, metavar="FILE", help="a JSON Schema that each answer must fit")
    parser.add_argument("--key", metavar="COLUMN", help="what names a row (default: its number)")
    parser.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook")
    parser.add_argument("--encoding", default="utf-8", metavar="NAME", help="the input's (default: utf-8)")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N rows")
    parser.add_argument("--batch", action="store_true", help="half the price, and up to a day's wait")
    parser.add_argument(
        "--concurrency", type=int, metavar="N", help="rows at once (default: 64, or 10000 in batches)"
    )
    add_limit_arguments(parser)


def check_row_flags(arguments: argparse.Namespace) -> None:
    check_counts(arguments, "limit", "concurrency", "requests_per_minute", "tokens_per_minute")
    if arguments.batch and (arguments.requests_per_minute or arguments.tokens_per_minute):
        raise ValueError("Limits per minute do not apply to batches. --concurrency sets their size.")


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
        if not isinstance(schema, dict):
            raise ValueError("It must be an object.")
        SchemaChecker(schema)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read the schema in {path}: {error}") from None
    return schema
