_target_: bodhi_exp.data.vqa.table.VqaTable
root: ???  # a CSV, JSON, JSON Lines or Parquet file with the columns image, question and answer
images: null  # the folder of the images; by default the table's
score: auto  # or soft, exact, recall
columns:  # the table's own names, if they are not the usual ones
  image: null
  question: null
  answer: null
  id: null
  split: null
  answer_type: null
subset: null  # a value of the table's split column
split: ${oc.select:vqa_split,auto}  # official; or train, test or all: our own division by image
limit: null  # the most images to use
skip_unreadable: false
max_pixels: 80000000
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
max_file_gb: 2.0
encoding: null  # of the text files, such as gbk; null is UTF-8, or a guess that the run names
