# Reads a table with several labels for each image: a cell such as `rust;miner`, or a 0/1 column for each label.
# Give the table as the training data. If it has other 0/1 columns too, list the labels in data.table.label.
data:
  task: multilabel
