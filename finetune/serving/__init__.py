"""The HTTP server behind `finetune serve`."""
