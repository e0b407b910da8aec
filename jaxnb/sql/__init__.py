"""Export an additive model as one SQL query, for scoring in a database."""

from jaxnb.sql.api import export

__all__ = ["export"]
