"""The backend of a study, the cost of its model on hardware, and the cheapest model that ties with it."""

from ketlearn.studies.hardware.description import SIMULATED, Hardware, ReportPart, limit_device_time, parse_device_time

__all__ = ["SIMULATED", "Hardware", "ReportPart", "limit_device_time", "parse_device_time"]
