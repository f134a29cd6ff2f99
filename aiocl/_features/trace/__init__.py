"""Recording a timeline, and writing it for Perfetto or as a picture."""
