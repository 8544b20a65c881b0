"""`finetune review`: a local web page on which to correct and add labels."""
