"""Scoring agents on cases, and saying how sure a difference is."""

from agency.evals._evaluate import evaluate
from agency.evals._intervals import Estimate
from agency.evals._judge import judge
from agency.evals._records import Case, Comparison, Grade, Trial
from agency.evals._report import Report

__all__ = ["Case", "Comparison", "Estimate", "Grade", "Report", "Trial", "evaluate", "judge"]
