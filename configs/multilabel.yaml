# Several labels for each image, from a table: a cell such as `rust;miner`, or a 0/1 column for each label.
# Give the table as --data.train. If it has other 0/1 columns too, list the labels in data.table.label.
data:
  task: multilabel
