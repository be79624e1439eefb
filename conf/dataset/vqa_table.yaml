_target_: bodhi_exp.data.vqa.table.VqaTable
root: ???  # a CSV, JSON, JSON Lines or Parquet file with the columns image, question and answer
images: null  # the folder of the images; by default the table's
score: auto  # or soft, exact, recall
subset: null  # a value of the table's split column
split: auto  # train, test or all: our own division by image
limit: null  # images
skip_unreadable: false
max_pixels: 80000000
max_file_gb: 2.0
