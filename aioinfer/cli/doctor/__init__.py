"""`aioinfer doctor`: whether the server would start with these flags, and if not, what to do."""

from aioinfer.cli.doctor.examination import run_doctor

__all__ = ["run_doctor"]
