from .evidence_test.verdicts import evidence as evidence
from .papers.precedence import study_precedence as study_precedence
from .papers.regression import study_regression as study_regression
from .reports.report import report as report
