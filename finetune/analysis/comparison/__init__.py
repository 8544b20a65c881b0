"""`finetune compare`: reading runs, matching their held-out images, and judging the differences."""
