"""Which Fisher does a function compute, and what λ does it need?"""

from ewc_nb.auditing.conversion import Conversion, convert_lambda
from ewc_nb.auditing.inference import audit
from ewc_nb.auditing.report import Report

__all__ = ["Conversion", "Report", "audit", "convert_lambda"]
