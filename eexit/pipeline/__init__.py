"""The jobs, each written once over a task: fit, certify, recalibrate, evaluate and export."""
