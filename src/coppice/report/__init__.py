"""What a run shows and leaves behind: metrics, log files, the console and diagnoses."""

from coppice.report.console import Console
from coppice.report.diagnoses import Diagnoses
from coppice.report.folder import RunFolder
from coppice.report.metrics import rollout_metrics, validation_metrics
from coppice.report.sinks import Sinks
from coppice.report.stopwatch import Stopwatch

__all__ = ["Console", "Diagnoses", "RunFolder", "Sinks", "Stopwatch", "rollout_metrics", "validation_metrics"]
