"""What users call. The one place that joins the compiler, the targets and the runtime."""
