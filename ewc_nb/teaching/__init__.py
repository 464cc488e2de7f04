"""The lessons' helpers: small data, exercise checks and handouts."""

from ewc_nb.teaching.feedback import check
from ewc_nb.teaching.toy import toy_tasks

__all__ = ["check", "toy_tasks"]
