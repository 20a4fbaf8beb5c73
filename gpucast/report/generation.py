"""A table of generation for people."""

from gpucast.forecast.grid import Table
from gpucast.report.sweep import sweep_table

_NUMBERS = (
    *("first_token_ms", "token_ms", "token_range_ms", "tokens_per_s", "tokens_per_s_per_gpu"),
    *("cost_per_million_tokens", "max_batch"),
)


def generation_table(table: Table) -> str:
    has_several = any(row["gpus"] != 1 for row in table.rows)
    return sweep_table(table, [name for name in _NUMBERS if has_several or name != "tokens_per_s_per_gpu"])
